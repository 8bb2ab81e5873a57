"""Summing up durations, in memory that does not grow with their number."""

import collections
import io
import math
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.table import Table

# A duration's bucket is given by this many of its leading bits. The bucket's middle is then within 0.8% of it.
_KEPT_BITS = 7
_PENDING = 1024  # how many durations are queued before they are put into the histograms


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The spans of one name. Counts, totals and the maximum are exact, and percentiles are within 1%."""

    __module__ = "zerolink_mp.profiler"

    count: int
    total_seconds: float
    self_seconds: float
    """The total, less the time of the spans nested in these."""
    p50_seconds: float
    p90_seconds: float
    p99_seconds: float
    max_seconds: float


def format_duration(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:.0f} s"


class Report(dict[str, Timing]):
    """A `Timing` for each phase and span that occurred. It prints as a table."""

    __module__ = "zerolink_mp.profiler"

    def __rich__(self) -> "Table":
        from rich.table import Column, Table
        from rich.text import Text

        headings = ("count", "total", "self", "p50", "p90", "p99", "max")
        numbers = [Column(heading, justify="right", no_wrap=True) for heading in headings]
        table = Table(Column("span", overflow="fold"), *numbers, box=None, pad_edge=False)
        for name, t in self.items():
            times = (t.total_seconds, t.self_seconds, t.p50_seconds, t.p90_seconds, t.p99_seconds, t.max_seconds)
            table.add_row(Text(name), f"{t.count:,}", *map(format_duration, times))
        return table

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=80, color_system=None, force_jupyter=False).print(self)
        return text.getvalue().rstrip()


class _Histogram:
    def __init__(self) -> None:
        self._buckets: collections.Counter[int] = collections.Counter()
        self._total_ns = self._self_ns = self._max_ns = 0

    def add(self, elapsed_ns: int, self_ns: int) -> None:
        dropped = max(elapsed_ns.bit_length() - _KEPT_BITS, 0)
        self._buckets[(elapsed_ns >> dropped << dropped) + (1 << dropped >> 1)] += 1
        self._total_ns += elapsed_ns
        self._self_ns += self_ns
        self._max_ns = max(self._max_ns, elapsed_ns)

    def _percentile_seconds(self, percent: int) -> float:
        rank = math.ceil(self._buckets.total() * percent / 100)
        for middle_ns, count in sorted(self._buckets.items()):
            if (rank := rank - count) <= 0:
                return min(middle_ns, self._max_ns) / 1e9
        return 0.0

    def timing(self) -> Timing:
        return Timing(
            count=self._buckets.total(),
            total_seconds=self._total_ns / 1e9,
            self_seconds=self._self_ns / 1e9,
            p50_seconds=self._percentile_seconds(50),
            p90_seconds=self._percentile_seconds(90),
            p99_seconds=self._percentile_seconds(99),
            max_seconds=self._max_ns / 1e9,
        )


class Timings:
    """A histogram for each name. `add` never waits for a lock: a finalizer or a signal handler may re-enter it."""

    def __init__(self) -> None:
        self._pending: collections.deque[tuple[str, int, int]] = collections.deque()
        self._histograms: dict[str, _Histogram] = collections.defaultdict(_Histogram)
        self._folding = threading.RLock()
        self._busy = False

    def add(self, name: str, elapsed_ns: int, self_ns: int) -> None:
        self._pending.append((name, elapsed_ns, self_ns))
        if len(self._pending) >= _PENDING and self._folding.acquire(blocking=False):
            try:
                self._fold()
            finally:
                self._folding.release()

    def _fold(self) -> None:
        if self._busy:
            return
        self._busy = True
        try:
            for _ in range(len(self._pending)):
                name, elapsed_ns, self_ns = self._pending.popleft()
                self._histograms[name].add(elapsed_ns, self_ns)
        finally:
            self._busy = False

    def by_name(self) -> dict[str, Timing]:
        with self._folding:
            self._fold()
            return {name: histogram.timing() for name, histogram in list(self._histograms.items())}
