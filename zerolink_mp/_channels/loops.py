"""Getting and putting from an asyncio loop.

The step that takes or sends a message is made on the loop, with no ``await`` between it and the return, so a cancelled
call has done nothing. Only large copies go to a thread, before a put or after a get, where they can be undone.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import queue
import threading
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from .._base import handlers
from .._base.extension import lib, native
from .._codec import Message, encode_in_parts, out_of_band

_T = TypeVar("_T")

_INLINE_BYTES = 3 << 19  # such a copy takes under a millisecond, even into new pages
_INLINE_OBJECTS = 2000
_RECLAIM_SECONDS = 0.05
_SCALARS = frozenset({type(None), bool, int, float})


class _Turn(asyncio.Lock):
    """A loop watches a descriptor for one waiter only, so the others line up here."""

    waiter: asyncio.Future[None] | None = None


_turns: weakref.WeakValueDictionary[tuple[asyncio.AbstractEventLoop, object, str], _Turn]
_turns = weakref.WeakValueDictionary()


def _turn(channel: object, purpose: str) -> _Turn:
    if (turn := _turns.get(key := (asyncio.get_running_loop(), channel, purpose))) is None:
        turn = _turns[key] = _Turn()
    return turn


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


def rouse(channel: native.Channel) -> None:
    """Has those who wait for a message look again. Any thread may call it."""
    for reference in _turns.valuerefs():
        loop, wanted, _ = reference.key  # type: ignore[attr-defined]
        if wanted is channel and (turn := reference()) is not None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(lambda turn: _wake(turn.waiter), turn)


async def _wait(channel: native.Channel, turn: _Turn, for_room: bool) -> None:
    loop, bell = asyncio.get_running_loop(), channel.watch(for_room)
    waiter = turn.waiter = loop.create_future()
    (loop.add_writer if for_room else loop.add_reader)(bell, _wake, waiter)
    # No bell rings when a reader dies with a claim.
    timer = loop.call_later(_RECLAIM_SECONDS, _wake, waiter) if channel.has_had_claims else None
    try:
        await waiter
    finally:
        (loop.remove_writer if for_room else loop.remove_reader)(bell)
        if timer is not None:
            timer.cancel()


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


async def get(channel: native.Channel) -> Any:
    async with (turn := _turn(channel, "get")):
        while True:
            if not channel.poll(0):
                await _wait(channel, turn, False)
            try:
                item = channel[:_INLINE_BYTES]
            except queue.Empty:
                await asyncio.sleep(0)  # another process was first, or has the pool's lock
                continue
            if type(item) is native.Lease and item.kind == lib.ZL_MESSAGE:
                opening, item = _open_large(channel, item), None
                return await opening
            return item


def _bytes_to_copy(obj: Any, pool: int) -> int | None:
    """For a buffer, an array or a tensor. None for anything else."""
    if isinstance(obj, bytes | bytearray | str):
        return len(obj)
    if hasattr(cls := type(obj), "untyped_storage"):
        try:
            if not obj.is_cpu:
                return 0
            storage = obj.untyped_storage()
            return 0 if (lease := native.lease_of(storage)) and lease.pool == pool else int(storage.nbytes())
        except (RuntimeError, NotImplementedError):  # it has several storages, as a sparse tensor does
            return _INLINE_BYTES + 1
    return int(obj.nbytes) if hasattr(cls, "__array_struct__") and hasattr(cls, "nbytes") else None


def _is_quick(obj: object, pool: int) -> bool:
    """Whether sending the item copies little. It is a guess, since an object may pickle other than what it holds."""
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


class _Delegated(Message):
    def is_delegated(self) -> bool:
        return True


async def _pack_in_thread(channel: native.Channel, obj: object, message: Message) -> native.Lease:
    """Another task may be reading a tensor just as its storage moves, so its old memory stays until we are back."""
    old_buffers: list[object] = []

    def pack() -> native.Lease:
        native.spare_old_buffers(old_buffers)
        try:
            return native.new_message(channel.lease, encode_in_parts(obj, message))
        finally:
            native.spare_old_buffers(None)

    try:
        return await _in_thread(pack)
    finally:
        if old_buffers:  # giving them back to the kernel takes about as long as the copy
            threading.Thread(target=old_buffers.clear, name="zerolink_mp").start()


async def _until_sent(channel: native.Channel, turn: _Turn, send: Callable[[], _T]) -> _T:
    while True:
        try:
            return send()
        except queue.Full:
            await _wait(channel, turn, True)


async def put(channel: native.Channel, obj: object) -> None:
    pool = channel.lease.pool
    async with (turn := _turn(channel, "put")):
        # Wait before pickling, which can have effects, such as handing out a descriptor.
        while channel.length() >= channel.capacity:
            await _wait(channel, turn, True)
        is_quick = _is_quick(obj, pool)
        if is_quick and await _until_sent(channel, turn, lambda: channel.put_if_plain(obj, 0)):
            return
        message, pickle = (Message if is_quick else _Delegated)(pool), None
        try:
            if is_quick:
                pickle = native.new_message(channel.lease, encode_in_parts(obj, message))
            else:
                pickle = await _pack_in_thread(channel, obj, message)
            await _until_sent(channel, turn, lambda: channel.put_pickle(pickle, message.leases, 0))
        except BaseException as error:
            if not handlers.raised(error):  # a signal may come when the message is already in the queue
                message.discard()
            raise
        finally:
            message.leases.clear()  # a traceback would keep them
            pickle = None
