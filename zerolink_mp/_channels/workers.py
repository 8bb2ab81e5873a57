"""The standard Pool, with tickets that end when it does."""

import contextlib
import functools
import multiprocessing.pool
from typing import Any

from .._memory import lib
from .._memory.pool import Pool as MemoryPool
from .queues import SimpleQueue


class Pool(multiprocessing.pool.Pool):
    _ctx: Any

    def _setup_queues(self) -> None:
        self._inqueue, self._outqueue = SimpleQueue(ctx=self._ctx), SimpleQueue(ctx=self._ctx)
        # One thread writes the tasks, so it needs no lock.
        self._quick_put = functools.partial(self._inqueue._send, lock=contextlib.nullcontext())
        self._quick_get = self._outqueue._reader.recv  # type: ignore[attr-defined]

    @classmethod
    def _terminate_pool(cls, taskqueue: Any, inqueue: SimpleQueue, outqueue: SimpleQueue, *rest: Any) -> None:
        super()._terminate_pool(taskqueue, inqueue, outqueue, *rest)  # type: ignore[misc]
        for scope in (inqueue._scope, outqueue._scope):
            lib.zl_clear_scope(MemoryPool(scope.pool).c, scope.block)
