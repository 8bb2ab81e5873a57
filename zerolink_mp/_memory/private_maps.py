"""Buffers that read a pool's blocks in place, and keep their writes to themselves."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from typing import Any

from .._base.extension import ffi, lib, native
from .pool import MemoryPool


def buffers_over(leases: Sequence[native.Lease]) -> list[ctypes.Array[ctypes.c_char]]:
    """A buffer for each of these blocks of one pool, all in a single mapping, which ends with the last of them."""
    pool = MemoryPool(leases[0].pool)
    offsets = [int(lib.zl_file_offset(pool.c, lease.block)) for lease in leases]
    end, fd = max(at + lease.nbytes for at, lease in zip(offsets, leases, strict=True)), pool.descriptor()
    if not (mapping := lib.zl_map_private(-1 if fd is None else fd, min(offsets), end)):
        raise OSError(number := ffi.errno, os.strerror(number))
    mapping = ffi.gc(mapping, lib.zl_unmap_private)
    return [_buffer(mapping, at, lease) for at, lease in zip(offsets, leases, strict=True)]


def _buffer(mapping: Any, offset: int, lease: native.Lease) -> Any:
    buffer: Any = (ctypes.c_char * lease.nbytes).from_address(mapping.address + offset - mapping.offset)
    # Dropped in this order, so that the end of the mapping finds the pool idle.
    buffer._lease, buffer._mapping = lease, mapping
    return buffer
