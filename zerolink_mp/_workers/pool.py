"""The standard process pool. The tensors of its unread tasks and results are let go when it is terminated."""

import functools
import multiprocessing.pool
import threading
from typing import Any

from .._base.extension import lib
from .._channels.queues import SimpleQueue
from .._memory.pool import MemoryPool


class Pool(multiprocessing.pool.Pool):
    _ctx: Any

    def _setup_queues(self) -> None:
        self._inqueue, self._outqueue = SimpleQueue(ctx=self._ctx), SimpleQueue(ctx=self._ctx)
        # A thread of the pool's own writes all the tasks, on behalf of their callers. So nobody contends for
        # this lock, which is quicker to enter than a null context.
        self._quick_put = functools.partial(self._inqueue._send, lock=threading.Lock(), delegated=True)
        self._quick_get = self._outqueue._reader.recv  # type: ignore[attr-defined]

    @classmethod
    def _terminate_pool(cls, taskqueue: Any, inqueue: SimpleQueue, outqueue: SimpleQueue, *rest: Any) -> None:
        super()._terminate_pool(taskqueue, inqueue, outqueue, *rest)  # type: ignore[misc]
        for scope in (inqueue._scope, outqueue._scope):
            lib.zl_clear_scope(MemoryPool(scope.pool).c, scope.block)
