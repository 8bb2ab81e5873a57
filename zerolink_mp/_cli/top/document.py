"""A report in its JSON form, which docs/monitoring.md describes. A rate is None until there are two readings."""

from dataclasses import asdict
from typing import Any

from ..._memory.census import Backlog, Census, Member, SampleCache, Traffic
from .sampling import Process, Reading, Unreadable, pid_namespace

Document = dict[str, Any]

VERSION = 1
_UNKNOWN, _HIDDEN = Process("", "", 0), Process("(in another container)", "", 0)
_CHANNELS = {"scope": "pool_or_loader", "pipe": "pipe", "outbox": "pipe", "orphaned_outbox": "pipe_of_ended_sender"}
_MEMBER_FIELDS = ("alive", "held_bytes", "held_blocks", "sole_bytes", "gpu_bytes")
_DEVICE_FIELDS = ("live_bytes", "live_blocks", "resident_bytes", "pinned_bytes", "peak_bytes", "limit_bytes")


def _rate(growth: int, seconds: float | None) -> float | None:
    return None if seconds is None else round(max(growth, 0) / seconds, 1)


def _traffic(now: Traffic, before: Traffic, seconds: float | None) -> Document:
    totals = asdict(now)
    return totals | {f"{key}_per_second": _rate(totals[key] - old, seconds) for key, old in asdict(before).items()}


def _queue(queue: Backlog, before: Backlog | None, seconds: float | None) -> Document:
    puts, growth = queue.puts - (before.puts if before else 0), queue.messages - (before.messages if before else 0)
    return {
        "id": queue.id,
        "depth": queue.messages,
        "maxsize": queue.capacity,
        "tensors": queue.tensors,
        "bytes": queue.size_bytes,
        "puts_per_second": _rate(puts, seconds),
        "gets_per_second": _rate(puts - growth, seconds),
    }


def _named_channel(name: str, channel: Backlog, now: Census, before: Backlog | None, seconds: float | None) -> Document:
    """A topic is as deep as its slowest reader. A queue cannot tell its readers from its writers."""
    is_topic = channel.kind == "topic"
    queues = now.subscriptions(channel) if is_topic else [channel]
    return {
        "id": channel.id,
        "name": name,
        "kind": channel.kind,
        "depth": max((queue.messages for queue in queues), default=0),
        "readers": len(queues) if is_topic else channel.holders,
        "bytes": max((queue.size_bytes for queue in queues), default=0),
        "dropped": sum(queue.dropped for queue in queues),
        "puts_per_second": _rate(channel.puts - (before.puts if before else 0), seconds),
    }


def _cache(name: str | None, cache: SampleCache, before: SampleCache | None, seconds: float | None) -> Document:
    return {
        "id": cache.id,
        "name": name,
        "length": cache.length,
        "samples": cache.samples,
        "bytes": cache.size_bytes,
        "limit_bytes": cache.limit_bytes,
        "hits": cache.hits,
        "misses": cache.misses,
        "hits_per_second": _rate(cache.hits - (before.hits if before else 0), seconds),
        "misses_per_second": _rate(cache.misses - (before.misses if before else 0), seconds),
    }


def _pool(pool_id: int, reading: Reading, earlier: Reading | None) -> Document:
    now, before = reading.census, earlier.census if earlier else Census()
    seconds = reading.at_seconds - earlier.at_seconds if earlier else None
    sent_before = {(member.slot, member.pid): member.traffic for member in before.members}
    backlogs_before = {backlog.id: backlog for backlog in before.backlogs}
    caches_before = {cache.id: cache for cache in before.caches}
    names = reading.names
    # Name a member only after a process that has the pool open. Any other process with that pid has merely reused it.
    known = {(process.pid_namespace, process.own_pid): (pid, process) for pid, process in reading.processes.items()}
    members, own_namespace = {member.slot: member for member in now.members}, pid_namespace("self")

    def identify(member: Member) -> tuple[int, Process]:
        if member.alive and (found := known.get((member.pid_namespace, member.pid))):
            return found
        return member.pid, _UNKNOWN if member.pid_namespace in (0, own_namespace) else _HIDDEN

    def process_of(member: Member) -> Document:
        pid, process = identify(member)
        return {
            "pid": pid,
            "name": process.name,
            "command": process.command,
            **{field: getattr(member, field) for field in _MEMBER_FIELDS},
            **_traffic(member.traffic, sent_before.get((member.slot, member.pid), Traffic()), seconds),
        }

    def holders(backlog: Backlog) -> Document:
        return {
            "holders": backlog.holders,
            "pids": [identify(members[slot])[0] for slot in backlog.slots if slot in members],
        }

    return {
        "id": f"{pool_id:016x}",
        "pids": list(reading.processes),
        "devices": {
            device: {field: getattr(stats, field) for field in _DEVICE_FIELDS}
            | {"fragmentation_ratio": round(now.fragmentation(device), 4)}
            for device, stats in now.devices.items()
        },
        **_traffic(now.traffic, before.traffic, seconds),
        "unread_messages": now.unread_messages,
        "unread_tensors": now.unread_tensors,
        "unread_bytes": now.unread_bytes,
        "published_bytes": now.published_bytes,
        "fallbacks": dict(now.devices["cpu"].fallback_reasons),
        "leases_recovered": now.leases_recovered,
        "repairs": now.repairs,
        "integrity_failures": now.integrity_failures,
        "loader_restarts": now.loader_restarts,
        "processes": [
            process_of(member) for member in now.members if member.alive or member.held_bytes or member.gpu_bytes
        ],
        "queues": [_queue(queue, backlogs_before.get(queue.id), seconds) | holders(queue) for queue in now.queues],
        "other_channels": [
            {"kind": _CHANNELS[other.kind], "tensors": other.tensors, "bytes": other.size_bytes, **holders(other)}
            for other in now.backlogs
            if other.kind in _CHANNELS
        ],
        "named_channels": [
            _named_channel(names[channel.id], channel, now, backlogs_before.get(channel.id), seconds)
            for channel in now.backlogs
            if channel.kind in ("queue", "topic") and channel.id in names
        ],
        "caches": [_cache(names.get(cache.id), cache, caches_before.get(cache.id), seconds) for cache in now.caches],
    }


def build(before: dict[int, Reading], readings: dict[int, Reading], unreadable: list[Unreadable]) -> Document:
    pools = [_pool(pool_id, reading, before.get(pool_id)) for pool_id, reading in readings.items()]
    pools.sort(key=lambda pool: (-sum(device["resident_bytes"] for device in pool["devices"].values()), pool["id"]))
    return {
        "version": VERSION,
        "pools": pools,
        "unreadable": [{"id": f"{pool_id:016x}", "pids": pids, "reason": why} for pool_id, pids, why in unreadable],
    }
