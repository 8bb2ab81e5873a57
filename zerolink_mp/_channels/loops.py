"""Getting and putting from an asyncio loop.

The step that takes or sends a message is made on the loop, with no ``await`` between it and the return, so a cancelled
call has done nothing. Only large copies go to a thread, before a put or after a get, where they can be undone.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from .._base import handlers
from .._base.extension import lib, native
from .._codec import Message, encode_in_parts, kinds, out_of_band

_T = TypeVar("_T")

_INLINE_BYTES = 3 << 19  # such a copy takes under a millisecond, even into new pages
_INLINE_OBJECTS = 2000
# No bell rings when a reader dies with a claim, and the first claim on a queue may begin while we wait.
_RECLAIM_SECONDS, _FIRST_RECLAIM_SECONDS = 0.05, 1.0
_BUSY_SECONDS = 0.0005  # calls that need not wait let other tasks run this often
_NOTHING: Any = object()
_BUFFERS = bytes | bytearray | str
_SCALARS = frozenset({type(None), bool, int, float})


_Key = tuple[asyncio.AbstractEventLoop, object, str]
_turns: weakref.WeakValueDictionary[_Key, _Turn] = weakref.WeakValueDictionary()
"""Weak, so that a task which is left waiting in a closed loop does not keep its channel."""


class _Thread(threading.local):
    pause_at = 0.0


_thread = _Thread()


class _Turn:
    """A loop watches a descriptor for one waiter only, so the others line up here."""

    def __init__(self, key: _Key) -> None:
        self.key, self._lock, self._users = key, asyncio.Lock(), 0
        self.waiter: asyncio.Future[None] | None = None

    async def __aenter__(self) -> _Turn:
        self._users += 1
        try:
            await self._lock.acquire()
        except BaseException:
            self._leave()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()
        self._leave()

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            _turns.pop(self.key, None)


def _turn(channel: object, purpose: str) -> _Turn:
    if (turn := _turns.get(key := (asyncio.get_running_loop(), channel, purpose))) is None:
        turn = _turns[key] = _Turn(key)
    return turn


def _may_go_ahead(channel: native.Channel, purpose: str) -> bool:
    return time.monotonic() < _thread.pause_at and (asyncio.get_running_loop(), channel, purpose) not in _turns


async def _pause_if_due() -> None:
    """Otherwise a task whose queue is always ready would starve the others, and could not be cancelled."""
    if time.monotonic() >= _thread.pause_at:
        await asyncio.sleep(0)
        _thread.pause_at = time.monotonic() + _BUSY_SECONDS


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


def rouse(channel: native.Channel) -> None:
    """Has those who wait for a message look again. Any thread may call it."""
    for reference in _turns.valuerefs():
        if (turn := reference()) is not None and turn.key[1] is channel:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                turn.key[0].call_soon_threadsafe(lambda turn: _wake(turn.waiter), turn)


async def _wait_for_message(channel: native.Channel, turn: _Turn) -> None:
    loop, bell = asyncio.get_running_loop(), channel.watch(False)
    waiter = turn.waiter = loop.create_future()
    loop.add_reader(bell, _wake, waiter)
    timer = loop.call_later(_RECLAIM_SECONDS if channel.has_had_claims else _FIRST_RECLAIM_SECONDS, _wake, waiter)
    try:
        await waiter
        _thread.pause_at = time.monotonic() + _BUSY_SECONDS
    finally:
        loop.remove_reader(bell)
        timer.cancel()


async def _wait_for_room(channel: native.Channel) -> None:
    """It watches a copy of the bell. Closing the queue closes the original, and the loop would then never wake us."""
    loop, bell = asyncio.get_running_loop(), os.dup(channel.watch(True))
    try:
        loop.add_writer(bell, _wake, waiter := loop.create_future())
        await waiter
        _thread.pause_at = time.monotonic() + _BUSY_SECONDS
    finally:
        loop.remove_writer(bell)
        os.close(bell)


async def _in_thread(work: Callable[[], _T]) -> _T:
    """A loop has one such thread at a time. A cancelled call still waits for it, since it uses the caller's memory."""
    loop = asyncio.get_running_loop()
    outcome: list[Any] = []

    def run() -> None:
        try:
            outcome[:] = work(), None
        except BaseException as error:
            outcome[:] = None, error
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(ended.set)

    async with _turn(None, "copy"):
        ended, cancellation = asyncio.Event(), None
        threading.Thread(target=run, name="zerolink_mp").start()
        while not ended.is_set():
            try:
                await ended.wait()
            except asyncio.CancelledError as error:
                cancellation = error
    try:
        if cancellation or outcome[1]:
            raise cancellation or outcome[1]
        return outcome[0]  # type: ignore[no-any-return]
    finally:
        outcome.clear()  # or a traceback would keep it
        cancellation = None


async def _open_large(channel: native.Channel, message: native.Lease) -> Any:
    """The item is loaded on the loop's thread, whose CUDA stream is the one that must wait for its sender."""
    try:
        try:
            load = await _in_thread(functools.partial(out_of_band.prepare, message))
        except BaseException:
            channel.give_back(message)
            raise
        try:
            return load()
        except BaseException as error:
            if handlers.caused(error):
                channel.give_back(message)
            raise
    finally:
        del message  # a traceback would keep it


def _take(channel: native.Channel) -> Any:
    try:
        return channel[:_INLINE_BYTES]
    except queue.Empty:  # another process was first, or has the pool's lock
        return _NOTHING


def _is_unopened(item: object) -> bool:
    return type(item) is native.Lease and item.kind == lib.ZL_MESSAGE


async def get(channel: native.Channel) -> Any:
    item = _NOTHING
    if _may_go_ahead(channel, "get") and channel.linger():
        item = _take(channel)
        if item is not _NOTHING and not _is_unopened(item):
            return item
    # With an item in hand there is nobody in line, so this does not wait.
    async with _turn(channel, "get") as turn:
        while item is _NOTHING:
            if channel.poll(0):
                await _pause_if_due()
            else:
                await _wait_for_message(channel, turn)
            item = _take(channel)
        if not _is_unopened(item):
            return item
        opening, item = _open_large(channel, item), None
        return await opening


def _bytes_to_copy(obj: Any, pool: int) -> int | None:
    """For a buffer, an array, a tensor or a storage. None for anything else."""
    if isinstance(obj, _BUFFERS):
        return len(obj)
    if (is_tensor := hasattr(cls := type(obj), "untyped_storage")) or cls.__name__ == "UntypedStorage":
        try:
            if not (obj.is_cpu if is_tensor else obj.device.type == "cpu"):
                return 0
            storage = obj.untyped_storage() if is_tensor else obj
            return 0 if (lease := native.lease_of(storage)) and lease.pool == pool else int(storage.nbytes())
        except (RuntimeError, NotImplementedError):  # it has several storages, as a sparse tensor does
            return _INLINE_BYTES + 1
    return int(obj.nbytes) if hasattr(cls, "__array_struct__") and hasattr(cls, "nbytes") else None


def _is_quick(obj: object, pool: int) -> bool:
    """Whether sending the item copies little. It is a guess, since an object may pickle other than what it holds."""
    if (size := _bytes_to_copy(obj, pool)) is not None:
        return size <= _INLINE_BYTES
    found, seen, nbytes = [obj], set(), 0
    for each in found:
        if type(each) in _SCALARS or id(each) in seen:
            continue
        seen.add(id(each))
        if (size := _bytes_to_copy(each, pool)) is not None:
            nbytes += size
        elif not isinstance(each, type | ModuleType | FunctionType):
            found += gc.get_referents(each)
        if nbytes > _INLINE_BYTES or len(found) > _INLINE_OBJECTS:
            return False
    return True


class _NeedsLoop(BaseException):
    """Not an Exception, for which the codec would drop the attribute that it was pickling and go on."""


class _Message(Message):
    is_off_loop = False

    def is_delegated(self) -> bool:
        """The codec asks at the first GPU tensor. Only the loop's thread knows which stream that must come after."""
        if self.is_off_loop:
            raise _NeedsLoop
        return False


async def _pack_in_thread(channel: native.Channel, obj: object, message: _Message) -> native.Lease:
    """Another task may be reading a tensor just as its storage moves, so its old memory stays until we are back."""
    old_buffers: list[object] = []

    def pack() -> native.Lease | None:
        native.spare_old_buffers(old_buffers)
        message.is_off_loop = True
        try:
            return native.new_message(channel.lease, encode_in_parts(obj, message))
        except _NeedsLoop:
            return None
        finally:
            message.is_off_loop, message.postponed = False, None
            native.spare_old_buffers(None)

    try:
        if (pickle := await _in_thread(pack)) is not None:
            if old_buffers:  # while the kernel takes them back, starting the next copy's thread would stall the loop
                await _in_thread(functools.partial(kinds.free_buffers, old_buffers))
            return pickle
        message.leases.clear()
        return await _in_thread(functools.partial(native.new_message, channel.lease, encode_in_parts(obj, message)))
    finally:
        if old_buffers:  # giving them back to the kernel takes about as long as the copy
            threading.Thread(target=kinds.free_buffers, args=(old_buffers,), name="zerolink_mp").start()


async def _until_sent(channel: native.Channel, send: Callable[[], _T]) -> _T:
    while True:
        with contextlib.suppress(queue.Full):
            return send()
        # With room to spare, it was the pool's lock that was busy.
        await (_wait_for_room(channel) if channel.length() >= channel.capacity else asyncio.sleep(0))


def may_put_now(channel: native.Channel, obj: object) -> bool:
    is_free = _may_go_ahead(channel, "put") and channel.length() < channel.capacity
    return is_free and _is_quick(obj, channel.lease.pool)


async def put(channel: native.Channel, obj: object) -> None:
    pool = channel.lease.pool
    async with _turn(channel, "put"):
        await _pause_if_due()
        # Wait before pickling, which can have effects, such as handing out a descriptor.
        while channel.length() >= channel.capacity:
            await _wait_for_room(channel)
        is_quick = _is_quick(obj, pool)
        if is_quick and await _until_sent(channel, lambda: channel.put_if_plain(obj, 0)):
            return
        message = _Message(pool)
        pickle: Any = None
        try:
            if is_quick:
                pickle = native.new_message(channel.lease, encode_in_parts(obj, message))
            else:
                pickle = await _pack_in_thread(channel, obj, message)
            await _until_sent(channel, lambda: channel.put_pickle(pickle, message.leases, 0))
        except BaseException as error:
            if not handlers.raised(error):  # a signal may come when the message is already in the queue
                message.discard()
            raise
        finally:
            message.leases.clear()  # a traceback would keep them
            pickle = None
