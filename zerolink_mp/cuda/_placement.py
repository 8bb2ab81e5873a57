"""Getting CUDA storages into slabs: born there, moved there in place, or copied."""

from __future__ import annotations

import torch

from .._base import tracing
from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._codec import Owner
from .._compat import storages, tensors
from .._memory.fallbacks import Fallback, count_fallback
from .._tensors import addresses, placement
from . import _allocator, _gpus, _progress, _reaper, _segments, _streams, _torch
from ._gpus import Gpu

tracing.add(_allocator, "allocate", "allocate")
tracing.add(_streams, "copy", "copy")
tracing.add(_streams, "synchronise", "wait")
tracing.add(_streams, "synchronise_device", "wait")

_COPY_ATTEMPTS = 3


def _leave_to_torch(reason: Fallback) -> None:
    count_fallback(Fallback.device if _gpus.mode() == "torch" else reason)


def new_storage(nbytes: int, ordinal: int) -> torch.UntypedStorage | None:
    """None if torch is to allocate: the storage is empty, or this process does not use slabs on the GPU."""
    if not nbytes:
        return None
    if (gpu := _gpus.usable(ordinal)) is None:
        _leave_to_torch(Fallback.cuda_unavailable)
        return None
    stream = _streams.current(ordinal)
    _streams.refuse_capture("allocate in the pool", [stream])
    _reaper.try_to_drain()
    lease = _allocator.allocate(gpu, nbytes)
    lease.streams.add(stream)
    return native.storage_over(lease)


def copy_in(storage: torch.UntypedStorage) -> native.Lease | None:
    """Waits for the copy, so that no reader depends on work that this process's death could cut short."""
    if (copy := new_storage(storage.nbytes(), storage.device.index)) is None:
        return None
    lease, stream = native.lease_of(copy), _streams.current(storage.device.index)
    assert lease is not None
    try:
        with addresses.gate:  # or another thread's first send could free the storage's memory in mid-copy
            source = native.lease_of(storage)
            writers = _streams.named(_torch.declared_streams(storage) if source is None else source.streams)
            _streams.refuse_capture("publish a CUDA tensor", writers)
            _streams.join(stream, writers)
            _streams.copy(lease.address, storage.data_ptr(), lease.nbytes, stream)
            _streams.synchronise([stream])
        _progress.raise_for_losses(storage)
        return lease
    finally:
        del lease, copy  # or a traceback would hold the block


def _version(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensors.version(tensor)


def _copy_and_wait(lease: native.Lease, storage: torch.UntypedStorage, tensor: torch.Tensor | None) -> bool:
    """Copies the storage into the block, and waits. False if another thread wrote to `tensor` during every attempt.

    It first waits for the whole GPU: a write still queued on any stream would land in the old memory, and be lost.
    """
    stream = _streams.current(lease.ordinal)
    for _ in range(_COPY_ATTEMPTS):
        version = _version(tensor)
        _streams.synchronise_device(lease.ordinal)
        _streams.copy(lease.address, storage.data_ptr(), lease.nbytes, stream)
        _streams.synchronise([stream])
        if _version(tensor) == version:
            return True
    return False


def _queue_copy(lease: native.Lease, storage: torch.UntypedStorage, old_buffer: torch.UntypedStorage) -> None:
    """Copies in stream order, without waiting. `old_buffer` owns the source, and is kept until the copy has run."""
    stream, declared = _streams.current(lease.ordinal), _streams.named(lease.streams)
    _streams.join(stream, declared)
    _streams.copy(lease.address, storage.data_ptr(), lease.nbytes, stream)
    _reaper.keep(old_buffer, [stream])
    for other in declared:
        _streams.join(other, [stream])


def _move(gpu: Gpu, storage: torch.UntypedStorage, tensor: torch.Tensor | None, delegated: bool) -> native.Lease | None:
    """Copies a storage into a new block, and makes that its memory. None if another thread keeps writing to it.

    Where torch cannot swap a storage's memory, `tensor` gets a new storage, and must be the old one's only user.
    `delegated` says that this thread sends for another, whose stream it does not know.
    """
    ordinal, swap = gpu.properties.ordinal, storages.pointer_swap()
    lease = _allocator.allocate(gpu, storage.nbytes(), patient=False)
    # Torch's allocator protected the storage's use on the stream that made it, and on any given to record_stream. It
    # does not say which those are, so the block's release waits for every stream.
    lease.streams.update((_streams.current(ordinal), (ordinal, _streams.EVERY), *_torch.declared_streams(storage)))
    try:
        # Make this before queueing any work. Dropping a storage delays its block's release until the work is done,
        # but dropping a bare lease, as an error here would, releases the block at once.
        other = native.storage_over(lease) if swap is None else native.donor_for(storage, lease)
        if gpu.has_counters and not delegated:
            _queue_copy(lease, storage, old_buffer=storage if swap is None else other)
        elif not _copy_and_wait(lease, storage, tensor):
            return None
        if swap is not None:
            swap(storage, other)
        elif tensor is not None:
            tensors.repoint(tensor, other, int(tensor.storage_offset()), tensor.shape, tensor.stride())
    finally:
        if native.lease_of(storage) is None:
            vars(storage).pop("_zerolink_lease", None)
    native.count(lib.ZL_BYTES_COPIED, lease.nbytes)
    return lease


def _place(
    storage: torch.UntypedStorage, tensor: torch.Tensor | None, can_move: bool, delegated: bool
) -> native.Lease | Fallback:
    if (lease := native.lease_of(storage)) is not None:
        return lease
    if (gpu := _gpus.usable(ordinal := storage.device.index)) is None:
        return Fallback.cuda_unavailable
    if not delegated:
        _streams.refuse_capture("share a CUDA tensor", [_streams.current(ordinal)])
    if (lease := _segments.window_on(storage, ordinal)) is not None:
        return lease
    if addresses.may_be_kept(storage):
        return Fallback.cuda_address_kept
    if not can_move:
        return Fallback.unmovable
    if tensors.version_counter() is None or not _gpus.can_adopt(ordinal):
        return Fallback.cuda_unavailable
    try:
        return _move(gpu, storage, tensor, delegated) or Fallback.cuda_being_written
    except PoolExhaustedError:
        return Fallback.cuda_no_room


def move_in(
    item: torch.Tensor | torch.UntypedStorage, owner: Owner | None = None, keep_old_buffer: bool = False
) -> native.Lease | None:
    """Gives a CUDA storage a block, if it has none. None, and counted, if it must go torch's way."""
    delegated, can_swap = owner is not None and owner.is_delegated(), storages.pointer_swap() is not None
    with addresses.gate:
        if isinstance(item, torch.Tensor):
            # Torch 2.11 cannot move a storage, but a tensor that is its only user can be given another.
            can_move = can_swap or placement.can_repoint(item)
            result = _place(item.untyped_storage(), item, can_move, delegated)
        else:
            result = _place(item, None, can_swap, delegated)
        if not isinstance(result, Fallback):
            return result
        if owner is not None:  # torch is about to export its address, so no other thread may move it from now on
            addresses.keep_in_place(item.untyped_storage() if isinstance(item, torch.Tensor) else item)
    _leave_to_torch(result)
    return None
