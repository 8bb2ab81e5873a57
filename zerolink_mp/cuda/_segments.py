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
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._base.extension import ffi, lib, native
from .._compat import storages
from .._memory import home, slabs
from .._memory.fallbacks import Fallback, count_fallback
from .._memory.pool import MemoryPool
from .._tensors import addresses
from . import _driver, _gpus, _mappings, _reaper, _streams, _torch, vmm
from ._allocator import empty_torchs_cache

_API_VERSION = 12000
_LOOP_SECONDS = 1.0
_OPERATORS = {f"__{name}__" for name in "getitem add radd sub rsub mul rmul truediv rtruediv matmul pow neg".split()}  # noqa: SIM905

# By ordinal. No MemPool is ever destroyed: see `storages.pool_release`.
_idle_pools: defaultdict[int, list[Any]] = defaultdict(list)
_last_used = -_LOOP_SECONDS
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


def _can_repeat(function: Any, keywords: dict[str, Any]) -> bool:
    """Whether a call that ran out of memory has changed nothing: it is one of torch's own operators, not in place."""
    name = getattr(function, "__name__", "_")
    module = getattr(function, "__module__", None) or getattr(function, "__objclass__", object).__module__
    in_place = name.endswith("_") and name not in _OPERATORS
    is_torchs = module in (
        "torch",
        "torch._C",
        "torch._C._nn",
        "torch._tensor",
        "torch.functional",
        "torch.nn.functional",
    )
    has_target = keywords.get("inplace") or keywords.get("out") is not None
    return is_torchs and not (in_place or name == "backward" or has_target)


class _Routing(TorchFunctionMode):
    """One thread's use of a MemPool.

    When memory runs out, torch's allocator frees its cache and tries again. It never frees that of a MemPool in use,
    and torch 2.11 frees none at all then. So this leaves the pool, frees them, and repeats the call in a new pool.
    """

    def __init__(self, gpu: _gpus.Gpu) -> None:
        super().__init__()
        self._gpu, self._ordinal, self._exit = gpu, gpu.properties.ordinal, contextlib.ExitStack()

    def enter_pool(self) -> None:
        """Torch fails if a MemPool is entered while it is in use, so each nested or concurrent call takes another."""
        with addresses.gate:
            if idle := _idle_pools[self._ordinal]:
                pool = idle.pop()
            else:
                serve(self._gpu)
                with torch.cuda.device(self._ordinal):
                    pool = _reaper.outlive_interpreter(torch.cuda.MemPool(_allocator().allocator()))
        self._exit.callback(idle.append, pool)
        self._exit.enter_context(torch.cuda.use_mem_pool(pool, self._ordinal))

    def leave_pool(self) -> None:
        self._exit.close()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        try:
            return func(*args, **kwargs)
        except torch.OutOfMemoryError:
            is_ours = lib.zl_segments_take_refusal(self._ordinal)  # and not that of a pool entered within ours
            if not (is_ours and _can_repeat(func, kwargs)) or _streams.torch_is_capturing():
                raise
        self.leave_pool()
        try:
            _reaper.wait_for_dropped()
            empty_cache()
            slabs.give_back(home(), [self._gpu.number], everything=True)
        finally:
            self.enter_pool()
        return func(*args, **kwargs)


@contextlib.contextmanager
def use_pool(device: torch.device | str | int = "cuda") -> Iterator[None]:
    """Makes this thread's torch allocations on a GPU land in slabs, so that sending them copies nothing.

    Where there are no slabs on that GPU, and before torch 2.8, allocations stay torch's own.
    """
    global _last_used
    ordinal = _torch.ordinal_of(device)
    if (gpu := _gpus.usable(ordinal)) is None or storages.pool_release() is None or storages.any_swap() is None:
        if gpu is not None:
            count_fallback(Fallback.use_pool_unavailable)
        yield
        return
    is_in_a_loop, routing = time.monotonic() - _last_used < _LOOP_SECONDS, _Routing(gpu)
    try:
        routing.enter_pool()
        with routing:
            yield
    finally:
        _last_used = time.monotonic()
        routing.leave_pool()
        if not is_in_a_loop:
            _release_if_large(gpu.number)


def _release(ordinals: Iterable[int]) -> None:
    """Hands the idle MemPools' segments to torch, which frees them when it needs the memory, or is asked to."""
    release: Any = storages.pool_release()
    with addresses.gate:
        for ordinal in ordinals:
            while _idle_pools[ordinal]:
                release(ordinal, _idle_pools[ordinal].pop())


def _release_if_large(number: int) -> None:
    """Torch's own allocations cannot have what a MemPool caches, so only a loop keeps more than the cache limit."""
    if lib.zl_segments_bytes() > slabs.record(home(), number).cache_limit_bytes:
        _release([ordinal for ordinal in tuple(_idle_pools) if _gpus.number_of(ordinal) == number])


def _release_after_a_loop() -> None:
    if time.monotonic() - _last_used > _LOOP_SECONDS:
        for ordinal in [ordinal for ordinal, idle in tuple(_idle_pools.items()) if idle]:
            _release_if_large(_gpus.number_of(ordinal))


def empty_cache() -> None:
    if _idle_pools:
        _release(tuple(_idle_pools))
        empty_torchs_cache()


def segment_at(address: int) -> Any:
    if not _idle_pools:  # `use_pool` has never run
        return None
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


def window_on(storage: torch.UntypedStorage, ordinal: int, in_background: bool) -> native.Lease | None:
    """A window over the storage, or None if it is not in a segment. Call it under `addresses.gate`."""
    global _sends_until_review
    if (segment := segment_at(storage.data_ptr())) is None:
        return None
    # Return finished windows to torch here too. The background thread is too slow for a fast loop of sends, which
    # would make torch ask for ever more segments.
    if (_sends_until_review := _sends_until_review - 1) < 0:
        _reaper.try_to_drain(in_background=in_background)
        _end_loans()
    mapped = _export(segment, ordinal)
    window = native.slab_window(mapped.slab, storage.data_ptr() - segment.address, storage.nbytes())
    if isinstance(window, int):
        raise slabs.refusal_of_records(home(), window)
    native.locate(window, mapped.address, ordinal)
    window.streams.update(_torch.declared_streams(storage))
    watch = native.claim(window.name(b""), lib.ZL_DEVICE_DATA)
    # The address does not change. After the swap the storage owns the window, and the donor torch's allocation.
    donor = native.donor_for(storage, window)
    _lent[watch.pool, watch.block] = watch, donor
    native.introduce(storage, window)
    storages.any_swap()(storage, donor)
    return window


def _end_loans() -> None:
    """Lets torch reuse the memory beneath each window that only `_lent` still refers to."""
    global _sends_until_review
    for key, (watch, _) in tuple(_lent.items()):
        if lib.zl_revoke(MemoryPool(watch.pool).c, watch.block):
            _lent.pop(key, None)
    _sends_until_review = len(_lent) // 2


_reaper.chores.extend((_end_loans, _release_after_a_loop))
