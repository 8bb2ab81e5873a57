"""The standard contexts, making our channels and pools. The standard library still keeps the start method."""

import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing import context
from typing import Any

from .._channels import primitives, queues


class _Context(primitives.Primitives):
    def get_context(self, method: str | None = None) -> Any:
        return self if method is None else DefaultContext().get_context(method)

    def Queue(self, maxsize: int = 0) -> queues.Queue:
        return queues.Queue(maxsize)

    def JoinableQueue(self, maxsize: int = 0) -> queues.JoinableQueue:
        return queues.JoinableQueue(maxsize)

    def SimpleQueue(self) -> "multiprocessing.queues.SimpleQueue[Any]":
        from .._channels.simple_queue import SimpleQueue

        return SimpleQueue()

    def Pipe(self, duplex: bool = True) -> tuple[Any, Any]:
        from .._channels import pipes

        return pipes.make(duplex)

    def Pool(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        *,
        retries: int = 0,
    ) -> "multiprocessing.pool.Pool":
        from .pool import Pool

        return Pool(processes, initializer, initargs, maxtasksperchild, context=self.get_context(), retries=retries)


class DefaultContext(_Context):
    """Follows the start method that the program has set."""

    def get_context(self, method: str | None = None) -> Any:
        standard = multiprocessing.get_context(method)
        return _contexts.get(standard.get_start_method(), standard)  # a library may have added one, as loky does


class ForkContext(_Context, context.ForkContext):
    pass


class SpawnContext(_Context, context.SpawnContext):
    pass


class ForkServerContext(_Context, context.ForkServerContext):
    pass


_contexts = {"fork": ForkContext(), "spawn": SpawnContext(), "forkserver": ForkServerContext()}
