"""A DataLoader's workers, as the training process sees them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import pickle
import queue
import select
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing import connection, util
from multiprocessing.process import BaseProcess
from typing import Any

from ..._base import handlers, tracing
from ..._base.errors import WorkerDiedError
from ..._base.extension import lib, native
from ..._channels import spill
from ..._channels.queues import Queue
from ..._compat.loaders import SPELL_SECONDS, Job, Outcome, Task
from ..._workers import endings, lifeline
from ..._workers.endings import Death
from . import datasets, shift
from .ctrl_c import CtrlC
from .failures import Failure
from .history import History, Mark
from .parcels import Parcel
from .shift import Notice

Answer = tuple[Task | None, Any]

_NO_ANSWER: Answer = None, None
_EXIT_SECONDS = 5  # as long as torch gives a worker
_DYING_SECONDS = 0.5
_MOST_INDICES_SHOWN = 1024


class _Seat:
    """One worker id. The receiving thread looks after it while `process` lives, and the loop's thread after that."""

    process: BaseProcess

    def __init__(self, worker_id: int, job: Job) -> None:
        self.worker_id, self.job = worker_id, job
        self.tasks, self.replies = Queue(), Queue()
        self.bell = self.replies._reader.fileno()
        self.ctrl_c = CtrlC()
        self.end = -1
        """Our end of the lifeline."""
        self.unanswered: collections.deque[tuple[int, Task]] = collections.deque()
        self.history = History()
        self.ended_in = -1
        """The last epoch in which its stream has ended."""
        self.is_ready = self.has_died = self.is_vacant = False
        self.deaths = 0
        """Since the last answer."""
        self.death = Death(None, None, "")
        self.obstacle: str | None = None
        """Why its stream cannot be resumed."""
        self.fault: Failure | None = None

    def owed(self) -> Task | None:
        """The task that the next answer is for."""
        while self.unanswered:
            if (task := self.unanswered[0][1]).epoch != self.ended_in:
                return task
            self.unanswered.popleft()
        return None

    def cut_lifeline(self) -> None:
        end, self.end = self.end, -1
        if end >= 0:
            lifeline.close(end)


class Team:
    _original: datasets.Original

    def __init__(
        self, make_process: Callable[..., BaseProcess], dataset: object, is_stream: bool, retries: int
    ) -> None:
        self.processes: list[BaseProcess] = []
        self._make_process, self._is_stream, self._retries = make_process, is_stream, retries
        self._dataset = dataset
        self._seats: list[_Seat] = []
        self._numbers = itertools.count()
        self._epoch = self._turn = 0
        self._endings = endings.Endings()
        self._warnings: collections.deque[str] = collections.deque()
        self._fault: Failure | None = None
        self._alarm = open(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), "rb", 0)  # noqa: SIM115

    @property
    def has_failed(self) -> bool:
        return self._fault is not None

    def hire(self, worker_id: int, job: Job) -> None:
        self._start(seat := _Seat(worker_id, job), None)
        if not self._seats:  # only now, since a dataset may close its files as it is pickled
            self._original = datasets.Original(self._dataset)
        self._seats.append(seat)
        self.processes.append(seat.process)

    def _start(self, seat: _Seat, handover: shift.Handover | None) -> None:
        for _ in range(self._retries):
            # Under forkserver, this is how a death shows that comes before the process has its arguments.
            with contextlib.suppress(BrokenPipeError):
                return self._try_to_start(seat, handover)
        self._try_to_start(seat, handover)

    def _try_to_start(self, seat: _Seat, handover: shift.Handover | None) -> None:
        end, far_end = lifeline.create()
        try:
            with far_end, contextlib.closing(Parcel((seat.job, handover))) as parcel:
                arguments = far_end, seat.tasks, seat.replies, seat.ctrl_c, parcel
                process = self._make_process(target=shift.serve, args=arguments)
                process.daemon = True
                process.start()
                parcel.send()
        except BaseException:
            lifeline.close(end)
            raise
        seat.process, seat.end = process, end

    def send(self, worker_id: int, task: Task | None) -> None:
        """None lets the worker go."""
        if not self._seats:
            return
        seat = self._seats[worker_id]
        if task is None:
            seat.tasks.put(None)
            return
        self._epoch = task.epoch
        seat.unanswered.append(entry := (next(self._numbers), task))  # first, since the answer may come at once
        try:
            seat.tasks.put((entry[0], *task))
        except Exception as error:
            if not handlers.raised(error):
                seat.unanswered.pop()
            raise

    def receive(self, timeout: float) -> Answer:
        """Gives no task if `tend` has something to do, or after `wake`. It may raise Empty before the timeout."""
        deadline = time.monotonic() + timeout
        while True:
            seats = [seat for seat in self._seats if not seat.is_vacant]
            self._turn += 1
            was_woken = self._wait(seats, deadline - time.monotonic())
            for offset in range(len(seats)):
                seat = seats[(self._turn + offset) % len(seats)]
                if seat.replies.qsize():
                    return self._read(seat)
                if seat.has_died:  # and all that it sent has been read
                    self._bury(seat)
                    return _NO_ANSWER
            if was_woken:
                return _NO_ANSWER
            if time.monotonic() >= deadline:
                raise queue.Empty

    def _wait(self, seats: list[_Seat], seconds: float) -> bool:
        watched = [self._alarm.fileno(), *(fd for seat in seats for fd in (seat.bell, seat.end))]
        seconds = 0 if any(seat.has_died for seat in seats) else min(max(seconds, 0), SPELL_SECONDS)
        poller = select.poll()
        for fd in watched:
            poller.register(fd, select.POLLIN)
        ready = dict(poller.poll(1000 * seconds))
        for seat in seats:
            # A process that another thread forked during the start keeps the lifeline open.
            if seat.end in ready or (not ready and seat.process.exitcode is not None):
                seat.has_died = True
        return watched[0] in ready and self._alarm.read(8) is not None

    def wake(self) -> None:
        os.eventfd_write(self._alarm.fileno(), 1)

    def _read(self, seat: _Seat) -> Answer:
        # The queue's length counts a reply that is being put, which its worker's death undoes. So this must not wait.
        # An error in taking a reply, unlike one in loading it, leaves it in the queue.
        message = seat.replies._channel[:0]
        try:
            reply = _load(message)
        except BaseException as error:
            if handlers.caused(error):
                seat.replies._channel.give_back(message)
                raise
            return self._answer_unreadable(seat, Failure(where=f"in loading a batch of worker {seat.worker_id}"))
        finally:
            del message  # a traceback would keep it
        if reply is spill.ABSENT:
            return _NO_ANSWER
        if isinstance(reply[0], Notice):
            self._note(seat, *reply)
            return _NO_ANSWER
        number, outcome, data, mark = reply
        while (entry := seat.unanswered.popleft())[0] != number:
            pass  # it came after the end of the stream
        task, seat.deaths = entry[1], 0
        if outcome == Outcome.END:
            seat.ended_in = task.epoch
        if seat.obstacle is None:
            seat.history.record(task, Outcome(outcome), mark and Mark(*mark))
        return task, data

    def _answer_unreadable(self, seat: _Seat, failure: Failure) -> Answer:
        if connection.wait([seat.end], _DYING_SECONDS):
            # What went torch's own way needed its sender. The successor will make it again, and all that followed.
            native.discard_unread(seat.replies._channel)
            return _NO_ANSWER
        if (task := seat.owed()) is not None:
            seat.unanswered.popleft()
            seat.history.record(task, None, None)
        return task, failure

    def _note(self, seat: _Seat, notice: Notice, detail: Any) -> None:
        if notice is Notice.READY:
            seat.is_ready = True
        elif notice is Notice.WARNING:
            self._warnings.append(f"DataLoader worker {seat.worker_id} {detail}.")
        elif notice is Notice.FAULT:
            seat.fault = detail
        else:
            seat.obstacle = detail
            if notice is Notice.LOST:
                seat.fault = self._cannot_resume(seat)

    def _bury(self, seat: _Seat) -> None:
        endings.collect(process := seat.process)
        seat.cut_lifeline()
        ending = self._endings.describe(process.exitcode)
        account = f"DataLoader worker {seat.worker_id} (pid {process.pid}) {ending}"
        seat.death = Death(process.pid, process.exitcode, account)
        seat.deaths += 1
        seat.is_vacant = True

    def tend(self) -> Answer | None:
        """Replaces one worker that has died and has work to do. Raises if the epoch cannot go on."""
        if self._fault is not None:
            self._fault.reraise()
        if self._warnings:
            _warn(self._warnings.popleft())
        for seat in self._seats:
            if seat.is_vacant and (task := seat.owed()) is not None:
                return self._refill(seat, task)
        return None

    def _refill(self, seat: _Seat, task: Task) -> Answer:
        if seat.fault is not None:
            self._fault = seat.fault
        elif seat.obstacle is not None:
            self._fault = self._cannot_resume(seat)
        elif util.is_exiting():
            self._fault = self._died(seat, "The program is exiting.")
        elif seat.deaths > self._retries:
            failure = self._too_many_deaths(seat, task)
            if seat.is_ready and not self._is_stream and not task.begins_epoch:
                seat.unanswered.popleft()
                seat.deaths = 0
                return task, failure  # in that batch's place, like an error of the dataset
            self._fault = failure
        if self._fault is not None:
            self._fault.reraise()
        native.discard_unread(seat.tasks._channel)
        for number, unanswered in seat.unanswered:
            seat.tasks.put((number, *unanswered))
        seat.ctrl_c = CtrlC()
        self._start(seat, shift.Handover(seat.history, self._original.changes(), self._epoch))
        self.processes[seat.worker_id] = seat.process
        seat.is_ready = seat.has_died = seat.is_vacant = False
        self.wake()
        native.count(lib.ZL_LOADER_RESTARTS, 1)
        _warn(f"{seat.death.account}. Process {seat.process.pid} has taken its place.")
        return _NO_ANSWER

    def _died(self, seat: _Seat, sequel: str) -> Failure:
        pid, exitcode, account = seat.death
        return Failure(WorkerDiedError(f"{account}. {sequel}", pid=pid, exitcode=exitcode))

    def _cannot_resume(self, seat: _Seat) -> Failure:
        return self._died(seat, f"Its IterableDataset cannot be resumed: {seat.obstacle}.")

    def _too_many_deaths(self, seat: _Seat, task: Task) -> Failure:
        if task.begins_epoch:
            work = "the start of an epoch"
        else:
            work = "its next batch" if self._is_stream else f"the batch with indices {_show(task.work)}"
        tries = f"That was try {seat.deaths} at {work}, with retries={self._retries}."
        if seat.is_ready:
            return self._died(seat, f"{tries} Look for what in those samples crashes a process or uses up its memory.")
        return self._died(seat, f"{tries} It was still starting: see its output, and look at the worker_init_fn.")

    def stop(self) -> None:
        seats, self._seats = self._seats, []
        try:
            for seat in seats:
                native.discard_unread(seat.tasks._channel)
                with contextlib.suppress(MemoryError):
                    seat.tasks.put(None)
            for seat in [seat for seat in seats if not seat.is_vacant and not _exits(seat)]:
                seat.process.terminate()
                _exits(seat)
        finally:
            for seat in seats:
                seat.cut_lifeline()  # which kills a worker that is still there
                endings.collect(seat.process)
                # A process that was forked meanwhile has these queues too, and would keep what is in them.
                native.discard_unread(seat.tasks._channel)
                native.discard_unread(seat.replies._channel)
            self._alarm.close()


def _load(message: native.Lease) -> Any:
    """A function of its own, so that the profiler can time it."""
    return pickle.loads(message)


def _exits(seat: _Seat) -> bool:
    deadline = time.monotonic() + _EXIT_SECONDS
    while seat.process.exitcode is None and time.monotonic() < deadline:
        seat.ctrl_c.let_through(seat.process)
        native.discard_unread(seat.replies._channel)  # a reply for which the pool had no room waits to be read
        if connection.wait([seat.end], SPELL_SECONDS):
            return True
    return seat.process.exitcode is not None


def _show(indices: Any) -> str:
    if hasattr(indices, "tolist"):  # a tensor or an array would leave out its middle
        indices = indices.tolist()
    if isinstance(indices, list | tuple) and len(indices) > _MOST_INDICES_SHOWN:
        return f"{indices[:_MOST_INDICES_SHOWN]} and {len(indices) - _MOST_INDICES_SHOWN} more"
    return repr(indices)


def _warn(text: str) -> None:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = itertools.takewhile(lambda name: name.startswith(("zerolink_mp.", "torch.utils.data.")), modules)
    warnings.warn(text, RuntimeWarning, stacklevel=1 + len(list(inside)))  # at the loop


tracing.add(sys.modules[__name__], "_load", "rebuild")
