"""Storages that read a pool's blocks in place, and keep their writes to themselves.

They carry no lease that the rest of the package can see. So a send treats one as any private storage and copies it,
and the block itself is never handed on.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import torch

from .._base.extension import ffi, lib, native
from .._base.settings import format_size
from .._memory.pool import MemoryPool
from .._tensors import placement


def storages_over(leases: Sequence[native.Lease]) -> list[torch.UntypedStorage]:
    """A storage for each of these blocks of one pool, all in a single mapping, which ends with the last of them."""
    if not leases:
        return []
    pool = MemoryPool(leases[0].pool)
    offsets = [int(lib.zl_file_offset(pool.c, lease.block)) for lease in leases]
    mapping = _map(pool, min(offsets), max(at + lease.nbytes for at, lease in zip(offsets, leases, strict=True)))
    return [_storage(mapping, at, lease) for at, lease in zip(offsets, leases, strict=True)]


def _map(pool: MemoryPool, start: int, end: int) -> Any:
    fd = pool.descriptor()
    if not (mapping := lib.zl_map_private(-1 if fd is None else fd, start, end)):
        number = ffi.errno
        raise OSError(
            number,
            f"cannot map {format_size(end - start)} of published tensors copy-on-write: {os.strerror(number)}. Check "
            "ulimit -v, ulimit -d and vm.overcommit_memory, or attach with writable=True, which maps them only once.",
        )
    return ffi.gc(mapping, lib.zl_unmap_private)


def _storage(mapping: Any, offset: int, lease: native.Lease) -> torch.UntypedStorage:
    array: Any = (ctypes.c_char * lease.nbytes).from_address(mapping.address + offset - mapping.offset)
    # Dropped in this order, so that the end of the mapping finds the pool idle.
    array.lease, array.mapping = lease, mapping
    return placement.storage_lent_by(array)
