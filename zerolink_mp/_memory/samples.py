"""The memory of a CachedDataset: a record of bytes for each index, written once and then read by any process."""

from __future__ import annotations

import resource
import time
import weakref
from pathlib import Path

from .._base.errors import PoolExhaustedError
from .._base.extension import ffi, lib, native
from . import family, machine
from .fallbacks import Fallback, count_fallback
from .pool import MemoryPool

_LEAST_SPARE_BYTES = 128 << 20
_RETRY_SECONDS = 1.0
_LOOK_SECONDS = 0.1

_in_use: set[weakref.ref[Samples]] = set()


def _most_bytes(pool: MemoryPool) -> int:
    """The largest limit that can be of use. A writer maps what it writes, so ``ulimit -v`` counts too."""
    most = int(min(pool.settings().limit_bytes, machine.capacity_bytes()))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return most
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return min(most, max(addresses - mapped, 0) // 4)


def new_table(length: int, limit_bytes: int | None) -> native.Lease:
    """An empty table. Without a limit it may fill half of the memory that is free now."""
    pool = family.usable_home()
    free_bytes = max(min(machine.headroom()[0], pool.settings().limit_bytes - pool.figures().used_bytes), 0)
    limit_bytes = min(free_bytes // 2 if limit_bytes is None else limit_bytes, _most_bytes(pool))
    if lib.zl_samples_table_bytes(length, limit_bytes) > free_bytes // 4:  # the table is never given back
        count_fallback(Fallback.cache_no_room)
        limit_bytes = min(limit_bytes, free_bytes)
    try:
        lease = native.allocate(lib.zl_samples_table_bytes(length, limit_bytes), lib.ZL_SAMPLES)
    except PoolExhaustedError:
        count_fallback(Fallback.cache_no_room)
        limit_bytes = 0
        lease = native.allocate(lib.zl_samples_table_bytes(length, 0), lib.ZL_SAMPLES)
    lib.zl_samples_init(MemoryPool(lease.pool).c, lease.block, length, limit_bytes)
    return lease


def give_back(pool: MemoryPool, nbytes: int) -> bool:
    """Whether the pool's caches had any memory to give. They do not grow again."""
    if not lib.zl_samples_give_back(pool.c, nbytes):
        return False
    count_fallback(Fallback.cache_no_room)
    lib.zl_make_room(pool.c)
    return True


def give_back_from_any_pool(nbytes: int) -> bool:
    """For a machine that is short of memory. A named cache that this process reads may lie in another's pool."""
    return any((samples := ref()) and give_back(samples.pool, nbytes) for ref in _in_use.copy())


class Samples:
    """One process's view of a table, which may lie in another program's pool."""

    def __init__(self, lease: native.Lease, spare_bytes: int | None = None) -> None:
        self.lease, self.pool = lease, MemoryPool(lease.pool)
        self._table = self.pool.c, lease.block
        self.spare_bytes = max(machine.headroom()[0] // 4, _LEAST_SPARE_BYTES) if spare_bytes is None else spare_bytes
        """It stops growing when this much memory is free, whatever its limit, and shrinks to keep half of it free."""
        self._refused_at: float | None = None
        self._looked_at = 0.0
        _in_use.add(weakref.ref(self, _in_use.discard))

    @property
    def length(self) -> int:
        return int(lib.zl_samples_length(*self._table))

    def find(self, index: int) -> int:
        """The record's size, or 0 if there is none."""
        if (now := time.monotonic()) >= self._looked_at + _LOOK_SECONDS:
            self._looked_at = now
            self._yield_to_the_job()
        return lib.zl_samples_find(*self._table, index)  # type: ignore[no-any-return]

    def _yield_to_the_job(self) -> None:
        """The job may have grown outside the pool, where the first sign of a shortage would be the OOM killer."""
        if (missing_bytes := self.spare_bytes // 2 - machine.headroom()[0]) > 0:
            give_back(self.pool, missing_bytes)

    def read(self, index: int, start: int, address: int, nbytes: int) -> bool:
        """Copies a part of a record that was found. False if the record has been given back since."""
        return lib.zl_samples_read(*self._table, index, start, address, nbytes)  # type: ignore[no-any-return]

    def keep(self, index: int, record: bytes) -> None:
        """Stores the record if there is room."""
        wanted = ffi.new("zl_wanted_chunk_t *")
        try:
            while lib.zl_samples_write(*self._table, index, record, len(record), wanted) == lib.ZL_COLD:
                if not self._add_chunk(wanted.position, wanted.size_bytes):
                    return
        except PoolExhaustedError:
            self._note_refusal()

    def _has_room(self, nbytes: int) -> bool:
        figures = self.pool.figures()
        if figures.used_bytes + nbytes > self.pool.settings().limit_bytes * 3 // 4:
            return False
        return machine.headroom()[0] - nbytes >= self.spare_bytes

    def _add_chunk(self, position: int, nbytes: int) -> bool:
        if self._refused_at is not None and time.monotonic() < self._refused_at + _RETRY_SECONDS:
            return False
        if self._has_room(nbytes):
            chunk = native.try_allocate(self.pool.address, nbytes, lib.ZL_DATA, True)
            if not isinstance(chunk, int) and not lib.zl_samples_offer_chunk(*self._table, position, chunk.block):
                return True
        self._note_refusal()
        return False

    def _note_refusal(self) -> None:
        if self._refused_at is None:
            count_fallback(Fallback.cache_no_room)
        self._refused_at = time.monotonic()
