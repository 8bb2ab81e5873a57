"""Queue and JoinableQueue, with their messages in the pool."""

from __future__ import annotations

import multiprocessing.queues
import operator
import os
import pickle
import queue
import select
import sys
import time
from multiprocessing import connection, context, reduction, util
from types import GenericAlias
from typing import Any, Self, cast

from .._base import handlers
from .._base.extension import lib, native
from .._codec import Block, Message, encode_in_parts, routes
from .._memory.pool import MemoryPool
from . import bells
from .claims import Claim
from .ends import Reader, Writer, take_over
from .reading import Reading, loops_module

_NOT_ASKED: Any = object()
UNBOUNDED = 2**31 - 1  # what the standard queue reports


class _Remains:
    """What is left of a closed queue that no other process has."""

    reader_closed = writer_closed = True

    def __init__(self, unread: int) -> None:
        self.length = lambda: unread

    def __getitem__(self, key: object) -> Any:
        raise OSError("handle is closed")

    def __getattr__(self, name: str) -> Any:
        raise OSError("handle is closed")


def send(
    channel: native.Channel, obj: Any, timeout: float | None, route: routes.Route | None, many_readers: bool = False
) -> None:
    message = Message(channel.lease.pool, many_readers)
    message.substitute = None if route is None else route.substitute_in(obj)
    try:
        channel.put_pickle(encode_in_parts(obj, message), message.leases, timeout)
    except Exception as error:
        if not handlers.raised(error):  # a signal may come when the message is already in the queue
            message.discard()
        raise
    finally:
        message.leases.clear()  # a traceback would keep them


class Queue(Reading, multiprocessing.queues.Queue):  # type: ignore[type-arg]
    """The standard queue's interface. It has no feeder thread: when ``put()`` returns, the item is in the queue."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]
    _thread = None
    _closed_with_backlog = _join_cancelled = False

    def __init__(self, maxsize: int = 0, *, ctx: Any = None) -> None:
        self._maxsize = min(operator.index(maxsize), UNBOUNDED) if maxsize > 0 else UNBOUNDED
        lease = native.new_queue(self._maxsize if maxsize > 0 else None)
        self._open(lease, *os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK))

    @classmethod
    def _over(cls, lease: native.Lease) -> Self:
        """The queue in this block, for any process. It has no pipe, so it takes no descriptor and never ends."""
        self = cls.__new__(cls)
        self._open(lease)
        self._maxsize = min(self._channel.capacity, UNBOUNDED)
        return self

    def _open(self, lease: native.Lease, bell: int = -1, ringer: int = -1) -> None:
        self._channel = native.Channel(lease, bell, ringer)
        self._reader, self._writer = Reader(self._channel), Writer(self._channel)
        self._after_fork()
        util.register_after_fork(self, Queue._after_fork)
        self._idle_references = sys.getrefcount(self._channel)

    def _is_unused(self) -> bool:
        """Whether this process has no call on the queue under way, no claim on an item, and has never selected."""
        return sys.getrefcount(self._channel) == self._idle_references and not self._channel.is_watched

    def _note_sent(self) -> None:
        """Call this before the queue goes to a process that lacks its pipe. From then on it has no end of file."""
        self._channel.note_sent()

    def _after_fork(self) -> None:
        # The standard queue's feeder would still be writing that backlog, so a new child would get the write end.
        if self._closed_with_backlog and isinstance(self._channel, native.Channel) and self._channel.bell >= 0:
            self._channel.ringer = os.open(f"/proc/self/fd/{self._channel.bell}", os.O_WRONLY | os.O_NONBLOCK)
        self._closed = self._closed_with_backlog = self._join_cancelled = False
        self._route: routes.Route | None = _NOT_ASKED  # a process knows it by the time of its first put()

    def __getstate__(self) -> Any:
        context.assert_spawning(self)
        pipe = [reduction.DupFd(end) for end in (self._channel.bell, self._channel.ringer) if end >= 0]
        block = Block(self._channel.lease, lib.ZL_QUEUE)
        return self._maxsize, block, pipe, self._reader.closed, self._closed_with_backlog

    def __setstate__(self, state: Any) -> None:
        self._maxsize, lease, inherited, reader_closed, self._closed_with_backlog = state
        self._open(lease, *map(take_over, inherited))
        self._channel.reader_closed = reader_closed

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        if self._closed:
            raise self._refusal()
        if self._route is _NOT_ASKED:
            self._route = routes.find(self)
        if not block:  # no program expects Full from a queue with no bound, so that waits for a busy pool
            timeout = None if self._maxsize == UNBOUNDED else 0
        # put_if_plain() tells by the reference count whether the caller still has `obj`. So give it no second name.
        if self._route is not None or not self._channel.put_if_plain(obj, timeout):
            self._put_pickled(obj, timeout)

    def _put_pickled(self, obj: Any, timeout: float | None) -> None:
        if self._maxsize != UNBOUNDED:
            # Wait before pickling, which can have effects, such as handing out a descriptor, that Full would not undo.
            start = time.monotonic()
            self._channel.wait_for_room(timeout)
            timeout = None if timeout is None else timeout - (time.monotonic() - start)
        try:
            if timeout is None:
                send(self._channel, obj, None, self._route)
            else:  # pickling may have to wait for the pool's lock
                native.within(timeout, queue.Full, lambda: send(self._channel, obj, timeout, self._route))
        except Exception as error:
            if self._route is None or handlers.raised(error):
                raise
            send(self._channel, self._route.report_of_failure(obj), timeout, None)

    async def put_async(self, obj: Any) -> None:
        """As ``put()``, for asyncio. If it is cancelled, it has sent nothing. Do not change `obj` until it returns."""
        if self._closed:
            raise self._refusal()
        if self._route is _NOT_ASKED:
            self._route = routes.find(self)
        loops = loops_module()
        try:  # as in put(), `obj` must have no second name
            if loops.may_put_now(self._channel, obj) and self._channel.put_if_plain(obj, 0):
                return
        except queue.Full:
            pass
        await loops.put(self._channel, obj)

    def claim(self, block: bool = True, timeout: float | None = None) -> Claim:
        """As ``get()``, for ``with queue.claim() as item:``.

        The item goes back to the front of the queue if this process dies inside the block, or leaves it by
        KeyboardInterrupt or SystemExit. Any other way out uses it up.
        """
        if self._closed:
            raise self._refusal()
        return Claim(self._channel, *self._channel.claim(timeout if block else 0))

    def qsize(self) -> int:
        return self._channel.length()

    def empty(self) -> bool:
        """False at end of file, as for the standard queue, so that a loop which asks first gets to see EOFError."""
        return not (self._channel.length() if self._closed else self._channel.poll(0))

    def full(self) -> bool:
        return self._channel.length() >= self._maxsize

    def close(self) -> None:
        # The standard queue's ends are closed by its feeder thread, which a process has only after a put().
        if not self._closed and self._route is not _NOT_ASKED:
            self._closed_with_backlog = not self._writer.closed and self._channel.length() > 0
            self._channel.close_writer()
        self._closed = True
        self._discard_if_abandoned()

    def _discard_if_abandoned(self) -> None:
        """Closing alone does not give up the unread items: a child that is started later can still read them."""
        abandoned = self._closed and self._join_cancelled and isinstance(self._channel, native.Channel)
        if abandoned and (unread := self._channel.length()):
            lease = self._channel.lease
            if not MemoryPool(lease.pool).is_shared(lease.block):
                # No other process has the queue, so let its messages go. A thread inside get() keeps its own reference.
                self._channel = self._reader._channel = self._writer._channel = cast("native.Channel", _Remains(unread))
                self._writer._keeper = None

    def join_thread(self) -> None:
        assert self._closed, f"Queue {self!r} not closed"

    def cancel_join_thread(self) -> None:
        self._join_cancelled = True
        self._discard_if_abandoned()


class JoinableQueue(Queue, multiprocessing.queues.JoinableQueue):  # type: ignore[type-arg]
    def _discard_if_abandoned(self) -> None:
        """Keeps the queue, because `join` and `task_done` still work."""

    def task_done(self) -> None:
        self._channel.task_done()

    def join(self) -> None:
        self._channel.join()


def install() -> None:
    native.bind(loads=pickle.loads, empty_error=queue.Empty, full_error=queue.Full)
    native.Channel.bind(handlers.caused, connection.wait, vars(select), bells.open_fifo)
