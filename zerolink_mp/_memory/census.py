"""Everything that a report says about a pool: its totals, who holds what, and what waits unread."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from .._base.extension import ffi, lib
from . import statistics
from .pool import MemoryPool
from .statistics import Stats

Kind = Literal["queue", "scope", "outbox", "orphaned_outbox", "snapshot", "pipe", "topic"]
_KINDS: tuple[Kind, ...] = get_args(Kind)  # in the order of zl_backlog_kind_t
_UNBOUNDED = 2**64 - 1


@dataclass(frozen=True)
class Traffic:
    tensors_sent: int = 0
    copied_bytes: int = 0
    zero_copy_bytes: int = 0

    @classmethod
    def of(cls, counters: Any) -> "Traffic":
        return cls(counters[lib.ZL_TENSORS_SENT], counters[lib.ZL_BYTES_COPIED], counters[lib.ZL_BYTES_NOT_COPIED])


@dataclass(frozen=True)
class Member:
    slot: int
    pid: int
    """0 for the row that holds what forked children inherited if they could not become members."""
    pid_namespace: int
    alive: bool
    held_bytes: int
    held_blocks: int
    sole_bytes: int
    """The part of `held_bytes` to which nothing else refers."""
    gpu_bytes: int
    traffic: Traffic


@dataclass(frozen=True)
class Backlog:
    """What waits unread in one channel, or is published as one snapshot or as a topic's last message.

    Only a queue keeps its messages in the pool. For any other channel, only the tensors in them can be counted.
    """

    id: str
    kind: Kind
    messages: int
    capacity: int | None
    puts: int
    tensors: int
    size_bytes: int
    holders: int
    slots: tuple[int, ...]
    """The member slots of the first few of the `holders`."""
    topic: int
    """For a queue that is a subscription, the block of its topic. Otherwise 0."""
    has_reader: bool
    dropped: int


@dataclass(frozen=True)
class SampleCache:
    """The memory of one CachedDataset."""

    id: str
    length: int
    samples: int
    """How many of the dataset's `length` it has."""
    size_bytes: int
    limit_bytes: int
    hits: int
    misses: int


@dataclass(frozen=True)
class Census:
    """Counts cover the pool's whole life and all its members, past and present. Lists have the largest first."""

    traffic: Traffic = Traffic()
    leases_recovered: int = 0
    repairs: int = 0
    integrity_failures: int = 0
    loader_restarts: int = 0
    sample_hits: int = 0
    sample_misses: int = 0
    devices: Mapping[str, Stats] = field(default_factory=lambda: {"cpu": Stats()})
    used_bytes: Mapping[str, int] = field(default_factory=lambda: {"cpu": 0})
    """For each device, the memory that cannot be given back: the pages or slabs in which something lives."""
    members: tuple[Member, ...] = ()
    backlogs: tuple[Backlog, ...] = ()
    unread_bytes: int = 0
    caches: tuple[SampleCache, ...] = ()

    def fragmentation(self, device: str) -> float:
        """The share of `used_bytes` that is not live."""
        live, used = self.devices[device].live_bytes, self.used_bytes[device]
        return 1 - live / used if 0 < live < used else 0.0

    @property
    def queues(self) -> list[Backlog]:
        return [backlog for backlog in self.backlogs if backlog.kind == "queue"]

    def subscriptions(self, topic: Backlog) -> list[Backlog]:
        """Those that somebody reads."""
        block = int(topic.id.partition(".")[0])
        return [queue for queue in self.queues if queue.topic == block and queue.has_reader and queue.holders]

    @property
    def unread_messages(self) -> int:
        return sum(queue.messages for queue in self.queues)

    @property
    def unread_tensors(self) -> int:
        return sum(backlog.tensors for backlog in self.backlogs if backlog.kind not in ("snapshot", "topic"))

    @property
    def published_bytes(self) -> int:
        return sum(backlog.size_bytes for backlog in self.backlogs if backlog.kind == "snapshot")


@contextlib.contextmanager
def _owned(pointer: Any, free: Any) -> Iterator[Any]:
    if not pointer:
        raise MemoryError("cannot look at the pool: this process has no memory left for the report")
    try:
        yield pointer
    finally:
        free(pointer)


def _member(row: Any) -> Member:
    holdings = (row.held_bytes, row.held_blocks, row.sole_bytes, row.gpu_bytes)
    return Member(row.slot, row.pid, row.pid_namespace, bool(row.alive), *holdings, Traffic.of(row.counters))


def _backlog(row: Any) -> Backlog:
    return Backlog(
        id=f"{row.block}.{row.generation}",
        kind=_KINDS[row.kind],
        messages=row.messages,
        capacity=row.capacity if 0 < row.capacity < _UNBOUNDED else None,
        puts=row.puts,
        tensors=row.tensors,
        size_bytes=row.bytes,
        holders=row.holders,
        slots=tuple(row.slots)[: row.holders],
        topic=row.topic,
        has_reader=bool(row.has_reader),
        dropped=row.dropped,
    )


def _cache(row: Any) -> SampleCache:
    figures = row.length, row.ready, row.bytes, row.limit_bytes, row.hits, row.misses
    return SampleCache(f"{row.block}.{row.generation}", *figures)


def take(pool: MemoryPool, *, locked: bool = False) -> Census:
    """Reads the pool without taking a hold on any block.

    By default it takes no lock and writes nothing: the totals come from a glimpse, which is a private copy of the
    pool's header and members. With `locked` they are read under the pool's lock, so that no counter seems to decrease.
    """
    with (
        _owned(lib.zl_glimpse(pool.c), lib.zl_free_glimpse) as glimpse,
        _owned(lib.zl_census(glimpse), lib.zl_free_census) as found,
    ):
        source = pool if locked else MemoryPool(int(ffi.cast("uintptr_t", glimpse)))
        figures, devices = source.figures(), statistics.by_device(source)
        used_bytes = dict(zip(devices, found.used_slab_bytes, strict=False))
        used_bytes["cpu"] += figures.used_bytes - devices["cpu"].pinned_bytes
        members = [_member(found.members[index]) for index in range(found.member_count)]
        backlogs = [_backlog(found.backlogs[index]) for index in range(found.backlog_count)]
        caches = [_cache(found.samples[index]) for index in range(found.samples_count)]
        return Census(
            traffic=Traffic.of(figures.counters),
            leases_recovered=figures.counters[lib.ZL_LEASES_RECOVERED],
            repairs=figures.counters[lib.ZL_REPAIRS],
            integrity_failures=figures.counters[lib.ZL_INTEGRITY_FAILURES],
            loader_restarts=figures.counters[lib.ZL_LOADER_RESTARTS],
            sample_hits=figures.counters[lib.ZL_SAMPLE_HITS],
            sample_misses=figures.counters[lib.ZL_SAMPLE_MISSES],
            devices=devices,
            used_bytes=used_bytes,
            members=tuple(sorted(members, key=lambda member: -member.held_bytes - member.gpu_bytes)),
            backlogs=tuple(
                backlog
                for backlog in sorted(backlogs, key=lambda backlog: -backlog.size_bytes)
                if backlog.tensors or backlog.size_bytes or backlog.kind in ("queue", "topic")
            ),
            unread_bytes=found.unread_bytes,
            caches=tuple(sorted(caches, key=lambda cache: -cache.size_bytes)),
        )
