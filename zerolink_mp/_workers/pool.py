"""The standard Pool over our supervisor. Its calls and its classes of results are the standard library's own."""

from __future__ import annotations

import functools
import multiprocessing.pool
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from multiprocessing import util
from typing import Any

from .._base.errors import WorkerDiedError
from . import arguments, buffering
from .crew import Crew
from .supervisor import Client, Job, Supervisor
from .worker import Duty

_standard: Any = multiprocessing.pool
_MOST_SENT = 512  # about as many tiny tasks as the standard Pool's pipe takes


class _TaskQueue:
    """Where the standard calls leave their jobs. Programs add jobs of their own in the same form."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def put(self, job: tuple[Any, Callable[[int], object] | None]) -> None:
        tasks, set_length = job
        is_single = type(tasks) is list and len(tasks) == 1 and set_length is None
        self._supervisor.submit(tasks[0] if is_single else Job(tasks, set_length))

    def qsize(self) -> int:
        return len(self._supervisor.backlog)

    def empty(self) -> bool:
        return not self._supervisor.backlog


def _deliver(cache: dict[int, Any], job: int, index: int, outcome: tuple[bool, Any]) -> None:
    if (result := cache.get(job)) is None:
        return
    try:
        result._set(index, outcome)
    except BaseException:  # from a callback, which runs before the result is marked as ready
        cache.pop(job, None)
        result._pool = None
        result._event.set()
        raise


def _make_worker(make_process: Callable[..., Any], context: Any, **keywords: Any) -> Any:
    process = make_process(context, **keywords)
    process.name = process.name.replace("Process", "PoolWorker")
    process.daemon = True
    return process


def _terminate(supervisor: Supervisor) -> None:
    supervisor.terminate()
    supervisor.join()


class Pool(multiprocessing.pool.Pool):
    """A worker that dies is replaced. Its task is run again up to `retries` times, and then gets WorkerDiedError."""

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
        *,
        retries: int = 0,
    ) -> None:
        self._pool: list[Any] = []
        self._state = _standard.INIT
        self._ctx = context or multiprocessing.get_context()
        self._processes = size = arguments.cpu_count() if processes is None else operator.index(processes)
        self._initializer, self._initargs, self._maxtasksperchild = initializer, initargs, maxtasksperchild
        if size < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None and (not isinstance(maxtasksperchild, int) or maxtasksperchild < 1):
            raise ValueError("maxtasksperchild must be a positive int or None")
        arguments.check_initializer(initializer)
        arguments.check_count("retries", retries, 0)

        self._cache: dict[int, Any] = {}
        self._joining = threading.Event()
        # The threads must not refer to the pool, which is terminated when the program drops it.
        make_worker = functools.partial(_make_worker, self.Process, self._ctx)
        crew = Crew(make_worker, size, Duty(initializer, initargs, maxtasksperchild, for_executor=False), None)
        deliver = functools.partial(_deliver, self._cache)
        client = Client(
            lambda job: True, deliver, WorkerDiedError, _standard.RemoteTraceback, max(_MOST_SENT, 4 * size)
        )
        self._supervisor = Supervisor(crew, client, retries, size)
        self._pool, self._taskqueue = crew.processes, _TaskQueue(self._supervisor)
        self._terminate = util.Finalize(self, _terminate, (self._supervisor,), exitpriority=15)
        self._state = _standard.RUN

    def imap(  # type: ignore[override]
        self, func: Callable[[Any], Any], iterable: Iterable[Any], chunksize: int = 1, *, buffersize: int | None = None
    ) -> Iterator[Any]:
        """With `buffersize`, at most so many chunks are drawn from `iterable` ahead of those that have been read."""
        if buffersize is None:
            return super().imap(func, iterable, chunksize)
        return self._imap_buffered(func, iterable, chunksize, buffersize, ordered=True)

    def imap_unordered(  # type: ignore[override]
        self, func: Callable[[Any], Any], iterable: Iterable[Any], chunksize: int = 1, *, buffersize: int | None = None
    ) -> Iterator[Any]:
        """As `imap`, with the results in the order in which they are ready."""
        if buffersize is None:
            return super().imap_unordered(func, iterable, chunksize)
        return self._imap_buffered(func, iterable, chunksize, buffersize, ordered=False)

    def _imap_buffered(
        self: Any, func: Any, iterable: Iterable[Any], chunksize: int, buffersize: int, ordered: bool
    ) -> Iterator[Any]:
        self._check_running()
        arguments.check_count("chunksize", chunksize, 1)
        arguments.check_count("buffersize", buffersize, 1)
        if chunksize > 1:
            func, iterable = _standard.mapstar, self._get_tasks(func, iterable, chunksize)
        results = (_standard.IMapIterator if ordered else _standard.IMapUnorderedIterator)(self)
        reader = (buffering.Buffered if ordered else buffering.BufferedUnordered)(results, self._supervisor)
        tasks = self._guarded_task_generation(results._job, func, iterable)
        self._taskqueue.put((buffering.throttle(tasks, results, buffersize, weakref.ref(reader), self._joining), None))
        return reader if chunksize == 1 else (item for chunk in reader for item in chunk)

    def _map_async(
        self, func: Any, iterable: Any, mapper: Any, chunksize: int | None = None, *callbacks: Any, **named: Any
    ) -> Any:
        """The standard one divides by the number of live workers, which is 0 while the only one is being replaced."""
        if chunksize is None and self._state == _standard.RUN:
            iterable = iterable if isinstance(iterable, Sized) else list(iterable)
            chunksize = -(-len(iterable) // (4 * self._processes))
        return _standard.Pool._map_async(self, func, iterable, mapper, chunksize, *callbacks, **named)

    def _repopulate_pool(self) -> None:
        self._supervisor.crew.replace()

    def close(self) -> None:
        if self._state == _standard.RUN:
            self._state = _standard.CLOSE
            self._supervisor.close()

    def join(self) -> None:
        if self._state == _standard.RUN:
            raise ValueError("Pool is still running")
        self._joining.set()
        self._supervisor.resume()
        self._supervisor.join()
