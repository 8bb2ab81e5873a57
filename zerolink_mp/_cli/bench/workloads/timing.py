"""How long to measure for, and how to time a repeated operation."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

Figures = dict[str, float]


@dataclass(frozen=True)
class Effort:
    quick: bool

    @property
    def seconds(self) -> float:
        """The intended length of a timed pass."""
        return 0.1 if self.quick else 0.4


def seconds_per_operation(run_pass: Callable[[int], object], effort: Effort, min_count: int = 1) -> float:
    """Time ``run_pass(count)``, with a count that makes the pass last about ``effort.seconds``.

    Contestants differ a hundredfold, so no fixed count suits them all. The passes that find the count are also
    the warm-up, and only the last pass is reported.
    """

    def timed(count: int) -> float:
        start = perf_counter()
        run_pass(count)
        return perf_counter() - start

    count = min_count
    run_pass(count)
    while (elapsed := timed(count)) < effort.seconds / 8:
        count *= 3
    count = max(min_count, round(count * effort.seconds / elapsed))
    return timed(count) / count
