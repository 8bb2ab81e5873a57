"""Run measurements in interleaved rounds, so that a drift in the machine's speed falls on every contestant."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .process import started
from .rows import OURS, TORCH, Contestant, Figure, Row


@dataclass(frozen=True)
class Plan:
    rows: tuple[Row, ...]
    contestants: tuple[Contestant, ...]
    rounds: int
    repeat_all: bool
    """Whether the rows and contestants marked ``single_round`` take part in every round too."""
    quick: bool
    import_paths: tuple[Path, ...] = ()
    """Where workloads and transports from outside the package are found."""
    gpu: str | None = None
    """The name of the GPU, if any row uses one."""


@dataclass(frozen=True)
class Result:
    row: Row
    figure: Figure
    samples: dict[str, list[float]] = field(default_factory=dict)
    """Each round's figure, by contestant."""

    @property
    def medians(self) -> dict[str, float]:
        return {name: median(values) for name, values in self.samples.items()}

    @property
    def speedup(self) -> float | None:
        """Torch's time over ours, where both were timed."""
        medians = self.medians
        if self.figure.unit != "seconds" or not {TORCH.name, OURS.name} <= medians.keys():
            return None
        return medians[TORCH.name] / medians[OURS.name]


Heat = Iterator[tuple[Contestant, dict[str, float]]]
"""Each contestant's figures for one row in one round."""


def _heats(plan: Plan) -> Iterator[tuple[Row, list[Contestant]]]:
    """Each heat comes with its contestants in order, and they take turns to go first."""
    for round_index in range(plan.rounds):
        everyone = round_index == 0 or plan.repeat_all
        present = [contestant for contestant in plan.contestants if everyone or not contestant.single_round]
        for row in plan.rows:
            entrants = [contestant for contestant in present if contestant.name in row.contestants]
            if entrants and (everyone or not row.single_round):
                first = round_index % len(entrants)
                yield row, entrants[first:] + entrants[:first]


def _run_heat(plan: Plan, row: Row, entrants: list[Contestant]) -> Heat:
    # Importing torch takes longer than most workloads, so the processes start together. They measure one at a
    # time, while the others sleep.
    with contextlib.ExitStack() as stack:
        measurements = [
            stack.enter_context(started(row, entrant, quick=plan.quick, import_paths=plan.import_paths))
            for entrant in entrants
        ]
        for measurement in measurements:
            measurement.wait_until_ready()
        for entrant, measurement in zip(entrants, measurements, strict=True):
            yield entrant, measurement.take()


def run_plan(plan: Plan, run_heat: Callable[[Plan, Row, list[Contestant]], Heat] = _run_heat) -> list[Result]:
    """Measure everything in the plan, with progress on standard error if that is a terminal."""
    results = [Result(row, figure) for row in plan.rows for figure in row.figures]
    heats = list(_heats(plan))
    console = Console(stderr=True)
    with Progress(
        TextColumn("{task.description:<16}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,  # A drawing thread would take time from the measurement.
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=sum(len(entrants) for _, entrants in heats))
        for row, entrants in heats:
            progress.update(task, description=row.name, refresh=True)
            for entrant, figures in run_heat(plan, row, entrants):
                for result in results:
                    if result.row is row:
                        result.samples.setdefault(entrant.name, []).append(figures[result.figure.key])
                progress.update(task, advance=1, refresh=True)
    return [result for result in results if result.samples]
