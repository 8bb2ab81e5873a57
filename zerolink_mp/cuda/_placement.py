"""Getting CUDA storages into slabs: born there, or moved there in place."""

from __future__ import annotations

import threading

import torch

from .._channels import tracing
from .._errors import PoolExhaustedError
from .._memory import lib, native
from .._memory.statistics import Fallback, count, count_fallback
from .._tensors import addresses, placement, torch_compat
from . import _allocator, _gpus, _reaper, _segments, _streams, _torch
from ._gpus import Gpu

tracing.add(_allocator, {"allocate": "allocate"})
tracing.add(_streams, {"copy": "copy", "synchronise": "wait", "synchronise_device": "wait"})


def _leave_to_torch(reason: Fallback) -> None:
    count_fallback(Fallback.device if _gpus.mode() == "torch" else reason)


def new_storage(ordinal: int, nbytes: int) -> torch.UntypedStorage | None:
    """None if tensors on this GPU are torch's business."""
    if (gpu := _gpus.usable(ordinal)) is None:
        _leave_to_torch(Fallback.cuda_unavailable)
        return None
    stream = _streams.current(ordinal)
    _streams.refuse_capture("allocate in the pool", [stream])
    _reaper.drain()
    lease = _allocator.allocate(gpu, nbytes)
    lease.streams.add(stream)
    return native.storage_over(lease)


def is_pickling_for_another_thread() -> bool:
    """A standard queue and a process pool pickle on a thread of their own, which cannot know the caller's stream."""
    target = getattr(threading.current_thread(), "_target", None)
    return getattr(target, "__qualname__", None) in ("Queue._feed", "Pool._handle_tasks")


def _move(gpu: Gpu, storage: torch.UntypedStorage, only_user: torch.Tensor | None) -> native.Lease:
    ordinal, nbytes = gpu.properties.ordinal, storage.nbytes()
    stream, lease = _streams.current(ordinal), _allocator.allocate(gpu, nbytes)
    lease.streams.update((stream, *_torch.declared_streams(storage)))
    # Made before any work is queued, since it is a storage's end that waits for such work.
    other = native.donor_for(storage, lease) if only_user is None else native.storage_over(lease)
    waits = not gpu.has_counters or is_pickling_for_another_thread()
    if waits:
        _streams.synchronise_device(ordinal)  # a write that came late, from any stream, would go to the old memory
    _streams.join(stream, tuple(lease.streams))
    _streams.copy(lease.address, storage.data_ptr(), nbytes, stream)
    if waits:
        _streams.synchronise([stream])
    else:
        _reaper.keep(other if only_user is None else storage, [stream])
    if only_user is not None:
        offset = int(only_user.storage_offset())
        torch_compat.repoint(only_user, other, offset, only_user.shape, only_user.stride())
    else:
        assert torch_compat.swap_data_pointers is not None
        torch_compat.swap_data_pointers(storage, other)
    count(lib.ZL_BYTES_COPIED, nbytes)
    return lease


def pool_storage(storage: torch.UntypedStorage, only_user: torch.Tensor | None = None) -> native.Lease | None:
    """Gives a CUDA storage a block, if it has none. None, and counted, if it must go torch's way."""
    with addresses.gate:
        if (lease := native.lease_of(storage)) is not None:
            return lease
        ordinal = storage.device.index
        if (gpu := _gpus.usable(ordinal)) is None:
            reason = Fallback.cuda_unavailable
        else:
            _streams.refuse_capture("share a CUDA tensor", [_streams.current(ordinal)])
            if (lease := _segments.window_on(storage, ordinal)) is not None:
                return lease
            if addresses.may_be_kept(storage):
                reason = Fallback.cuda_address_kept
            elif torch_compat.swap_data_pointers is None and only_user is None:
                reason = Fallback.unmovable
            else:
                try:
                    return _move(gpu, storage, only_user)
                except PoolExhaustedError:
                    reason = Fallback.cuda_no_room
        _leave_to_torch(reason)
        return None


def pool_tensor(tensor: torch.Tensor) -> native.Lease | None:
    """As `pool_storage`. Torch 2.11 cannot move a storage, but a tensor that is its only user can be given another."""
    with addresses.gate:
        repoint = torch_compat.swap_data_pointers is None and placement.is_only_user(tensor)
        return pool_storage(tensor.untyped_storage(), tensor if repoint else None)
