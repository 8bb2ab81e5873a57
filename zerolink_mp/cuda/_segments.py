"""Torch's own allocator over slabs, for `use_pool`.

Torch's caching allocator cuts its tensors from large segments. Under `use_pool`, each segment is a slab. Torch reuses a
freed part of a segment at once and tells nobody, although another process may still be reading it. So a tensor that is
sent from a segment gets a window: a block over just that tensor's bytes. We keep torch's allocation alive until nothing
else refers to the window.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from .._base.extension import ffi, lib, native
from .._compat import storages
from .._memory import home, slabs
from .._memory.pool import MemoryPool
from .._tensors import addresses
from . import _driver, _gpus, _mappings, _reaper, _streams, _torch, vmm

_API_VERSION = 12000

_pools: dict[tuple[int, int], Any] = _reaper.outlive_interpreter({})
_entered: list[tuple[int, int]] = []
_sends_until_review = 0
# By the pool and the block of each window: a lease on it, and the storage that owns torch's allocation beneath it.
_lent: dict[tuple[int, int], tuple[native.Lease, torch.UntypedStorage]] = _reaper.outlive_interpreter({})


def _driver_functions() -> Any:
    look_up = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
    functions = ffi.new("zl_driver_t *")
    for name, field in ffi.typeof("zl_driver_t").fields:
        address = ctypes.c_void_p()
        if look_up(name.encode(), ctypes.byref(address), _API_VERSION, ctypes.c_uint64(0), None) or not address:
            raise vmm.CudaUnavailableError(f"The NVIDIA driver does not provide {name}. Install a newer one.")
        setattr(functions, name, ffi.cast(field.type, address.value))
    return functions


@functools.cache
def serve(gpu: _gpus.Gpu) -> None:
    """Gives the C code what it needs to allocate segments on a GPU. That lasts until the process ends."""
    owner = gpu.properties
    properties = _driver.allocation_properties(owner.ordinal, exportable=True)
    peers = [peer.ordinal for peer in vmm.devices() if peer != owner and peer.can_access(owner)]
    source = ffi.new("zl_source_t *")
    source.driver = _driver_functions()[0]
    source.pool, source.device = home().c, gpu.number
    source.context = ffi.cast("void *", int(_driver.primary_context(owner.ordinal)))
    source.properties = ffi.cast("void *", properties.getPtr())
    source.granularity_bytes, source.peers = owner.granularity_bytes, sum(1 << peer for peer in peers if peer < 64)
    _reaper.outlive_interpreter((source, properties))
    if not lib.zl_segments_serve(owner.ordinal, source):
        raise vmm.CudaUnavailableError("use_pool() serves only the first 64 GPUs. Set CUDA_VISIBLE_DEVICES.")


@functools.cache
def _allocator() -> Any:
    allocator = torch.cuda.CUDAPluggableAllocator(native.__file__, "zl_segment_alloc", "zl_segment_free")
    return _reaper.outlive_interpreter(allocator)


@contextlib.contextmanager
def use_pool(device: torch.device | str | int = "cuda") -> Iterator[None]:
    """Makes this thread's torch allocations on a GPU land in slabs, so that sending them copies nothing.

    Where there are no slabs on that GPU, allocations stay torch's own.
    """
    ordinal = _torch.ordinal_of(device)
    if (gpu := _gpus.usable(ordinal)) is None:
        yield
        return
    with addresses.gate:
        # Torch fails if a MemPool is entered while it is in use, so each nested or concurrent call takes another.
        key = next((ordinal, n) for n in itertools.count() if (ordinal, n) not in _entered)
        if key not in _pools:
            serve(gpu)
            with torch.cuda.device(ordinal):
                _pools[key] = torch.cuda.MemPool(_allocator().allocator())
        _entered.append(key)
    try:
        with torch.cuda.use_mem_pool(_pools[key], ordinal):
            yield
    finally:
        _entered.remove(key)


def empty_cache() -> None:
    """Drops our MemPools, because only then does torch free their segments. The next `use_pool` makes a new one."""
    with addresses.gate:
        if _driver.forked() or _entered or not _allocator.cache_info().currsize or _streams.torch_is_capturing():
            return
        _pools.clear()
        torch.cuda.empty_cache()


def segment_at(address: int) -> Any:
    segment = ffi.new("zl_segment_t *")
    return segment if lib.zl_segment_at(address, segment) else None


def _export(segment: Any, ordinal: int) -> _mappings.Mapped:
    pool = MemoryPool(int(ffi.cast("uintptr_t", segment.pool)))
    slab = native.slab_of(pool.address, segment.block)
    if (mapped := _mappings.find(slab.pool, slab.block)) is None:
        with vmm.Allocation(segment.handle, vmm.device(ordinal), segment.size_bytes).export() as descriptor:
            slabs.locker(pool).put(slabs.key_of(slab), descriptor.fileno())
        peers = {peer.ordinal for peer in vmm.devices() if peer.can_access(ordinal)}
        mapped = _mappings.add(_mappings.Mapped(slab, ordinal, segment.address, lambda: None, peers=peers))
    return mapped


def window_on(storage: torch.UntypedStorage, ordinal: int) -> native.Lease | None:
    """A window over the storage, or None if it is not in a segment. Call it under `addresses.gate`."""
    global _sends_until_review
    if (segment := segment_at(storage.data_ptr())) is None:
        return None
    # Return finished windows to torch here too. The background thread is too slow for a fast loop of sends, which
    # would make torch ask for ever more segments.
    if (_sends_until_review := _sends_until_review - 1) < 0:
        _reaper.try_to_drain()
        _end_loans()
    mapped = _export(segment, ordinal)
    window = native.slab_window(mapped.slab, storage.data_ptr() - segment.address, storage.nbytes())
    if isinstance(window, int):
        raise slabs.refusal_of_records(home(), window)
    native.locate(window, mapped.address, ordinal)
    window.streams.update(_torch.declared_streams(storage))
    watch = native.claim(window.name(b""), lib.ZL_DEVICE_DATA)
    if (swap := storages.pointer_swap()) is None:
        _lent[watch.pool, watch.block] = watch, storage
    else:
        # The address does not change. After the swap the storage owns the window, and the donor torch's allocation.
        donor = native.donor_for(storage, window)
        _lent[watch.pool, watch.block] = watch, donor
        swap(storage, donor)
    return window


def _end_loans() -> None:
    """Lets torch reuse the memory beneath each window that only `_lent` still refers to."""
    global _sends_until_review
    for key, (watch, _) in tuple(_lent.items()):
        if lib.zl_revoke(MemoryPool(watch.pool).c, watch.block):
            _lent.pop(key, None)
    _sends_until_review = len(_lent) // 2


_reaper.chores.append(_end_loans)
