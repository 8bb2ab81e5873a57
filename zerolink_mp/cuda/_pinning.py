"""Registering the pool's pinned slabs with the driver, which each process that uses CUDA must do for itself.

Until then they are ordinary shared memory. So a process that only fills them, such as a forked worker, needs no CUDA.
"""

from __future__ import annotations

import contextlib
import functools

from .._base.extension import lib, native
from .._base.log import warn_once
from .._memory import slabs
from .._memory.fallbacks import Fallback, count_fallback
from .._tensors import addresses
from . import _current, _driver, _mappings, _reaper, _streams, _torch, _trials, vmm

_NOT_PINNED = "cannot pin shared memory, so torch copies these tensors on their way to a GPU"


@functools.cache
def _works(ordinal: int) -> bool:
    def trial(ordinal: int) -> None:
        _trials.pinning(ordinal)
        _reaper.start()

    return _trials.passes(trial, ordinal, _NOT_PINNED)


def _pin_slab(slab: native.Lease, ordinal: int) -> _mappings.Mapped:
    address = slab.address + lib.ZL_SLAB_RECORD_BYTES
    _reaper.has_pinned = True
    try:
        _trials.register(address, slabs.info(slab).size_bytes, ordinal)
    except vmm.CudaError as error:
        warn_once(_NOT_PINNED, error)
        return _mappings.add(_mappings.Mapped(slab, -1, 0, lambda: None))  # so that it is not tried for each tensor
    return _mappings.add(_mappings.Mapped(slab, -1, address, functools.partial(_trials.unregister, address, ordinal)))


def _ordinal_to_pin_with() -> int | None:
    """Pinning needs a context, and any GPU's serves them all. None if making one now would be a guess among GPUs."""
    if (ordinal := _current.in_use()) is not None:
        return ordinal
    with contextlib.suppress(vmm.CudaUnavailableError):  # the trial gives the warning
        if len(vmm.devices()) > 1:
            return None
    return 0


def pin(lease: native.Lease) -> None:
    """Pins the slab around a block, unless that has been done. A failure costs a copy, and is counted."""
    with addresses.gate:
        if (mapped := _mappings.find(lease.pool, lease.slab)) is None:
            # The trial in `_works` would invalidate a graph capture. The slab's next block will try again.
            with contextlib.suppress(vmm.CudaUnavailableError):
                if _streams.torch_is_capturing():
                    count_fallback(Fallback.cuda_not_pinned)
                    return
            if (ordinal := _ordinal_to_pin_with()) is not None and _works(ordinal):
                mapped = _pin_slab(native.slab_of(lease.pool, lease.block), ordinal)
    if mapped is None or not mapped.address:
        count_fallback(Fallback.cuda_not_pinned)


def prepare() -> None:
    """Starts CUDA, so that this process pins the slabs that it allocates from.

    A process that has no context yet gets one on this thread's GPU, as it would from torch's pinned allocator.
    """
    try:
        _torch.initialise()
        if not _reaper.has_pinned and _current.in_use() is None:
            _driver.primary_context(_torch.ordinal_of("cuda"))
    except vmm.CudaError as error:
        warn_once("leaves pinning to the processes that receive these tensors", error)
        count_fallback(Fallback.cuda_not_pinned)
