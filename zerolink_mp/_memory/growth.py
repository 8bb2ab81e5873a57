"""What happens when the warm pages do not suffice: sweep, grow, give back the cache, and at last refuse."""

from __future__ import annotations

import contextlib

from .._errors import PoolExhaustedError
from . import arguments, family, machine, slabs, statistics
from .extension import lib, native
from .failures import error_for
from .pool import Holder, Pool
from .settings import format_size

_MARGIN_BYTES = 32 << 20
_RESERVE_SLACK_BYTES = 4 << 20  # pages are warmed in whole 2 MiB slabs, at both ends of a run
REMEDY = "Drop or clone() tensors kept from earlier batches, give queues a maxsize, or "


def _has_headroom(nbytes: int) -> bool:
    return nbytes + _MARGIN_BYTES <= machine.headroom()[0]


def _give_back_all(pool: Pool) -> None:
    pool.sweep()
    slabs.give_back(pool, [lib.ZL_PINNED], everything=True)
    lib.zl_empty_cache(pool.c)


def _attempt(pool: Pool, nbytes: int, kind: int) -> native.Lease | int:
    result = native.try_allocate(pool.address, nbytes, kind, False)
    if result != lib.ZL_COLD:
        return result
    # A small message may be the one that reports the shortage.
    if (kind == lib.ZL_DATA or nbytes > lib.ZL_ERRAND_BYTES) and not _has_headroom(nbytes):
        return int(lib.ZL_NO_MEMORY)
    return native.try_allocate(pool.address, nbytes, kind, True)


def grow(pool_address: int, nbytes: int, kind: int) -> native.Lease:
    moved = kind != lib.ZL_MESSAGE and family.leave_if_shut_out()
    pool = family.home() if moved else Pool(pool_address)
    arguments.settle()
    lib.zl_sweep(pool.c, False)
    result = _attempt(pool, nbytes, kind)
    if isinstance(result, int):
        _give_back_all(pool)
        result = _attempt(pool, nbytes, kind)
    statistics.log_causes()
    if isinstance(result, int):
        raise _refusal(pool, nbytes, result)
    return result


def describe(holder: Holder) -> str:
    import psutil

    name = ""
    with contextlib.suppress(psutil.Error):
        name = f" ({psutil.Process(holder.pid).name()!a})"
    return f"pid {holder.pid}{name} holds {format_size(holder.held_bytes)}"


def _refusal(pool: Pool, nbytes: int, status: int) -> Exception:
    figures = pool.figures()
    if status == lib.ZL_LIMIT:
        cause = f"the pool's limit is {format_size(pool.settings().limit_bytes)}"
        remedy = "raise the limit with zerolink_mp.configure(limit=...) or ZEROLINK_LIMIT."
    elif status == lib.ZL_NO_MEMORY:
        room, whose = machine.headroom()
        cause, remedy = f"{whose} has only {format_size(room)} left", "give the job more memory."
    elif status == lib.ZL_NO_SPACE:
        cause = f"the pool's {format_size(figures.space_bytes)} of address space has no free run that long"
        remedy = "raise ulimit -v and ulimit -f."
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


def _attempt_reserve(pool: Pool, nbytes: int, kept_bytes: int) -> int:
    pool.change_settings(reserved_bytes=max(kept_bytes, nbytes + _RESERVE_SLACK_BYTES))
    status: int = lib.zl_reserve(pool.c, nbytes, False)
    if status == lib.ZL_COLD:
        status = lib.zl_reserve(pool.c, nbytes, True) if _has_headroom(nbytes) else lib.ZL_NO_MEMORY
    if status:
        pool.change_settings(reserved_bytes=kept_bytes)
    return status


def reserve(nbytes: int) -> None:
    """Warms a free run of `nbytes`, and keeps that much warm."""
    family.leave_if_shut_out()
    pool = family.home()
    pool.sweep()
    kept_bytes = pool.settings().reserved_bytes
    if pool.figures().used_bytes + nbytes > pool.settings().limit_bytes:
        raise _refusal(pool, nbytes, lib.ZL_LIMIT)
    if _attempt_reserve(pool, nbytes, kept_bytes):
        _give_back_all(pool)
        if status := _attempt_reserve(pool, nbytes, kept_bytes):
            raise _refusal(pool, nbytes, status)
