"""Allocating when the pool's warm pages do not suffice, and warming pages in advance.

A free page is warm if it already has memory behind it, and the warm pages are the pool's cache. An allocation that
finds none takes back what dead processes held, then grows the pool, then gives back the cache and tries again, then
takes memory from any CachedDataset, and only then raises.
"""

from __future__ import annotations

import contextlib

from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._base.settings import format_size
from . import arguments, fallbacks, family, loans, machine, slabs
from .failures import error_for
from .pool import Holder, MemoryPool, filled

_MARGIN_BYTES = 32 << 20
REMEDY = "Drop or clone() tensors kept from earlier batches, give queues a maxsize, or "


def _has_headroom(nbytes: int) -> bool:
    return nbytes + _MARGIN_BYTES <= machine.headroom()[0]


def _attempt(pool: MemoryPool, nbytes: int, kind: int) -> native.Lease | int:
    result = native.try_allocate(pool.address, nbytes, kind, False)
    if result != lib.ZL_COLD:
        return result
    # A small message skips the check for free memory, because it may be the one that reports the shortage.
    if (kind == lib.ZL_DATA or nbytes > lib.ZL_ERRAND_BYTES) and not _has_headroom(nbytes):
        return int(lib.ZL_NO_MEMORY)
    return native.try_allocate(pool.address, nbytes, kind, True)


def _take_from_samples(pool: MemoryPool, nbytes: int, status: int) -> bool:
    """Whether a CachedDataset has given back some of its samples, which can be made again."""
    from . import samples

    if status not in (lib.ZL_LIMIT, lib.ZL_NO_MEMORY, lib.ZL_NO_SPACE) or nbytes > pool.settings().limit_bytes:
        return False
    return samples.give_back(pool, nbytes) or (status == lib.ZL_NO_MEMORY and samples.give_back_from_any_pool(nbytes))


def grow(pool_address: int, nbytes: int, kind: int) -> native.Lease:
    """The C code calls this when it cannot allocate from warm pages."""
    moved = kind != lib.ZL_MESSAGE and pool_address == family.home().address and family.leave_if_shut_out()
    pool = family.home() if moved else MemoryPool(pool_address)
    arguments.settle()
    loans.settle_if_due()
    lib.zl_sweep(pool.c, False)
    result = _attempt(pool, nbytes, kind)
    if isinstance(result, int):
        loans.settle(thorough=True)
        pool.sweep()
        slabs.give_back(pool, [lib.ZL_PINNED], everything=True)
        lib.zl_make_room(pool.c)
        result = _attempt(pool, nbytes, kind)
    while isinstance(result, int) and _take_from_samples(pool, nbytes, result):
        result = _attempt(pool, nbytes, kind)
    fallbacks.log_causes()
    if isinstance(result, int):
        raise _refusal(pool, nbytes, result)
    return result


def describe(holder: Holder) -> str:
    import psutil

    if holder.pid < 0:
        return f"pid {-holder.pid} of another container holds {format_size(holder.held_bytes)}"
    name = ""
    with contextlib.suppress(psutil.Error):
        name = f" ({psutil.Process(holder.pid).name()!a})"
    return f"pid {holder.pid}{name} holds {format_size(holder.held_bytes)}"


def _refusal(pool: MemoryPool, nbytes: int, status: int) -> Exception:
    figures = pool.figures()
    if status == lib.ZL_LIMIT:
        cause = f"the pool's limit is {format_size(pool.settings().limit_bytes)}"
        remedy = "raise the limit with zerolink_mp.configure(limit=...) or ZEROLINK_LIMIT."
    elif status == lib.ZL_NO_MEMORY:
        room, whose = machine.headroom()
        cause, remedy = f"{whose} has only {format_size(room)} left", "give the job more memory."
    elif status == lib.ZL_NO_SPACE:
        cause = f"the pool's file of {format_size(figures.space_bytes)} has no free run that long"
        remedy = "raise ulimit -f."
    elif status == lib.ZL_NO_BLOCKS:
        cause, remedy = f"a pool has at most {figures.max_blocks:,} blocks", "stack small tensors into larger ones."
    else:
        return error_for(status, pool.address)
    holders = pool.holders(lib.ZL_HOST)
    shares = [describe(holder) for holder in holders[:5]]
    if len(holders) > 5:
        shares.append(f"{len(holders) - 5} more processes hold less")
    if (unread := figures.live_bytes - sum(holder.held_bytes for holder in holders)) > 0:
        shares.append(f"at least {format_size(unread)} is in unread messages")
    return PoolExhaustedError(
        f"cannot allocate {format_size(nbytes)} on cpu: {cause}, and {format_size(figures.live_bytes)} is leased"
        f"{': ' if shares else ''}{', '.join(shares)}.\n{REMEDY}{remedy}"
    )


def _can_warm(pool: MemoryPool, nbytes: int) -> bool:
    figures = pool.figures()
    cold_bytes = figures.used_bytes + nbytes - figures.resident_bytes
    return cold_bytes <= 0 or _has_headroom(cold_bytes)


def _warm(pool: MemoryPool, nbytes: int) -> int:
    """Returns a C status. It checks for free memory before each huge page, since the program allocates meanwhile."""
    progress, status = filled("zl_reserve_t", lib.zl_reserve_start, pool.c, nbytes), 0
    while progress.pages_left and not status:
        if (status := lib.zl_reserve_step(pool.c, progress, False)) == lib.ZL_COLD:
            if not _has_headroom(slabs.HUGE_PAGE_BYTES):
                return int(lib.ZL_NO_MEMORY)
            status = lib.zl_reserve_step(pool.c, progress, True)
    return status


def reserve(nbytes: int) -> None:
    """Warms `nbytes` of free pages, and keeps that much warm."""
    pool = family.usable_home()
    pool.sweep()
    settings, figures = pool.settings(), pool.figures()
    if figures.used_bytes + nbytes > settings.limit_bytes:
        raise _refusal(pool, nbytes, lib.ZL_LIMIT)
    if figures.used_bytes + nbytes > figures.space_bytes:
        raise _refusal(pool, nbytes, lib.ZL_NO_SPACE)
    if not _can_warm(pool, nbytes):
        raise _refusal(pool, nbytes, lib.ZL_NO_MEMORY)
    # If memory runs short part way, do as `grow` does: give back the cache, earlier reserves included, and try again.
    for last_try in (False, True):
        if not (status := _warm(pool, nbytes)):
            return
        refusal = _refusal(pool, nbytes, status)
        lib.zl_make_room(pool.c)
        if last_try or not _can_warm(pool, nbytes):
            raise refusal
