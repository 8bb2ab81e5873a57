"""SimpleQueue, on the same channel as Queue. It has no lock, so it needs no /dev/shm and a kill blocks nobody."""

from __future__ import annotations

import multiprocessing.queues
import os
import queue
import threading
from multiprocessing import context, reduction
from typing import Any

from .._base import handlers
from .._base.calls import Call
from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._codec import Block, Message, Owner, encode_in_parts, standard
from . import ends, pressure, spill

_standard: Any = multiprocessing.queues  # for its private names

_UNREAD_ITEMS = pressure.FIFO_BYTES // 8  # no item takes less in the standard queue, so no program can count on more
_TENSOR_WEIGHTS = [
    pressure.weight(nbytes, pressure.FIFO_BYTES)
    for nbytes in (pressure.FIRST_TENSOR_BYTES, pressure.OTHER_TENSOR_BYTES)
]
_PUTS_PER_CHECK = 32  # counting what is unread walks the queue, so small items share one count
_SMALL_BYTES = 16 << 10


class _Closed:
    """Takes the channel's place in an end that is closed. With the second end, the descriptors and the messages go."""

    ringer = -1
    reader_closed = writer_closed = True

    def __getitem__(self, timeout: float | None) -> Any:
        raise OSError("handle is closed")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else OSError("handle is closed")


_CLOSED: Any = _Closed()


class _Message(Message):
    is_delegated = Owner.is_delegated  # the standard Pool sends from a thread of its own


class _Thread(threading.local):
    raw: list[bytes] | None = None
    """While this thread is in `recv_bytes`, the place for what `send_bytes` was given."""


_thread = _Thread()


def _loads(data: bytes) -> Any:
    return _standard._ForkingPickler.loads(data) if _thread.raw is None else _thread.raw.append(data)


class _Reader(ends.Reader):
    def __init__(self, channel: native.Channel) -> None:
        super().__init__(channel)
        self.lock = threading.Lock()
        self._taken: list[Any] = []

    def poll(self, timeout: float | None = 0.0) -> bool:
        """The standard Pool takes `lock`, and then counts on receiving what it has polled. So that is kept for it."""
        if self._taken or not self.lock.locked():
            return bool(self._taken) or self._channel.poll(timeout)
        try:
            self._taken.append(self._channel[timeout])
        except queue.Empty:
            return False
        except EOFError:
            pass
        return True

    def recv(self) -> Any:
        """It calls nothing once it has the item, since a signal handler that raised after a call would lose that."""
        item = self._taken.pop() if self._taken else self._channel[None]
        while item is spill.ABSENT:
            item = self._channel[None]
        return item

    def recv_bytes(self) -> bytes:
        raw: list[bytes] = []
        try:
            _thread.raw = raw
            item = self.recv()
        finally:
            _thread.raw = None
        return raw[0] if raw else bytes(_standard._ForkingPickler.dumps(item))

    def close(self) -> None:
        channel, self._channel = self._channel, _CLOSED
        if channel.ringer >= 0:
            # Writers must see that this read end is gone. A put only asks the bell how full it is, as either end tells.
            channel.reader_closed = True
            os.dup2(channel.ringer, channel.bell, inheritable=False)


class _Writer(ends.Writer):
    _unchecked_puts = 0

    def send(self, obj: Any) -> None:
        if standard.is_unaltered(_standard):
            self.put_pickled(self.prepare(), obj)
        else:
            self.send_bytes(_standard._ForkingPickler.dumps(obj))

    def send_bytes(self, data: Any) -> None:
        self.put_pickled(self.prepare(), Call(_loads, bytes(data)))

    def prepare(self) -> native.Channel:
        """Returns the channel once it has room for another item."""
        channel = self._channel
        if channel.reader_closed:  # otherwise this process is a reader itself
            native.sleep_unless_broken(self.fileno(), 0)
        if channel.length() >= _UNREAD_ITEMS:
            pressure.wait_until(lambda: self._channel.length() < _UNREAD_ITEMS, self.fileno())
        self._unchecked_puts += 1
        if self._unchecked_puts >= _PUTS_PER_CHECK:
            self._wait_for_room()
        return channel

    def put_pickled(self, channel: native.Channel, obj: Any) -> None:
        parts = encode_in_parts(obj, message := _Message(channel.lease.pool))
        try:
            if len(parts) > 1 or len(parts[0]) > _SMALL_BYTES:
                self._wait_for_room()
            if not _try_put(channel, parts, message):
                self._wait_until_below(pressure.FIFO_BYTES)  # what is read meanwhile may make room
                if not _try_put(channel, parts, message):
                    spill.put(channel, parts, message.leases)
        except Exception as error:
            if not handlers.raised(error):  # a signal may come when the message is already in the queue
                message.discard()
            raise
        finally:
            message.leases.clear()  # a traceback would keep them

    def _wait_for_room(self) -> None:
        self._wait_until_below(pressure.UNREAD_BYTES, *_TENSOR_WEIGHTS)
        self._unchecked_puts = 0

    def _wait_until_below(self, nbytes: int, *weights: int) -> None:
        if native.unread_bytes(self._channel.lease, *weights) >= nbytes:
            pressure.wait_until(lambda: native.unread_bytes(self._channel.lease, *weights) < nbytes, self.fileno())

    def close(self) -> None:
        if not self._channel.reader_closed:
            super().close()
        self._channel, self._keeper = _CLOSED, None


def _try_put(channel: native.Channel, parts: list[Any], message: Message) -> bool:
    try:
        return channel.put_pickle(parts, message.leases, None)
    except PoolExhaustedError:
        return False


class SimpleQueue(multiprocessing.queues.SimpleQueue):  # type: ignore[type-arg]
    """The standard interface. An item arrives whole or not at all, and lasts as long as any process has the queue."""

    def __init__(self, *, ctx: Any = None) -> None:
        self._open(native.new_queue(None), *os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK))

    def _open(self, lease: native.Lease, bell: int, ringer: int) -> None:
        channel = native.Channel(lease, bell, ringer)
        self._reader, self._writer = _Reader(channel), _Writer(channel)
        self._rlock, self._wlock, self._poll = self._reader.lock, threading.Lock(), self._reader.poll

    def __getstate__(self) -> Any:
        context.assert_spawning(self)
        if self._reader.closed or self._writer.closed:
            raise OSError("handle is closed")
        channel = self._reader._channel
        return Block(channel.lease, lib.ZL_QUEUE), reduction.DupFd(channel.bell), reduction.DupFd(channel.ringer)

    def __setstate__(self, state: Any) -> None:
        lease, *inherited = state
        self._open(lease, *map(ends.take_over, inherited))

    def get(self) -> Any:
        return self._reader.recv()

    def put(self, obj: Any) -> None:
        if not standard.is_unaltered(_standard):
            return self._writer.send(obj)
        channel = self._writer.prepare()
        try:
            # put_if_plain() tells by the reference count whether the caller still has `obj`. So give it no second name.
            if channel.put_if_plain(obj, None):
                return
        except PoolExhaustedError:
            pass  # if that was for the message and not for a tensor, there is another way
        self._writer.put_pickled(channel, obj)
