"""The standard contexts, making our queues. The start method itself stays the standard library's to keep."""

import multiprocessing
import sys
from collections.abc import Callable, Iterable
from multiprocessing import context
from typing import Any

from .._memory import ENABLED
from . import queues


class _Context(context.BaseContext):
    def get_context(self, method: str | None = None) -> Any:
        return self if method is None else get_context(method)

    def Queue(self, maxsize: int = 0) -> queues.Queue:
        return queues.Queue(maxsize)

    def JoinableQueue(self, maxsize: int = 0) -> queues.JoinableQueue:
        return queues.JoinableQueue(maxsize)

    def SimpleQueue(self) -> queues.SimpleQueue:
        return queues.SimpleQueue(ctx=self.get_context())

    def Pool(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> "multiprocessing.pool.Pool":
        from .workers import Pool

        return Pool(processes, initializer, initargs, maxtasksperchild, context=self.get_context())


class _DefaultContext(_Context):
    def get_context(self, method: str | None = None) -> Any:
        return get_context(method)


_contexts: dict[str, context.BaseContext] = {}

if sys.platform == "linux":

    class ForkContext(_Context, context.ForkContext):
        pass

    class SpawnContext(_Context, context.SpawnContext):
        pass

    class ForkServerContext(_Context, context.ForkServerContext):
        pass

    _contexts.update(fork=ForkContext(), spawn=SpawnContext(), forkserver=ForkServerContext())


def get_context(method: str | None = None) -> Any:
    """As ``multiprocessing.get_context``."""
    standard = multiprocessing.get_context(method)
    return _contexts[standard.get_start_method()] if ENABLED else standard


default: context.BaseContext = _DefaultContext() if ENABLED else context._default_context
Queue, JoinableQueue, SimpleQueue, Pool = default.Queue, default.JoinableQueue, default.SimpleQueue, default.Pool
