"""The figures of a pool, and the count of what went another way."""

import enum
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from . import family
from .extension import lib
from .pool import Pool

logger = logging.getLogger("zerolink_mp")


class Fallback(enum.Enum):
    """Why something did not take the usual path. The order is part of the shared layout: add at the end."""

    fork_without_membership = "a forked child could not join the pool, so what it inherited stays until the job ends"
    device = "a tensor on a device that the pool does not serve went torch's own way"
    torch_shared = "a storage that was in torch's own shared memory went torch's own way"
    file_backed = "a storage that maps a file was sent by the file's path"
    unmovable = "a storage with several users went torch's own way, because moving it needs torch 2.12"
    attribute_dropped = "an attribute of a tensor could not be pickled, and was left behind as torch leaves it"


_COUNTER_OFFSETS = {reason: offset for offset, reason in enumerate(Fallback)}
_logged: set[Fallback] = set()


def count(counter: int, amount: int = 1) -> None:
    lib.zl_count(family.home().c, counter, amount)


def count_fallback(reason: Fallback) -> None:
    count(lib.ZL_FALLBACKS + _COUNTER_OFFSETS[reason])
    if reason not in _logged:
        _logged.add(reason)
        logger.info("%s (counted in stats() as %s)", reason.value, reason.name)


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
    fallbacks: int = 0
    """How often something could not take the usual path."""
    fallback_reasons: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The same by reason, without those that have not occurred."""


def snapshot(pool: Pool) -> Stats:
    figures, settings = pool.figures(), pool.settings()
    counts = {reason.name: figures.counters[lib.ZL_FALLBACKS + at] for reason, at in _COUNTER_OFFSETS.items()}
    return Stats(
        live_bytes=figures.live_bytes,
        live_blocks=figures.live_blocks,
        resident_bytes=figures.resident_bytes,
        peak_bytes=figures.peak_bytes,
        limit_bytes=settings.limit_bytes,
        cache_limit_bytes=settings.cache_limit_bytes,
        fallbacks=sum(counts.values()),
        fallback_reasons={name: times for name, times in counts.items() if times},
    )
