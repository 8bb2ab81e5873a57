"""The pool's records of slabs: the GPU or pinned allocations that blocks are cut from.

Nothing here calls CUDA, so any process may read the records and retire empty slabs. A `device` is the pool's own number
for a GPU, or ``ZL_PINNED``.
"""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .._base import forks
from .._base.errors import PoolExhaustedError
from .._base.extension import ffi, lib, native
from .failures import error_for
from .pool import MemoryPool, changes, filled

if TYPE_CHECKING:
    from .locker import Locker

SLAB_BYTES = 64 << 20
HUGE_PAGE_BYTES = 2 << 20
UNMAP_PATIENCE_SECONDS = 2.0
"""A retired slab's memory is free only once every process has unmapped it, which each does a few times a second."""
_KEY_PREFIX = "slab/"

_lockers: dict[tuple[int, int], Locker] = {}

settle: Callable[[], None] | None = None
"""Set once this process uses CUDA. It releases dropped blocks whose GPU work is done, and unmaps retired slabs."""


def record(pool: MemoryPool, device: int) -> Any:
    return filled("zl_device_t", lib.zl_device_get, pool.c, device)


def uuid_of(device_record: Any) -> bytes:
    return bytes(ffi.buffer(device_record.uuid))


def gpus(pool: MemoryPool) -> Iterator[tuple[int, Any]]:
    """The number and the record of each GPU that a member has used."""
    for device in range(lib.ZL_PINNED + 1, lib.ZL_MAX_DEVICES):
        if not (found := record(pool, device)).scope:
            return
        yield device, found


def add_gpu(pool: MemoryPool, uuid: bytes, total_bytes: int) -> int:
    """Records a GPU unless the pool knows it already, and returns the pool's number for it."""
    limits = {"limit_bytes": total_bytes, "cache_limit_bytes": min(total_bytes // 8, 2 << 30)}
    wanted, device = ffi.new("zl_device_t *", limits), ffi.new("uint32_t *")
    ffi.memmove(wanted.uuid, uuid, len(uuid))
    if (status := lib.zl_device_add(pool.c, wanted, device)) == lib.ZL_LIMIT:
        raise PoolExhaustedError(f"a pool serves at most {lib.ZL_MAX_DEVICES - 1} GPUs. Set ZEROLINK_CUDA=torch.")
    if status:
        raise error_for(status, pool.address)
    return int(device[0])


def change_limits(pool: MemoryPool, device: int, **fields: int) -> None:
    lib.zl_device_set_limits(pool.c, device, changes("zl_device_t", fields))


def info(slab: native.Lease) -> Any:
    return filled("zl_slab_info_t", lib.zl_slab_info, MemoryPool(slab.pool).c, slab.block)


def plans(nbytes: int, granularity_bytes: int) -> list[tuple[int, int]]:
    """The new slabs that could serve a block, best first: the size of each, and whether other blocks may share it."""
    fitted = -(-nbytes // granularity_bytes) * granularity_bytes
    if nbytes > SLAB_BYTES // 2 or SLAB_BYTES % granularity_bytes:
        return [(fitted, lib.ZL_SLAB_FITTED)]
    return [(size, lib.ZL_SLAB_SHARED) for size in sorted({SLAB_BYTES, max(fitted, SLAB_BYTES // 8), fitted})[::-1]]


def allocate_pinned(pool: MemoryPool, nbytes: int) -> native.Lease:
    """A block in a slab that each process which uses CUDA will pin."""
    lease = native.slab_allocate(lib.ZL_PINNED, nbytes, False)
    if isinstance(lease, int):
        pool.sweep()
        if settle:
            settle()
        lease = native.slab_allocate(lib.ZL_PINNED, nbytes, False)
    remaining = plans(nbytes, HUGE_PAGE_BYTES)
    while isinstance(lease, int):
        if lease != lib.ZL_NO_SPACE:
            raise refusal_of_records(pool, lease)
        size_bytes, use = remaining.pop(0)
        lib.zl_device_trim(pool.c, lib.ZL_PINNED, False)
        try:
            slab = native.allocate(lib.ZL_SLAB_RECORD_BYTES + size_bytes, lib.ZL_SLAB)
        except PoolExhaustedError:
            if not remaining:
                raise
        else:
            lease = native.slab_open(slab, lib.ZL_PINNED, size_bytes, use, nbytes)
    return lease


def refusal_of_records(pool: MemoryPool, status: int) -> Exception:
    if status != lib.ZL_NO_BLOCKS:
        return error_for(status, pool.address)
    return PoolExhaustedError(
        f"a pool has at most {pool.figures().max_blocks:,} blocks. Stack small tensors into larger ones."
    )


def locker(pool: MemoryPool) -> Locker:
    """Where the descriptors of a pool's GPU slabs are kept."""
    if (fd := pool.descriptor()) is None:
        raise error_for(lib.ZL_SYSTEM, pool.address, errno.EBADF)
    if (pool.id, fd) not in _lockers:
        from .locker import Locker

        _lockers.setdefault((pool.id, fd), Locker(f"{pool.id:016x}", fd))
    return _lockers[pool.id, fd]


def close_locker(pool: MemoryPool) -> None:
    """Closes this process's side of the locker. Call it before leaving the pool."""
    for key in [key for key in _lockers if key[0] == pool.id]:
        _lockers.pop(key).close()


def key_of(slab: native.Lease) -> str:
    return f"{_KEY_PREFIX}{slab.block}/{info(slab).generation}"


def drop_unwanted_descriptors(pool: MemoryPool) -> None:
    """Drops from the locker each descriptor whose slab is gone, since an open descriptor keeps its GPU memory.

    That includes any left by a member that died while it made or retired a slab.
    """
    from .locker import LockerError

    # Where no locker can start, there is nothing to drop.
    with contextlib.suppress(LockerError):
        for key in locker(pool).keys():  # noqa: SIM118
            numbers = key.removeprefix(_KEY_PREFIX).split("/")
            if key.startswith(_KEY_PREFIX) and not lib.zl_slab_is_wanted(pool.c, *map(int, numbers)):
                locker(pool).drop(key)


def trim(pool: MemoryPool, device: int, everything: bool = False) -> int:
    """Retires a device's empty slabs, or those beyond its cache limit, and returns their size."""
    retired_bytes = int(lib.zl_device_trim(pool.c, device, everything))
    if device != lib.ZL_PINNED and (retired_bytes or everything):
        drop_unwanted_descriptors(pool)
    return retired_bytes


def devices(pool: MemoryPool) -> list[int]:
    return [lib.ZL_PINNED, *dict(gpus(pool))]


def give_back(pool: MemoryPool, devices: list[int], everything: bool) -> None:
    """Releases the blocks whose GPU work is done, trims each device, and unmaps the retired slabs in this process.

    With `everything`, it then waits for the other processes to unmap those on GPUs, though not for one that is stopped.
    """
    if settle:
        settle()
    if sum([trim(pool, device, everything) for device in devices]) and settle:
        settle()
    deadline, waits = time.monotonic() + UNMAP_PATIENCE_SECONDS, everything and set(devices) - {lib.ZL_PINNED}
    while waits and lib.zl_has_retired_slabs(pool.c) and time.monotonic() < deadline:
        time.sleep(0.005)


forks.in_child(_lockers.clear)
