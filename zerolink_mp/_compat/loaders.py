"""Running torch's own DataLoader iterator and worker loop over workers that can be replaced.

Torch's code still draws the seeds, reads the sampler, deals out the tasks and orders the batches, so an epoch is the
same as under torch. It is given a context whose queues, event and processes are stand-ins for a `Team`. In a worker,
other stand-ins lead to a `Shift`.
"""

from __future__ import annotations

import enum
import functools
import importlib
import os
import queue
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from .._base.interrupts import Hold
from .probe import expect, part

SPELL_SECONDS = 0.1
"""The longest wait between two looks at Ctrl-C and at the workers."""

_NOTHING: Any = object()


class Outcome(enum.IntEnum):
    """How a worker answers a task."""

    BATCH = 0
    ERROR = 1
    END = 2
    """Its share of an IterableDataset is used up. It answers no more tasks in this epoch."""
    NEW_EPOCH = 3


class Task(NamedTuple):
    epoch: int
    key: Any
    """What torch knows the answer by."""
    work: Any
    """The indices of a batch, or what tells a persistent worker to begin an epoch."""

    @property
    def begins_epoch(self) -> bool:
        return self.key is self.work and not isinstance(self.key, int)


class Job(NamedTuple):
    """What torch would run in a worker, and where the stand-ins go among its arguments."""

    loop: Callable[..., None]
    arguments: tuple[Any, ...]
    places: tuple[int, ...]


class Team(Protocol):
    """One thread calls `receive`, and one all the others. They differ if batches are pinned."""

    processes: list[Any]

    @property
    def has_failed(self) -> bool: ...
    def hire(self, worker_id: int, job: Job) -> None: ...
    def send(self, worker_id: int, task: Task | None) -> None: ...
    def receive(self, timeout: float) -> tuple[Task | None, Any]: ...
    def wake(self) -> None: ...
    def tend(self) -> tuple[Task | None, Any] | None: ...
    def stop(self) -> None: ...


class Shift(Protocol):
    def take(self, timeout: float, fetcher: Any) -> Task | None: ...
    def give(self, outcome: Outcome, data: Any) -> None: ...


class _Context:
    """It also serves as the queue of results, and as the event that tells the workers to stop."""

    def __init__(self, team: Team, hold: Hold) -> None:
        self.team, self.hold, self.epoch = team, hold, 0
        self._queues_made, self._is_set = 0, False

    def Queue(self) -> Any:
        self._queues_made += 1
        return self if self._queues_made == 1 else _Tasks(self, self._queues_made - 2)

    def Event(self) -> Any:
        return self

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        (tasks,) = (argument for argument in args if type(argument) is _Tasks)
        places = tuple(place for place, argument in enumerate(args) if argument is self or argument is tasks)
        job = Job(target, tuple(None if place in places else arg for place, arg in enumerate(args)), places)
        return _Unwatched(functools.partial(self._hire, tasks.worker_id, job))

    def _hire(self, worker_id: int, job: Job) -> None:
        self.hold.deliver()  # each start may take seconds
        self.team.hire(worker_id, job)

    def get(self, timeout: float) -> tuple[Task | None, Any]:
        return self.team.receive(timeout)

    def put(self, item: object) -> None:
        self.team.wake()

    def set(self) -> None:
        self._is_set = True
        self.team.stop()

    def is_set(self) -> bool:
        return self._is_set

    def close(self) -> None:
        pass

    cancel_join_thread = close


class _Unwatched:
    """What torch takes for a worker. Older releases keep it until the program ends, so it lets go of the team."""

    def __init__(self, hire: Callable[[], None]) -> None:
        self._hire = hire
        # Torch's handler of SIGCHLD raises at the death of any child whose pid it has. Our own pid is no child's.
        self.pid = os.getpid()

    def start(self) -> None:
        vars(self).pop("_hire")()

    def join(self, timeout: float) -> None:
        pass

    def is_alive(self) -> bool:
        return False


class _Tasks:
    def __init__(self, context: _Context, worker_id: int) -> None:
        self._context, self.worker_id = context, worker_id

    def put(self, item: Any) -> None:
        key, work = item if type(item) is tuple else (item, item)
        self._context.team.send(self.worker_id, None if item is None else Task(self._context.epoch, key, work))

    def close(self) -> None:
        pass

    cancel_join_thread = close


class _View:
    """A loader with some attributes replaced. Libraries read those of the loader itself, to make another like it."""

    def __init__(self, loader: object, **replaced: Any) -> None:
        vars(self).update(replaced, _viewed=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)


Staff = Callable[[Any], tuple[Team, dict[str, Any]]]
"""Given a loader, makes its team, and the `collate_fn` and `worker_init_fn` that the workers are to use."""


def _iterator_class(base: Any) -> Any:
    class _MultiProcessingDataLoaderIter(base):  # type: ignore[misc]  # the profiler shows this name
        _shutdown = True  # until there are workers
        _worker_pids_set: bool

        def __init__(self, loader: Any, staff: Staff) -> None:
            self._staff, self._pid, self._undelivered = staff, os.getpid(), _NOTHING
            team, replaced = staff(loader)
            self._hold = Hold()
            self._context = _Context(team, self._hold)
            try:
                with self._hold:
                    super().__init__(_View(loader, multiprocessing_context=self._context, **replaced))
            except BaseException:
                self._workers: list[Any] = []  # torch cannot stop them until all have started
                self._shutdown_workers()
                team.stop()
                raise

        def _reset(self, loader: Any, first_iter: bool = False) -> None:
            if first_iter:
                self._workers = self._context.team.processes
                super()._reset(loader, first_iter)
            elif self._shutdown or self._pid != os.getpid():  # the persistent workers have failed, or are not ours
                if self._worker_pids_set:  # a forked child has inherited the entry, and torch refuses a second
                    torch._C._remove_worker_pids(id(self))
                    self._worker_pids_set = False
                type(self).__init__(self, loader, self._staff)
            else:
                with self._hold:
                    self._undelivered = _NOTHING
                    self._context.epoch += 1
                    super()._reset(loader, first_iter)

        def __next__(self) -> Any:
            if self._pid != os.getpid():
                raise RuntimeError("this iterator's workers belong to another process. Call iter(loader) in this one.")
            if self._undelivered is _NOTHING:
                with self._hold:
                    if self._context.team.has_failed:
                        self._tend()
                    self._undelivered = super().__next__()
            batch = self._undelivered  # no call follows, and so no signal handler runs before the loop has it
            self._undelivered = _NOTHING
            return batch

        def _tend(self) -> tuple[Task | None, Any] | None:
            try:
                return self._context.team.tend()
            finally:
                if self._context.team.has_failed:
                    self._shutdown_workers()

        def _try_get_data(self, timeout: float = 5.0) -> tuple[bool, Any]:
            deadline = time.monotonic() + timeout
            while (left_seconds := deadline - time.monotonic()) > 0:
                self._hold.deliver()  # torch has changed nothing yet, so the loop can go on afterwards
                if (answer := self._tend()) is not None:
                    deadline = time.monotonic() + timeout  # a new worker gets the whole time
                else:
                    try:
                        answer = self._data_queue.get(timeout=min(left_seconds, SPELL_SECONDS))
                    except queue.Empty:
                        continue
                task, data = answer
                if task is not None and task.epoch == self._context.epoch:
                    return True, (task.key, data)
            return False, None

        def _shutdown_workers(self) -> None:
            # A forked child has a copy of the iterator, and may collect it.
            if not self._shutdown and self._pid == os.getpid():
                super()._shutdown_workers()

    return _MultiProcessingDataLoaderIter


class _Channels:
    """In a worker: the queue of tasks, the queue of results and the event."""

    def __init__(self, shift: Shift, module: Any) -> None:
        self._shift, self._is_over = shift, False
        self._end, self._error = module._IterableDatasetStopIteration, module.ExceptionWrapper
        self._fetcher, self._begins_epoch = None, True

    def get(self, timeout: float) -> Any:
        if self._begins_epoch:  # the loop has just made a fetcher, which it keeps only in a local variable
            self._fetcher, self._begins_epoch = sys._getframe(1).f_locals.get("fetcher"), False
        if (task := self._shift.take(timeout, self._fetcher)) is None:
            self._is_over = True
            return None
        self._begins_epoch = task.begins_epoch
        return task.work if task.begins_epoch else (task.key, task.work)

    def put(self, answer: tuple[Any, Any]) -> None:
        if self._begins_epoch:
            outcome = Outcome.NEW_EPOCH
        elif isinstance(answer[1], self._error):
            outcome = Outcome.ERROR
        else:
            outcome = Outcome.END if isinstance(answer[1], self._end) else Outcome.BATCH
        self._shift.give(outcome, answer[1])

    def is_set(self) -> bool:
        return self._is_over

    def close(self) -> None:
        pass

    cancel_join_thread = close


def run(job: Job, shift: Shift, wrap_error: type) -> None:
    """Runs torch's worker loop. It calls `wrap_error(where=...)` while it handles an error of the dataset."""
    module: Any = importlib.import_module("torch.utils.data._utils.worker")
    module.ExceptionWrapper = wrap_error
    channels = _Channels(shift, module)
    job.loop(*(channels if place in job.places else argument for place, argument in enumerate(job.arguments)))


def iterator_of(fetcher: Any) -> Any:
    """What ``iter(dataset)`` gave in this worker."""
    return getattr(fetcher, "dataset_iter", None)


def has_run_out(fetcher: Any) -> bool:
    """Whether the last batch was cut short by the iterator's end."""
    return bool(getattr(fetcher, "ended", True))


ErrorWrapper: Any = getattr(torch._utils, "ExceptionWrapper", object)
"""The iterator calls ``reraise()`` of an instance that comes in place of a batch."""


class _Rehearsal:
    """A team that answers each task with its indices, in this process."""

    has_failed = False

    def __init__(self) -> None:
        self.processes: list[Any] = []
        self.jobs: list[Job] = []
        self.tasks: list[Task] = []

    def hire(self, worker_id: int, job: Job) -> None:
        self.jobs.append(job)

    def send(self, worker_id: int, task: Task | None) -> None:
        self.tasks += [task] if task else []

    def receive(self, timeout: float) -> tuple[Task | None, Any]:
        task = self.tasks.pop(0)
        return task, None if task.begins_epoch else task.work

    def tend(self) -> None:
        pass

    wake = stop = tend


@part("mp.DataLoader runs as torch's does, and does not replace workers")
def loader_iterator() -> Any:
    """A class to call with a loader and a `Staff`."""
    data: Any = torch.utils.data
    worker: Any = importlib.import_module("torch.utils.data._utils.worker")
    expect(worker.ExceptionWrapper is ErrorWrapper, "the worker loop wraps errors by a global name")
    expect(isinstance(worker._IterableDatasetStopIteration, type), "a worker reports the end of its stream")
    code = getattr(worker._worker_loop, "__code__", None)
    if code is not None and code.co_filename == worker.__file__:  # else another library has wrapped it
        expect("fetcher" in code.co_varnames, "a worker has its fetcher in a variable of that name")
    fetcher = data._DatasetKind.create_fetcher(data._DatasetKind.Iterable, items := iter([1]), True, list, False)
    expect(iterator_of(fetcher) is items and not has_run_out(fetcher), "a fetcher shows its iterator")
    fetcher.fetch([None, None])
    expect(has_run_out(fetcher), "a fetcher shows that its iterator has ended")

    iterator_class, team = _iterator_class(data.dataloader._MultiProcessingDataLoaderIter), _Rehearsal()
    expect(callable(data.DataLoader._get_iterator), "a loader makes its iterator in one method")
    loader = data.DataLoader(range(3), 2, generator=torch.Generator())
    loader = _View(loader, num_workers=1, prefetch_factor=2, persistent_workers=True)
    with torch.device("cpu"):
        batches = iterator_class(loader, lambda _: (team, {}))
    first = next(batches)
    batches._reset(loader)
    expect([first, *batches] == [[0, 1], [0, 1], [2]], "the iterator gives what its context's queues bring")
    expect([len(job.places) for job in team.jobs] == [3], "a worker is given two queues and an event")
    batches._shutdown_workers()
    return iterator_class


def choose_iterators(choose: Callable[[Any], Any]) -> None:
    """From now on each of torch's loaders first asks `choose(loader)` for its iterator, which may give None."""
    loader_class: Any = torch.utils.data.DataLoader
    if (torchs_own := getattr(loader_class, "_get_iterator", None)) is None:
        return

    def _get_iterator(loader: Any) -> Any:
        return torchs_own(loader) if (iterator := choose(loader)) is None else iterator

    loader_class._get_iterator = _get_iterator
