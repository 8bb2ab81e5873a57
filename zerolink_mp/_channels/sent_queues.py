"""A Queue as an item on our own channels, so that a request can carry the queue for its reply."""

from __future__ import annotations

import _thread
import contextlib
from typing import Any, TypeVar

from .._base.calls import Reduced
from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._codec import Owner, register
from .._memory import home, loans
from .._memory.pool import MemoryPool
from .queues import _UNBOUNDED, Queue

_Queue = TypeVar("_Queue", bound=Queue)


def _may_move(queue: Queue) -> bool:
    """Another thread could begin to wait on the old block at any moment, and would then wait for good."""
    lease = queue._channel.lease
    if type(queue) is not Queue or lease.pool != home().address or _thread._count() or not queue._is_unused():
        return False
    return not (queue._reader.closed or MemoryPool(lease.pool).is_shared(lease.block))


def _pass_on(old: native.Channel, new: Queue, taken: list[native.Lease]) -> None:
    """The items are only claimed, so they go back to the old block if `taken` is dropped before that is."""
    while old.length():
        message, item = old.claim(0)
        taken.append(message)
        new.put_nowait(item)


def _move(queue: Queue, pool: int) -> None:
    """In its carrier's pool a queue no longer needs its sender, and a server need not join each client's pool."""
    old, taken = queue._channel, list["native.Lease"]()
    lease = native.new_queue(queue._maxsize if queue._maxsize != _UNBOUNDED else None, pool)
    try:
        _pass_on(old, Queue._over(lease), taken)
        queue._open(lease)
        _pass_on(old, queue, taken)  # what a signal handler has put meanwhile
    finally:
        taken.clear()  # a traceback would keep them


def handle_of(owner: Owner, queue: Queue) -> Any:
    if queue._closed:
        raise ValueError(f"cannot send {queue!r}, which is closed. Send it before you close it.")
    if owner.destination() not in (0, queue._channel.lease.pool) and _may_move(queue):
        with contextlib.suppress(PoolExhaustedError):
            _move(queue, owner.destination())
    queue._note_sent()
    return owner.keep(queue._channel.lease)


def rebuild(cls: type[_Queue], handle: bytes) -> _Queue:
    """A server must be able to answer a client that has gone. So a queue that has ended arrives as a new one."""
    return cls._over(loans.claim_unless_gone(handle, lib.ZL_QUEUE) or native.new_queue(None))


def _send(owner: Owner, queue: Queue) -> Reduced:
    return rebuild, (type(queue), handle_of(owner, queue))


def install() -> None:
    register(Queue, send_on_queue=_send)
