"""Who holds what in a pool, and what waits unread. Looking takes no lease and no lock, and stores nothing there."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from .extension import ffi, lib
from .pool import Pool

Kind = Literal["queue", "scope", "outbox", "orphaned_outbox"]
_KINDS: tuple[Kind, ...] = ("queue", "scope", "outbox", "orphaned_outbox")  # in the order of zl_backlog_kind_t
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
class Totals:
    """Counts since the pool was made, over all processes that it has had."""

    traffic: Traffic = Traffic()
    leases_recovered: int = 0
    repairs: int = 0
    integrity_failures: int = 0

    @classmethod
    def of(cls, pool: Pool) -> "Totals":
        figures = pool.figures()
        counts = figures.counters
        rare = (counts[lib.ZL_LEASES_RECOVERED], counts[lib.ZL_REPAIRS], counts[lib.ZL_INTEGRITY_FAILURES])
        return cls(Traffic.of(counts), *rare)


@dataclass(frozen=True)
class Member:
    slot: int
    pid: int
    """0 for what a forked child inherited when it could not join."""
    alive: bool
    held_bytes: int
    held_blocks: int
    sole_bytes: int
    """The part of `held_bytes` to which nothing else refers."""
    traffic: Traffic


@dataclass(frozen=True)
class Backlog:
    """What waits in one place. Only a queue's messages are in the pool; of other channels we see just the tensors."""

    id: str
    kind: Kind
    messages: int
    capacity: int | None
    puts: int
    tensors: int
    size_bytes: int
    holders: int
    pids: tuple[int, ...]
    """The first few of the `holders`."""


@dataclass(frozen=True)
class Census:
    members: tuple[Member, ...] = ()
    backlogs: tuple[Backlog, ...] = ()
    unread_bytes: int = 0

    @property
    def queues(self) -> list[Backlog]:
        return [backlog for backlog in self.backlogs if backlog.kind == "queue"]

    @property
    def unread_messages(self) -> int:
        return sum(queue.messages for queue in self.queues)

    @property
    def unread_tensors(self) -> int:
        return sum(backlog.tensors for backlog in self.backlogs)


@contextlib.contextmanager
def _owned(pointer: Any, free: Any) -> Iterator[Any]:
    if not pointer:
        raise MemoryError("cannot look at the pool: this process has no memory left for the report")
    try:
        yield pointer
    finally:
        free(pointer)


@contextlib.contextmanager
def glimpse(pool: Pool) -> Iterator[Pool]:
    """Stands for `pool` in calls that only read, with a lock of its own. Nothing else may be called on it."""
    with _owned(lib.zl_glimpse(pool.c), lib.zl_free_glimpse) as pointer:
        yield Pool(int(ffi.cast("uintptr_t", pointer)))


def _member(row: Any) -> Member:
    holdings = (row.held_bytes, row.held_blocks, row.sole_bytes)
    return Member(row.slot, row.pid, bool(row.alive), *holdings, Traffic.of(row.counters))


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
        pids=tuple(row.pids)[: row.holders],
    )


def take(glimpsed: Pool) -> Census:
    """The members and the backlogs of a `glimpse`, each with the largest first."""
    with _owned(lib.zl_census(glimpsed.c), lib.zl_free_census) as found:
        members = [_member(found.members[index]) for index in range(found.member_count)]
        backlogs = [_backlog(found.backlogs[index]) for index in range(found.backlog_count)]
        return Census(
            tuple(sorted(members, key=lambda member: -member.held_bytes)),
            tuple(sorted(backlogs, key=lambda backlog: -backlog.size_bytes)),
            found.unread_bytes,
        )
