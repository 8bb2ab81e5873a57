"""The standard ProcessPoolExecutor's interface, over our supervisor."""

from __future__ import annotations

import multiprocessing
import operator
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import process as standard
from multiprocessing import util
from typing import Any, TypeVar

from .._base import forks
from .._base.errors import WorkerDiedError
from . import arguments
from .crew import Crew
from .supervisor import Client, Supervisor
from .worker import Duty

T = TypeVar("T")

_supervisors: weakref.WeakSet[Supervisor] = weakref.WeakSet()
_exiting = threading.Event()


def _finish_all() -> None:
    _exiting.set()
    for supervisor in list(_supervisors):
        supervisor.close()
        supervisor.join()


# An ordinary exit handler would come after multiprocessing's, which waits for the workers.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
forks.in_child(_supervisors.clear)


class BrokenWorkerError(WorkerDiedError, standard.BrokenProcessPool):
    """An executor's WorkerDiedError, which the handlers that were written for the standard executor catch too."""


def _begin(future: futures.Future[Any]) -> bool:
    return future.running() or future.set_running_or_notify_cancel()


def _deliver(future: futures.Future[Any], _: int, outcome: tuple[bool, Any]) -> None:
    if outcome[0]:
        future.set_result(outcome[1])
    else:
        future.set_exception(outcome[1])


class ProcessPoolExecutor(standard.ProcessPoolExecutor):
    """A worker that dies is replaced. Its task is run again up to `retries` times, and then gets WorkerDiedError.

    A task that has run for `task_timeout` seconds gets TimeoutError, and its worker is killed and replaced.
    """

    _mp_context: Any

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        retries: int = 0,
        task_timeout: float | None = None,
    ) -> None:
        self._max_workers = arguments.cpu_count() if max_workers is None else operator.index(max_workers)
        if self._max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        arguments.check_initializer(initializer)
        arguments.check_count("retries", retries, 0)
        if max_tasks_per_child is not None:
            arguments.check_count("max_tasks_per_child", max_tasks_per_child, 1)
        if task_timeout is not None and not task_timeout > 0:
            raise ValueError(f"task_timeout must be a number of seconds above 0, or None, not {task_timeout!r}")
        self._mp_context = mp_context or multiprocessing.get_context(None if max_tasks_per_child is None else "spawn")
        self._duty = Duty(initializer, initargs, max_tasks_per_child, for_executor=True)
        self._retries, self._task_timeout = retries, task_timeout
        self._supervisor: Supervisor | None = None
        self._submitting, self._is_shut_down = threading.RLock(), False

    @property
    def _processes(self) -> dict[int | None, Any]:  # type: ignore[override]
        """Programs read this to signal the workers."""
        return {worker.pid: worker for worker in list(self._supervisor.crew.processes)} if self._supervisor else {}

    @property
    def _broken(self) -> bool:  # type: ignore[override]
        """Programs read this to learn whether they need a new executor."""
        return self._supervisor is not None and self._supervisor.failure is not None

    def _start(self) -> Supervisor:
        """As in the standard executor, forked workers all start at the first task, and others as they are needed."""
        size = self._max_workers
        crew = Crew(self._mp_context.Process, size, self._duty, self._task_timeout)
        # A task that has been sent cannot be cancelled. The standard executor sends as many.
        client = Client(_begin, _deliver, BrokenWorkerError, standard._RemoteTraceback, 2 * size + 1)
        forks_workers = self._mp_context.get_start_method() == "fork"
        self._supervisor = supervisor = Supervisor(crew, client, self._retries, size if forks_workers else 1)
        _supervisors.add(supervisor)
        self._close_when_dropped = util.Finalize(self, supervisor.close, exitpriority=15)
        return supervisor

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        with self._submitting:
            if self._supervisor is not None and self._supervisor.failure is not None:
                raise self._supervisor.failure()
            if self._is_shut_down or _exiting.is_set():
                raise RuntimeError(
                    f"cannot schedule new futures after {'shutdown' if self._is_shut_down else 'interpreter shutdown'}"
                )
            supervisor = self._supervisor or self._start()
            supervisor.grow()
            future: futures.Future[T] = futures.Future()
            supervisor.submit((future, 0, fn, args, kwargs))
            return future

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], chunksize: int = 1, **options: Any) -> Iterator[T]:
        # The standard executor wraps even a single call in a chunk, which is never plain.
        mapper = futures.Executor.map if chunksize == 1 else standard.ProcessPoolExecutor.map
        return mapper(self, fn, *iterables, chunksize=chunksize, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._submitting:
            self._is_shut_down = True
        if (supervisor := self._supervisor) is None:
            return
        supervisor.close()
        if cancel_futures:
            for task in supervisor.backlog.copy():
                task[0].cancel()  # type: ignore[union-attr]
        if wait and supervisor.join():
            self._close_when_dropped.cancel()
            self._supervisor = None  # and with it its descriptors

    def terminate_workers(self) -> None:
        """As in Python 3.14: shuts down at once. Waiting tasks are cancelled, and running ones get an error."""
        self._abort(signal.SIGTERM)

    def kill_workers(self) -> None:
        """As `terminate_workers`, with SIGKILL."""
        self._abort(signal.SIGKILL)

    def _abort(self, signal_number: int) -> None:
        self.shutdown(wait=False, cancel_futures=True)
        if self._supervisor is not None:
            self._supervisor.abort(signal_number)
