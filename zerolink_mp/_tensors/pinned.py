"""Host storages in pinned slabs. Only a process that has started CUDA loads `zerolink_mp.cuda` for them."""

from __future__ import annotations

import torch

from .._memory import home, native, slabs
from . import torch_compat


def new_storage(nbytes: int) -> torch.UntypedStorage:
    """Starts CUDA, as torch does for pinned memory, except in a DataLoader worker, which only fills it."""
    if torch_compat.worker_info() is None:
        from ..cuda import _pinning

        _pinning.prepare()
    return native.storage_over(slabs.allocate_pinned(home(), nbytes)) if nbytes else torch.UntypedStorage(0)


def _allocate_pinned(nbytes: int) -> native.Lease | None:
    """Asked for each new host storage while the `pin` setting is on."""
    return slabs.allocate_pinned(home(), nbytes) if nbytes and torch_compat.worker_info() is not None else None


def _pin(lease: native.Lease) -> None:
    """Called before a storage is made over a block of a pinned slab. It never starts CUDA."""
    if torch.cuda.is_initialized():
        from ..cuda import _pinning

        _pinning.pin(lease)


def install() -> None:
    native.bind(allocate_pinned=_allocate_pinned, pin=_pin)
