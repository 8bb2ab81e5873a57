"""The figures that ``stats()`` gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._base.extension import lib
from . import slabs
from .fallbacks import COUNTER_OFFSETS
from .pool import MemoryPool


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A pool's figures at one moment, over all its processes."""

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


def _stats(pool: MemoryPool, usage: Any, limits: Any, reason_prefix: str, pinned_bytes: int = 0) -> Stats:
    figures = pool.figures()  # by a name, because its array of counters does not keep it alive
    counts = {reason.name: figures.counters[lib.ZL_FALLBACKS + at] for reason, at in COUNTER_OFFSETS.items()}
    reasons = {name: times for name, times in counts.items() if times and name.startswith(reason_prefix)}
    return Stats(
        live_bytes=usage.live_bytes,
        live_blocks=usage.live_blocks,
        resident_bytes=usage.resident_bytes,
        peak_bytes=usage.peak_bytes,
        limit_bytes=limits.limit_bytes,
        cache_limit_bytes=limits.cache_limit_bytes,
        pinned_bytes=pinned_bytes,
        fallbacks=sum(reasons.values()),
        fallback_reasons=reasons,
    )


def of_host(pool: MemoryPool) -> Stats:
    """The host's figures, with the fallbacks of every device."""
    return _stats(pool, pool.figures(), pool.settings(), "", slabs.record(pool, lib.ZL_PINNED).resident_bytes)


def of_gpu(pool: MemoryPool, record: Any) -> Stats:
    """One GPU's figures. Fallbacks are not counted by GPU, so they are the total for all the pool's GPUs."""
    return _stats(pool, record, record, "cuda_")


def by_device(pool: MemoryPool) -> dict[str, Stats]:
    """The figures of "cpu", and of each GPU in use under the name that ``nvidia-smi -L`` gives it. No CUDA call."""
    from uuid import UUID

    gpus = {f"GPU-{UUID(bytes=slabs.uuid_of(record))}": of_gpu(pool, record) for _, record in slabs.gpus(pool)}
    return {"cpu": of_host(pool), **gpus}
