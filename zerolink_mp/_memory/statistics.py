"""The figures of a pool, and the count of what went another way."""

import enum
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import family, log, slabs
from .extension import lib, native
from .pool import Pool


class Fallback(enum.Enum):
    """Why something did not take the usual path. The order is part of the shared layout: add at the end."""

    fork_without_membership = "a forked child could not join the pool, so what it inherited stays until the job ends"
    device = "a tensor on a device that the pool does not serve went torch's own way"
    torch_shared = "a storage that was in torch's own shared memory went torch's own way"
    file_backed = "a storage that maps a file was sent by the file's path"
    unmovable = "a storage with several users went torch's own way, because moving it needs torch 2.12"
    attribute_dropped = "an attribute of a tensor could not be pickled, and was left behind as torch leaves it"
    cuda_unavailable = "a CUDA tensor went torch's own way, because this process cannot use slabs on its GPU"
    cuda_address_kept = "a CUDA storage went torch's own way, because a graph or another owner may know its address"
    cuda_no_room = "a CUDA storage went torch's own way, because its copy would not fit"
    cuda_host_wait = "the host waited for a CUDA tensor, because its stream could not be made to"
    cuda_not_pinned = "a pinned slab could not be pinned in this process, so torch copies its tensors"
    cuda_through_host = "a tensor moved between GPUs through pinned memory, because they have no peer access"
    cuda_being_written = "a CUDA storage went torch's own way, because another thread kept writing to it"
    ray_carried = "tensors came through Ray's object store, because their sender's pool was out of reach"
    ray_copied = "a storage that could not be moved was copied into the pool for Ray"


_COUNTER_OFFSETS = {reason: offset for offset, reason in enumerate(Fallback)}


def count(counter: int, amount: int = 1) -> None:
    native.count(counter, amount)


def count_fallback(reason: Fallback) -> None:
    count(lib.ZL_FALLBACKS + _COUNTER_OFFSETS[reason])
    _log_fallback(family.home(), reason)


def _log_fallback(pool: Pool, reason: Fallback) -> None:
    # The others cost only speed.
    level = logging.WARNING if reason is Fallback.fork_without_membership else logging.INFO
    counter = lib.ZL_FALLBACKS + _COUNTER_OFFSETS[reason]
    log.once(pool, counter, level, "%s (counted in stats() as %s)", reason.value, reason.name)


def log_fork() -> None:
    """Kept short: right after a fork, each page that the parent touches must be copied."""
    if (pool := family.home_so_far()) is not None:
        _log_fallback(pool, Fallback.fork_without_membership)


def log_causes() -> None:
    """Logs what happened in C, or in a process with no logging set up."""
    if (pool := family.home_so_far()) is not None:
        log.recoveries(pool)
        for reason in Fallback:
            _log_fallback(pool, reason)


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One moment of a pool, over all its processes."""

    __module__ = "zerolink_mp"

    live_bytes: int = 0
    """Bytes of the storages and unread messages that something still refers to."""
    live_blocks: int = 0
    """How many of those there are."""
    resident_bytes: int = 0
    """Memory behind the pool's blocks, live or cached."""
    peak_bytes: int = 0
    """The highest ``live_bytes`` so far."""
    limit_bytes: int = 0
    cache_limit_bytes: int = 0
    pinned_bytes: int = 0
    """The part of the host's ``resident_bytes`` that is in slabs which each process pins once it uses CUDA."""
    fallbacks: int = 0
    """How often something could not take the usual path."""
    fallback_reasons: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The same by reason, without those that have not occurred."""


def _fallback_counts(figures: Any) -> dict[str, int]:
    return {reason.name: figures.counters[lib.ZL_FALLBACKS + at] for reason, at in _COUNTER_OFFSETS.items()}


def snapshot(pool: Pool) -> Stats:
    """The host's figures, with the fallbacks of every device."""
    figures, settings = pool.figures(), pool.settings()
    counts = _fallback_counts(figures)
    return Stats(
        live_bytes=figures.live_bytes,
        live_blocks=figures.live_blocks,
        resident_bytes=figures.resident_bytes,
        peak_bytes=figures.peak_bytes,
        limit_bytes=settings.limit_bytes,
        cache_limit_bytes=settings.cache_limit_bytes,
        pinned_bytes=slabs.record(pool, lib.ZL_PINNED).resident_bytes,
        fallbacks=sum(counts.values()),
        fallback_reasons={name: times for name, times in counts.items() if times},
    )


def gpu_snapshot(pool: Pool, record: Any) -> Stats:
    """One GPU's figures. Fallbacks are counted by pool, so these are those of all its GPUs together."""
    counts = {name: n for name, n in _fallback_counts(pool.figures()).items() if n and name.startswith("cuda_")}
    return Stats(
        live_bytes=record.live_bytes,
        live_blocks=record.live_blocks,
        resident_bytes=record.resident_bytes,
        peak_bytes=record.peak_bytes,
        limit_bytes=record.limit_bytes,
        cache_limit_bytes=record.cache_limit_bytes,
        fallbacks=sum(counts.values()),
        fallback_reasons=counts,
    )


def snapshots(pool: Pool) -> dict[str, Stats]:
    """The figures of "cpu", and of each GPU in use under the name that ``nvidia-smi -L`` gives it. No CUDA call."""
    from uuid import UUID

    gpus = {f"GPU-{UUID(bytes=slabs.uuid_of(record))}": gpu_snapshot(pool, record) for _, record in slabs.gpus(pool)}
    return {"cpu": snapshot(pool), **gpus}
