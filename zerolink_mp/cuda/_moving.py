"""Moving storages from torch's allocator into slabs, in place and many at a time.

A write that is still queued on any stream would land in the old memory and be lost. A send cannot wait for all streams,
though: one may hold a receive whose peer is waiting for this very message. So a send moves storages only if the other
streams finish soon, and otherwise leaves them to torch. Nothing here waits while it has `addresses.gate`.
"""

from __future__ import annotations

import enum
import math
import operator
from dataclasses import dataclass
from typing import Any

import torch

from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._base.log import warn_once
from .._compat import storages, tensors
from .._memory import slabs
from .._memory.fallbacks import Fallback
from .._tensors import addresses
from . import _allocator, _fences, _reaper, _streams, _torch
from ._gpus import Gpu
from ._messages import Users
from ._streams import Stream

_COPY_ATTEMPTS = 3

_cached_by_torch_bytes = 0


class Purpose(enum.Enum):
    share = enum.auto()
    send = enum.auto()
    delegated_send = enum.auto()
    """By a thread that sends for another, whose stream it does not know."""


@dataclass(slots=True)
class _Move:
    storage: torch.UntypedStorage
    source: int
    lease: native.Lease
    donor: torch.UntypedStorage
    """Has the block until the swap, and the old memory after it. Dropping it keeps the block for the queued copy."""


def _plan(gpu: Gpu, users: Users, refusals: dict[torch.UntypedStorage, Fallback]) -> list[_Move]:
    """Gives each storage a block. Taking the largest first lets the others fill what is left of each slab."""
    moves, sizes = [], {storage: storage.nbytes() for storage in users}
    remaining_bytes, smallest_refused = sum(sizes.values()), math.inf
    for storage, nbytes in sorted(sizes.items(), key=operator.itemgetter(1), reverse=True):
        remaining_bytes -= nbytes
        try:
            if nbytes >= smallest_refused:
                raise PoolExhaustedError
            lease = _allocator.allocate(gpu, nbytes, patient=False, following_bytes=remaining_bytes)
        except PoolExhaustedError:
            refusals[storage], smallest_refused = Fallback.cuda_no_room, nbytes
            continue
        source = storage.data_ptr()
        if native.lease_of(storage) is None:  # asked second, so that `source` is not where another thread moved it
            moves.append(_Move(storage, source, lease, native.donor_for(storage, lease)))
    return moves


def _is_unchanged(move: _Move) -> bool:
    """Whether no other thread has moved or resized the storage since it was planned."""
    return move.storage.data_ptr() == move.source and move.storage.nbytes() == move.lease.nbytes


def _still_movable(moves: list[_Move]) -> list[_Move]:
    if addresses.all_may_be_kept():
        return []
    return [move for move in moves if _is_unchanged(move) and not addresses.may_be_kept(move.storage)]


def _queue_copies(moves: list[_Move], stream: Stream) -> None:
    _streams.copy_each([(move.lease.address, move.source, move.lease.nbytes) for move in moves], stream)


def _swap(moves: list[_Move]) -> None:
    """The old memory is kept for the work that is queued by now. Any thread may have queued a read of it."""
    global _cached_by_torch_bytes
    swap: Any = storages.any_swap()
    _reaper.keep([move.donor for move in moves])
    for move in moves:
        if declared := _torch.declared_streams(move.storage):
            move.lease.streams.update(declared)
        native.introduce(move.storage, move.lease)
        swap(move.storage, move.donor)
    native.count(lib.ZL_BYTES_COPIED, nbytes := sum([move.lease.nbytes for move in moves]))
    _cached_by_torch_bytes += nbytes


def _declared(users: Users) -> set[Stream]:
    return set().union(*map(_torch.declared_streams, users))


def _move_in_stream_order(gpu: Gpu, users: Users, refusals: dict[torch.UntypedStorage, Fallback]) -> None:
    """The asynchronous way. It comes after the current and the declared streams only, and the host does not wait."""
    stream, declared = _streams.current(gpu.properties.ordinal), _declared(users)
    moves = _plan(gpu, users, refusals)
    with addresses.gate:
        moves = _still_movable(moves)
        _streams.join(stream, declared)
        _queue_copies(moves, stream)
        for move in moves:
            move.lease.streams.add(stream)
        _swap(moves)
        for other in declared:
            _streams.join(other, [stream])


def _has_gone_quiet(ordinal: int, streams: set[Stream], purpose: Purpose) -> bool:
    """Whether all the work that is queued on the GPU has run. Only `streams` are waited for without a limit."""
    if purpose is Purpose.delegated_send:
        return _fences.wait_for_another_thread(ordinal, streams) and _fences.allowed_in_background()
    if (fences := _fences.place([ordinal], streams)) is None:
        return False
    if purpose is Purpose.send:
        _streams.finish(streams)
        return _fences.passes_soon(fences)
    with _streams.relaxed():
        fences[0].synchronise()
    return True


def _move_and_wait(gpu: Gpu, users: Users, purpose: Purpose, refusals: dict[torch.UntypedStorage, Fallback]) -> None:
    """A storage keeps its old memory until its copy is done, so other threads and streams always read right bytes."""
    ordinal, moves = gpu.properties.ordinal, None
    streams, copying = {_streams.current(ordinal), *_declared(users)}, _streams.private(ordinal)
    for _ in range(_COPY_ATTEMPTS):
        versions = [(storage, user, tensors.version(user)) for storage in users for user in users[storage]]
        if not _has_gone_quiet(ordinal, streams, purpose):
            refusals.update(dict.fromkeys(users, Fallback.cuda_busy))
            warn_once(
                "leaves a CUDA tensor to torch's own sharing, so it needs its sender until it is dropped",
                "other streams may have had unfinished work on it at its first send. Make such tensors with "
                "zerolink_mp.empty, or call zerolink_mp.share on them beforehand.",
            )
            return
        moves = _plan(gpu, users, refusals) if moves is None else moves
        with addresses.gate:
            _queue_copies(moves := list(filter(_is_unchanged, moves)), copying)
        _streams.synchronise([copying])
        with addresses.gate:
            moves = _still_movable(moves)
            written = {storage for storage, user, version in versions if tensors.version(user) != version}
            users = {move.storage: users[move.storage] for move in moves if move.storage in written}
            _swap([move for move in moves if move.storage not in users])
        if not (moves := [move for move in moves if move.storage in users]):
            return
    refusals.update(dict.fromkeys(users, Fallback.cuda_being_written))


def move(gpu: Gpu, users: Users, purpose: Purpose) -> dict[torch.UntypedStorage, Fallback]:
    """Moves storages of one GPU. Returns the reason for each that stays, unless another thread caused that."""
    refusals: dict[torch.UntypedStorage, Fallback] = {}
    slabs_before = _allocator.slabs_made
    if gpu.has_counters and purpose is Purpose.send:
        _move_in_stream_order(gpu, users, refusals)
    else:
        _move_and_wait(gpu, users, purpose, refusals)
    # Torch's cache keeps the old memory. While the pool need not grow, that is what a stream of new tensors reuses.
    # A thread that sends for another leaves it: the program may be queueing work that cudaFree would wait for.
    has_grown = _allocator.slabs_made != slabs_before and _cached_by_torch_bytes >= slabs.SLAB_BYTES // 2
    if has_grown and purpose is not Purpose.delegated_send:
        _reaper.try_to_drain()  # one drain puts a fence behind the old buffers, and the next lets them go
        if _fences.all_gpus_are_idle():
            _reaper.try_to_drain()
            free_old_memory()
    return refusals


def free_old_memory() -> None:
    """Has torch give back what the moved storages left in its cache. That waits for the whole GPU."""
    global _cached_by_torch_bytes
    if _cached_by_torch_bytes:
        _cached_by_torch_bytes = 0
        _allocator.empty_torchs_cache()
