"""What a worker does around torch's loop: catching up with the one that it replaces, and replying."""

from __future__ import annotations

import enum
import gc
import inspect
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from torch.utils.data import IterableDataset, get_worker_info

from ..._base.errors import PoolExhaustedError
from ..._channels import spill
from ..._channels.queues import Queue
from ..._codec import Message, encode_in_parts
from ..._compat import loaders
from ..._compat.loaders import Outcome, Task
from ..._workers import lifeline
from .. import loader, worker
from . import datasets, generators
from .ctrl_c import CtrlC
from .failures import Failure
from .history import History, Mark
from .parcels import Parcel
from .streams import Stream


class Notice(enum.Enum):
    """A message that answers no task. It comes with a text, or for FAULT a `Failure`."""

    CANNOT_RESUME = enum.auto()
    """Why no successor could take over from here on, or None if one could again."""
    READY = enum.auto()
    WARNING = enum.auto()
    LOST = enum.auto()
    """This successor has not reached the place of the worker that died."""
    FAULT = enum.auto()


class Handover(NamedTuple):
    history: History
    changes: datasets.Changes
    epoch: int


_LOST = (
    "it came to another place than before. By the time that a sample is yielded, state_dict() must hold all that "
    "decides which is next"
)
_DIFFERENT = (
    "has resumed at the same state_dict(), but a batch that it made again differs. The dataset depends on something "
    "that is not in its state. If that decides the order, samples may be skipped or repeated in this epoch"
)
_NOT_SEEN = object()

_shift: _Shift


def serve(end: Connection, tasks: Queue, replies: Queue, ctrl_c: CtrlC, parcel: Parcel) -> None:
    global _shift
    job, handover = parcel.contents
    lifeline.tie(end)
    gc.freeze()  # a collection would write to, and so copy, every page of the parent's objects
    _shift = _Shift(tasks, replies, handover)
    if handover is not None:
        datasets.undo(handover.changes)
    try:
        with ctrl_c.put_off():
            loaders.run(job, _shift, Failure)
    except Exception:
        _shift.give_up(Notice.FAULT, Failure(where=_where()))


def prepare(users_own: Callable[[int], object] | None, worker_id: int) -> None:
    """Serves as the `worker_init_fn`."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # torch's handler would turn it into an exit with code 0
    loader.worker_init_fn(worker_id)
    try:
        try:
            if users_own is not None:
                users_own(worker_id)
        finally:
            _shift.restore()
    except Exception:
        if _shift.is_successor:  # torch would make this the answer to one task, which may be one that is done already
            _shift.give_up(Notice.FAULT, Failure(where=_where()))
        raise


def _where() -> str:
    return f"in DataLoader worker process {getattr(get_worker_info(), 'id', '')}".rstrip()


class _Shift:
    def __init__(self, tasks: Queue, replies: Queue, handover: Handover | None) -> None:
        self._tasks, self._replies = tasks._channel, replies._channel
        self.is_successor = handover is not None
        self._history, _, self._epoch = handover or (History(), [], 0)
        self._steps_begun = 0
        self._number: int | None = None
        """That of the present task, or None while a step of the history is done again."""
        self._awaits_answer = False
        self._stream: Stream | None = None
        self._can_resume = True
        self._fetcher: Any = _NOT_SEEN
        self._is_ready = False

    def restore(self) -> None:
        """Before torch calls ``iter(dataset)``."""
        info: Any = get_worker_info()
        if isinstance(info.dataset, IterableDataset):
            self._stream = Stream(info.dataset)
            if self._history.state is not None:
                self._stream.load(self._history.state)
            # Unless it is a generator, __iter__ may take samples from a source that will not give them again.
            is_lazy = inspect.isgeneratorfunction(info.dataset.__iter__)
            if not (self._stream.has_state or is_lazy or self.is_successor):
                self._send(
                    (Notice.CANNOT_RESUME, "it was in __iter__(), and has no state_dict() and load_state_dict()")
                )
        if self._history.generators is not None:
            generators.restore(self._history.generators)

    def take(self, timeout: float, fetcher: Any) -> Task | None:
        if fetcher is not self._fetcher:
            self._begin_epoch(fetcher)
        if self._awaits_answer and self._number is None:  # the stream has ended sooner than it did before
            self._check_step(Outcome.END, None)
        if self._steps_begun < len(self._history.steps):
            task, _ = self._history.steps[self._steps_begun]
            self._steps_begun += 1
        else:
            if not self._is_ready:
                self._is_ready = True
                self._send((Notice.READY, None))
            if (message := self._tasks[timeout]) is None:
                return None
            self._number, task = message[0], Task(*message[1:])
        self._awaits_answer = True
        if task.begins_epoch and self._stream is not None:
            self._stream.forget_loaded(even_unused=True)
        return task

    def _begin_epoch(self, fetcher: Any) -> None:
        self._fetcher = fetcher
        if self._stream is None:
            return
        self._stream.begin(loaders.iterator_of(fetcher), self._history.generators)
        if self._can_resume and not self._stream.has_state:
            self._refuse("it has no state_dict() and load_state_dict(), and nor has its iterator. Give it those two")
        elif self._can_resume and not self._is_ready:
            self._send((Notice.CANNOT_RESUME, None))

    def _refuse(self, reason: str) -> None:
        self._can_resume = False
        self._send((Notice.CANNOT_RESUME, reason))

    def give(self, outcome: Outcome, data: Any) -> None:
        if self._stream is not None:
            self._stream.forget_loaded(even_unused=False)
        if self._number is None:
            self._check_step(outcome, data)
            return
        self._awaits_answer = False
        mark = tuple(self._mark(outcome, data) or ()) or None  # pickle is slow to look a class up
        try:
            self._send((self._number, int(outcome), data, mark), worker.substitute_slices(data))
        except Exception:
            self._send((self._number, int(outcome), Failure(where=_where()), mark))

    def _mark(self, outcome: Outcome, data: Any) -> Mark | None:
        if self._stream is None:
            return Mark(generators.save(), True)
        snapshot = None
        if self._can_resume and outcome is Outcome.BATCH and not loaders.has_run_out(self._fetcher):
            try:
                snapshot = self._stream.snapshot_if_due(data)
            except Exception as error:  # torch never asks for the state, so this must not end the epoch
                self._refuse(f"its state could not be saved ({traceback.format_exception_only(error)[0].strip()})")
        if not self._can_resume:
            return None
        return Mark(generators.save(), outcome is Outcome.NEW_EPOCH and self._stream.starts_each_epoch_afresh, snapshot)

    def _check_step(self, outcome: Outcome, data: Any) -> None:
        self._awaits_answer = False
        task, outcome_before = self._history.steps[self._steps_begun - 1]
        mark = self._history.marks.get(self._steps_begun - 1)
        # An earlier epoch may rightly differ now, since a set_epoch() can reach persistent workers.
        if self._stream is not None and task.epoch == self._epoch:
            if outcome is Outcome.ERROR and outcome_before is not Outcome.ERROR:
                self.give_up(Notice.FAULT, data)
            same_batch = same_state = outcome_before in (None, outcome)
            if same_batch and mark is not None and mark.snapshot is not None:
                same_batch, same_state = self._stream.compare(data, mark.snapshot)
            if not same_batch and not same_state:
                self.give_up(Notice.LOST, _LOST)
            if not same_batch:
                self._send((Notice.WARNING, _DIFFERENT))
        if mark is not None:
            generators.restore(mark.generators)

    def give_up(self, notice: Notice, detail: object) -> NoReturn:
        self._send((notice, detail))
        raise SystemExit(1)

    def _send(self, reply: tuple[Any, ...], substitute: Callable[[Any], Any] | None = None) -> None:
        message = Message(self._replies.lease.pool)
        message.substitute = substitute
        try:
            parts = encode_in_parts(reply, message)
            try:
                self._replies.put_pickle(parts, message.leases, None)
            except PoolExhaustedError:
                spill.put(self._replies, parts, message.leases)
        except Exception:
            message.discard()
            raise
        finally:
            message.leases.clear()  # a traceback would keep them
