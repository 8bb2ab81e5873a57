"""A Queue as an item on our own channels, so that a request can carry the queue for its reply."""

from __future__ import annotations

import contextlib
import errno
from queue import Empty, Full
from typing import Any, TypeVar

from .._base.calls import Reduced
from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._codec import Owner, register
from .._memory import home, loans
from .._memory.pool import MemoryPool
from .queues import UNBOUNDED, Queue

_Queue = TypeVar("_Queue", bound=Queue)


def _may_move(queue: Queue) -> bool:
    lease = queue._channel.lease
    if type(queue) is not Queue or lease.pool != home().address or not queue._is_unused():
        return False
    return not (queue._reader.closed or MemoryPool(lease.pool).is_shared(lease.block))


def _move(queue: Queue, pool: int) -> None:
    """In its carrier's pool a queue no longer needs its sender, and a server need not join each client's pool.

    Its items are only claimed, so that they can go back if another thread or a signal handler begins to use it.
    """
    if vars(queue).setdefault("_first_move", attempt := object()) is not attempt:
        return  # two at once would each take some of the items
    new = Queue._over(native.new_queue(queue._maxsize if queue._maxsize != UNBOUNDED else None, pool))
    taken: list[native.Lease] = []
    try:
        for _ in range(queue.qsize()):
            message, item = queue._channel.claim(0)
            taken.append(message)
            new.put_nowait(item)
        queue._channel.move_to(new._channel.lease, queue._idle_references)
    finally:
        while taken and queue._channel.lease.pool != pool:
            queue._channel.finish(taken.pop(), True)
        taken.clear()  # a traceback would keep them


def handle_of(owner: Owner, queue: Queue) -> Any:
    if queue._closed:
        raise ValueError(f"cannot send {queue!r}, which is closed. Send it before you close it.")
    if owner.destination() not in (0, queue._channel.lease.pool) and _may_move(queue):
        with contextlib.suppress(PoolExhaustedError, Empty, Full):
            _move(queue, owner.destination())
    queue._note_sent()
    return owner.keep(queue._channel.lease)


def claim_unless_gone(handle: bytes) -> native.Lease | None:
    try:
        return loans.claim_unless_gone(handle, lib.ZL_QUEUE)
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
    raise OSError(
        errno.EMFILE,
        "cannot receive a queue that lies in its sender's pool: too many open files, and each such pool takes two. "
        "Drop the queues of requests that have been answered, or raise ulimit -n.",
    )


def rebuild(cls: type[_Queue], handle: bytes) -> _Queue:
    """A server must be able to answer a client that has gone. So a queue that has ended arrives as a new one."""
    return cls._over(claim_unless_gone(handle) or native.new_queue(None))


def _send(owner: Owner, queue: Queue) -> Reduced:
    if type(queue).__getstate__ is not Queue.__getstate__:
        raise TypeError(
            f"cannot send a {type(queue).__name__} as an item, because its own state would be lost. Send a plain Queue "
            "and that state, or pass it to a child process when that starts."
        )
    return rebuild, (type(queue), handle_of(owner, queue))


def install() -> None:
    register(Queue, send_on_queue=_send)
