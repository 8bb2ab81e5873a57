"""The asynchronous path: ordering between processes through counters in shared host memory.

Each sender has a board: a pinned block with a counter for each of its streams. It queues a write of the counter's next
number behind its work, and sends that number, which is called a promise. A receiver that finds the counter below the
number queues a wait on its own stream. The write is always queued before the message leaves, so a wait never depends on
work that has yet to be submitted.

A sender that is killed never writes. Its receivers then set a high bit in the counter, which ends every wait and leaves
the true count readable in the lower bits.
"""

from __future__ import annotations

import contextlib
import os
import struct
import threading
import time
import warnings
import weakref
from multiprocessing import util
from typing import NamedTuple

import torch

from .._base.errors import HandleError
from .._base.extension import lib, native
from .._codec import Owner
from .._memory.fallbacks import Fallback, count_fallback, count_integrity_failure
from .._memory.pool import MemoryPool
from .._tensors import addresses
from . import _gpus, _reaper, _streams, _trials, vmm
from ._streams import Stream

_BOARD_BYTES = 64 << 10  # whole pages at any page size: a page shared with another block cannot be pinned twice
_ABANDONED = 1 << 62
_PROMISE = struct.Struct("<IQiQ")  # the counter's index, the number to wait for, and the sender's pid and identity
_WATCH_SECONDS = 0.05
_LOST = (
    "a CUDA tensor's sender (pid {}) died before its GPU work on the tensor was done, so the contents are incomplete. "
    "With ZEROLINK_CUDA=sync a tensor is complete before it is sent."
)


class _Board:
    def __init__(self, lease: native.Lease, pid: int, identity: int) -> None:
        self.lease, self.pid, self.identity = lease, pid, identity
        self.counters = memoryview(lease).cast("Q")
        self._pointers: dict[int, int] = {}

    def pointer(self, index: int, ordinal: int) -> int:
        """The address at which a GPU sees a counter. The first call pins the board."""
        if not self._pointers:
            lib.zl_note_gpu_use(MemoryPool(self.lease.pool).c)
            _trials.register(self.lease.address, self.lease.nbytes, ordinal)
            self._pointers[ordinal] = 0
            _boards[self.lease.address] = self
        if not self._pointers.get(ordinal):
            self._pointers[ordinal] = _trials.device_pointer(self.lease.address, ordinal)
        return self._pointers[ordinal] + 8 * index

    def has_reached(self, index: int, number: int) -> bool:
        return self.counters[index] & ~_ABANDONED >= number

    def has_lost_sender(self) -> bool:
        pool = MemoryPool(self.lease.pool)
        lib.zl_sweep(pool.c, False)
        return bool(lib.zl_was_swept(pool.c, self.identity))

    def close(self) -> None:
        _trials.unregister(self.lease.address, next(iter(self._pointers)))
        del _boards[self.lease.address]


class _Wait(NamedTuple):
    board: _Board
    counter: int
    number: int
    storage: weakref.ref[torch.UntypedStorage]

    def is_met(self) -> bool:
        return self.board.has_reached(self.counter, self.number)


class _Use:
    """Keeps a board pinned for a queued wait. `_reaper` keeps this alive until the stream has passed the wait."""

    def __init__(self, board: _Board) -> None:
        self.board = board


_boards: dict[int, _Board] = _reaper.outlive_interpreter({})  # those pinned here, by address
_uses: weakref.WeakSet[_Use] = weakref.WeakSet()
_own: _Board | None = None
_sent: dict[Stream, tuple[int, int]] = {}  # the counter's index, and its last number
_exit_hook: util.Finalize[None] | None = None
_waits: list[_Wait] = []
_watcher: threading.Thread | None = None
_unreported: list[str] = []


def promise(stream: Stream) -> bytes | None:
    """What lets a receiver wait for the work that is queued on `stream`. None if the board has no counter left."""
    global _own, _exit_hook
    with addresses.gate:
        if _own is None:
            lease = native.allocate(_BOARD_BYTES, lib.ZL_PROGRESS)
            memoryview(lease)[:] = bytes(_BOARD_BYTES)
            _own = _Board(lease, os.getpid(), lib.zl_own_identity(MemoryPool(lease.pool).c))
        # A multiprocessing child skips atexit hooks, so this is a Finalize. A starting child also discards those that
        # were made while it unpickled its arguments, so the hook may have to be made again.
        if _exit_hook is None or not _exit_hook.still_active():
            _exit_hook = util.Finalize(None, _keep_promises, exitpriority=-100)
        index, number = _sent.get(stream, (len(_sent), 0))
        if index == len(_own.counters):
            return None
        _sent[stream] = index, number + 1
        _streams.call_on(stream, "cuStreamWriteValue64", _own.pointer(index, stream[0]), number + 1, 0)
    return _PROMISE.pack(index, number + 1, _own.pid, _own.identity)


def handle_for(owner: Owner, promised: bytes) -> object:
    assert _own is not None
    return owner.keep(_own.lease, promised)


def _keep_promises() -> None:
    """At exit, waits until every counter that was promised has been written."""
    with contextlib.suppress(vmm.CudaError):  # with the context lost, receivers find out as after a kill
        _streams.synchronise(tuple(_sent))


def wait(handle: bytes, lease: native.Lease, storage: torch.UntypedStorage, stream: Stream) -> None:
    """Orders `stream`, or the host, after the promise in `handle`. `lease` is on the promise's board."""
    index, number, *sender = _PROMISE.unpack(handle[-_PROMISE.size :])
    board = _boards.get(lease.address) or _Board(lease, *sender)
    if board.has_reached(index, number):
        return
    gpu = _gpus.usable(stream[0])
    if gpu is None or not gpu.has_counters or _streams.is_capturing(stream) or board.has_lost_sender():
        if _gpus.mode() == "vmm":
            count_fallback(Fallback.cuda_host_wait)
        _wait_on_host(board, index, number)
        return
    with addresses.gate:
        board = _boards.get(lease.address, board)
        pointer, use = board.pointer(index, stream[0]), _Use(board)
        _uses.add(use)
        if (data := native.lease_of(storage)) is not None:
            data.streams.add(stream)  # a send from another stream must come after this wait too
        _watch(_Wait(board, index, number, weakref.ref(storage)))
        try:
            _streams.call_on(stream, "cuStreamWaitValue64", pointer, number, 0)
        finally:
            _reaper.keep(use)


def _wait_on_host(board: _Board, index: int, number: int) -> None:
    pause = 1e-5
    while not board.has_reached(index, number):
        # Read the counter again: the sender may have written it and exited normally since the last look.
        if board.has_lost_sender() and not board.has_reached(index, number):
            count_integrity_failure()
            raise HandleError("cannot receive: " + _LOST.format(board.pid))
        time.sleep(pause := min(2 * pause, 0.002))


def _watch(new: _Wait) -> None:
    global _watcher
    _waits.append(new)
    if _watcher is None:
        # A stuck stream could block `_reaper`'s thread in a driver call. This thread makes none, so it can free it.
        _watcher = threading.Thread(target=_watch_senders, name="zerolink-cuda-senders", daemon=True)
        _watcher.start()


def _watch_senders() -> None:
    while True:
        time.sleep(_WATCH_SECONDS)
        _review_waits()


def _review_waits() -> None:
    """Forgets the waits that are met. Those whose sender has died are ended, and their storages flagged."""
    seen = _waits[:]
    lost = {board for board in {waiting.board for waiting in seen} if board.has_lost_sender()}
    unmet = [waiting for waiting in seen if not waiting.is_met()]
    for board, index, _, weak in (broken := [waiting for waiting in unmet if waiting.board in lost]):
        if (storage := weak()) is not None:
            storage._zerolink_lost_sender = board.pid  # type: ignore[attr-defined]
        count_integrity_failure()
        _unreported[:] = [_LOST.format(board.pid)]
        board.counters[index] |= _ABANDONED
    # Remove the waits last, so that a send on another thread finds either the wait or the flag on the storage.
    _waits[: len(seen)] = [waiting for waiting in unmet if waiting.board not in lost]
    for pid in {waiting.board.pid for waiting in broken}:
        with contextlib.suppress(RuntimeWarning):  # made an error by a filter; the next send or receipt raises anyway
            warnings.warn(_LOST.format(pid), RuntimeWarning, stacklevel=1)


def _unmet_waits(storage: torch.UntypedStorage) -> list[_Wait]:
    return [waiting for waiting in _waits[:] if waiting.storage() is storage and not waiting.is_met()]


def is_pending(storage: torch.UntypedStorage) -> bool:
    """Whether a received storage still depends on its sender's staying alive."""
    return bool(_unmet_waits(storage))


def _lost_sender(storage: torch.UntypedStorage) -> int | None:
    """The pid of a sender that died and left the storage incomplete, or None.

    The counters are read too, because another receiver may end our wait before our own thread flags the storage.
    """
    for waiting in _unmet_waits(storage):
        if waiting.board.counters[waiting.counter] & _ABANDONED:
            return waiting.board.pid
    return getattr(storage, "_zerolink_lost_sender", None)


def is_in_doubt(storage: torch.UntypedStorage) -> bool:
    """Whether a received storage is pending, or was left incomplete."""
    return _watcher is not None and (is_pending(storage) or _lost_sender(storage) is not None)


def raise_for_losses(storage: torch.UntypedStorage | None = None) -> None:
    """Raises if a sender's death left `storage` incomplete, or left any other so and that has not been raised yet.

    A stream whose wait was ended by such a death has read wrong bytes, which must not pass unnoticed.
    """
    if storage is not None and (pid := _lost_sender(storage)) is not None:
        _unreported.clear()
        raise HandleError("cannot send: " + _LOST.format(pid))
    if _unreported:
        raise HandleError("earlier, " + _unreported.pop())


def _close_boards_of_the_dead() -> None:
    in_use = {use.board for use in _uses}
    for board in tuple(_boards.values()):
        if board is not _own and board not in in_use and board.has_lost_sender():
            board.close()


_reaper.chores.append(_close_boards_of_the_dead)
