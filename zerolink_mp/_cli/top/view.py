"""A report on the terminal. It fits 80 columns, and gives any further width to the processes' command lines."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterable, Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.rule import Rule
from rich.table import Column, Table
from rich.text import Text

from ..._base.settings import format_size
from ..terminal import printable
from .document import Document

_CHANNELS = {"pool_or_loader": "pool, loader", "pipe": "pipe", "pipe_of_ended_sender": "sender ended"}
_TROUBLES = ("leases_recovered", "repairs", "integrity_failures", "loader_restarts")
_POOL_LINES = 8  # the fewest lines that a pool takes on the screen
_ENOUGH_ROWS = 6  # once tables are cut down to this, whole pools are left out instead


def _count(value: float | None) -> str:
    if value is None:
        return "-"
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 10 * scale:
            return f"{value / scale:.0f}{suffix}"
    return f"{value:.1f}" if 0 < value < 10 and value % 1 else f"{value:.0f}"


def _plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(nbytes: float | None) -> str:
    if nbytes is None:
        return "-"
    number, unit = format_size(nbytes).split()
    return f"{float(number):.0f} {unit}" if float(number) >= 100 else f"{number} {unit}"


def _table(widths: dict[str, int], last: str, rows: list[list[str]], most_rows: int | None) -> Iterator[RenderableType]:
    """Columns of numbers have fixed widths, so that a live view does not shift. The last column gets what is left."""
    numbers = [Column(name, justify="right", no_wrap=True, width=width) for name, width in widths.items()]
    rest = Column(last, no_wrap=True, overflow="ellipsis", ratio=1)
    table = Table(*numbers, rest, box=None, pad_edge=False, expand=True)
    shown = rows if most_rows is None or len(rows) <= most_rows + 1 else rows[:most_rows]
    for row in shown:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if rows:
        yield Text()
        yield table
    if len(shown) < len(rows):
        yield Text(f"and {len(rows) - len(shown)} more, which hold no more than these", style="dim")


def _who(process: Document) -> str:
    if not process["pid"]:
        return "(kept for a child that could not join)"
    if not process["alive"]:
        return "(ended; not yet taken back)"
    program, _, arguments = process["command"].partition(" ")
    # A process's name is by default the start of its program's. Show it only if the process has renamed itself.
    program = os.path.basename(program)
    return f"{program if program.startswith(process['name']) else process['name']} {arguments}".strip() or "?"


def _processes(pool: Document, most_rows: int | None) -> Iterator[RenderableType]:
    sizes = {"held_bytes": "HELD", "sole_bytes": "ALONE"} | ({"gpu_bytes": "GPU"} if len(pool["devices"]) > 1 else {})
    widths = {"PID": 7, **dict.fromkeys(sizes.values(), 8), "BLOCKS": 6, "SENT/s": 6}
    rows = [
        [
            str(process["pid"] or "-"),
            *(_size(process[key]) for key in sizes),
            _count(process["held_blocks"]),
            _count(process["tensors_sent_per_second"]),
            _who(process),
        ]
        for process in pool["processes"]
    ]
    return _table(widths, "PROCESS", rows, most_rows)


def _pids(channel: Document) -> str:
    unnamed = channel["holders"] - len(channel["pids"])
    return " ".join(map(str, channel["pids"])) + (f" +{unnamed}" if unnamed else "")


def _channel_row(channel: Document) -> list[str]:
    waiting = [_count(channel["tensors"]), _size(channel["bytes"])]
    if "kind" in channel:
        return [_CHANNELS[channel["kind"]], "-", *waiting, "-", "-", _pids(channel)]
    depth = _count(channel["depth"]) + (f"/{_count(channel['maxsize'])}" if channel["maxsize"] else "")
    rates = [_count(channel["puts_per_second"]), _count(channel["gets_per_second"])]
    return [f"queue {channel['id'].partition('.')[0]}", depth, *waiting, *rates, _pids(channel)]


def _channels(pool: Document, most_rows: int | None) -> Iterator[RenderableType]:
    channels = sorted(pool["queues"] + pool["other_channels"], key=lambda channel: -channel["bytes"])
    widths = {"CHANNEL": 13, "DEPTH": 9, "TENSORS": 7, "UNREAD": 8, "PUT/s": 5, "GET/s": 5}
    return _table(widths, "PIDS", list(map(_channel_row, channels)), most_rows)


def _named_channels(pool: Document, most_rows: int | None) -> Iterator[RenderableType]:
    rows = [
        [
            f"{channel['kind']} {channel['id'].partition('.')[0]}",
            _count(channel["depth"]),
            _count(channel["readers"]),
            _size(channel["bytes"]),
            _count(channel["puts_per_second"]),
            _count(channel["dropped"]) if channel["kind"] == "topic" else "-",
            channel["name"],
        ]
        for channel in sorted(pool["named_channels"], key=lambda channel: (-channel["bytes"], channel["name"]))
    ]
    widths = {"CHANNEL": 13, "DEPTH": 5, "READERS": 7, "UNREAD": 8, "PUT/s": 5, "DROPPED": 7}
    return _table(widths, "NAME", rows, most_rows)


def _caches(pool: Document, most_rows: int | None) -> Iterator[RenderableType]:
    rows = [
        [
            f"{_count(cache['samples'])}/{_count(cache['length'])}",
            *(_size(cache[key]) for key in ("bytes", "limit_bytes")),
            *(_count(cache[key]) for key in ("hits", "misses", "hits_per_second", "misses_per_second")),
            "(no name)" if cache["name"] is None else cache["name"],
        ]
        for cache in pool["caches"]
    ]
    widths = {"SAMPLES": 11, "SIZE": 8, "LIMIT": 8, "HITS": 5, "MISSES": 6, "HIT/s": 5, "MISS/s": 6}
    return _table(widths, "CACHE", rows, most_rows)


def _summary(pool: Document) -> Table:
    grid = Table.grid(Column(style="bold", no_wrap=True, min_width=9), Column(), padding=(0, 1))
    for name, device in pool["devices"].items():
        sizes = [f"{_size(device[f'{key}_bytes'])} {key}" for key in ("live", "resident", "peak", "limit")]
        grid.add_row(name[:12], ", ".join(sizes))
        if device["pinned_bytes"]:
            grid.add_row("", f"{_size(device['pinned_bytes'])} pinned")
    grid.add_row(
        "sent",
        f"{_count(pool['tensors_sent_per_second'])} tensors/s, {_size(pool['copied_bytes_per_second'])}/s copied, "
        f"{_size(pool['zero_copy_bytes_per_second'])}/s with no copy",
    )
    unread = f"{_plural(pool['unread_tensors'], 'tensor')}, {_plural(pool['unread_messages'], 'queued message')}"
    grid.add_row("unread", f"{_size(pool['unread_bytes'])}: {unread}")
    if pool["published_bytes"]:
        grid.add_row("published", _size(pool["published_bytes"]))
    if pool["fallbacks"]:
        reasons = ", ".join(f"{reason}: {times:,}" for reason, times in pool["fallbacks"].items())
        grid.add_row("fallbacks", Text(reasons, style="yellow"))
    if troubles := [f"{key.replace('_', ' ')}: {pool[key]:,}" for key in _TROUBLES if pool[key]]:
        grid.add_row("events", ", ".join(troubles))
    return grid


def _is_unused(pool: Document) -> bool:
    return not pool["processes"] and not any(device["resident_bytes"] for device in pool["devices"].values())


def draw(report: Document, most_rows: int | None = None, most_pools: int | None = None) -> Group:
    parts: list[RenderableType] = []
    used = [pool for pool in report["pools"] if not _is_unused(pool)]
    for pool in (shown := used[:most_pools]):
        parts += [Rule(Text(f"pool {pool['id']}", style="bold"), align="left", style="dim"), _summary(pool)]
        for table in (_processes, _caches, _named_channels, _channels):
            parts += table(pool, most_rows)
        parts.append(Text())
    for pool in report["unreadable"]:
        which = f"the pool of pid {pool['pids'][0]}" if pool["pids"] else f"pool {pool['id']}"
        parts.append(Text(printable(f"Cannot read {which}: {pool['reason']}"), "yellow"))
    smaller, unused = len(used) - len(shown), len(report["pools"]) - len(used)
    omitted = [f"{_plural(smaller, 'smaller pool')} (see --pid and --once)"] if smaller else []
    omitted += [_plural(unused, "unused pool")] if unused else []
    if omitted:
        parts.append(Text(f"Not shown: {', '.join(omitted)}.", style="dim"))
    return Group(*parts or [Text("No pool found among this user's processes.")])


def _fitted(console: Console, report: Document) -> Group:
    """Leaves out what the screen has no room for: first the ends of long tables, then the smaller pools."""
    most_rows, most_pools = console.height, min(len(report["pools"]), console.height // _POOL_LINES + 1)
    while len(console.render_lines(drawing := draw(report, most_rows, most_pools))) > console.height:
        if most_rows > _ENOUGH_ROWS or (most_pools <= 1 and most_rows > 1):
            most_rows = most_rows * 3 // 4
        elif most_pools > 1:
            most_rows, most_pools = console.height, most_pools - 1
        else:
            break
    return drawing


def show_live(console: Console, reports: Iterable[Document]) -> None:
    """Redraws until Ctrl-C, which is the normal way to end. SIGTERM also restores the terminal."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with contextlib.suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        for report in reports:
            live.update(_fitted(console, report), refresh=True)
