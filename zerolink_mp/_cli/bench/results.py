"""Results as tables for the terminal, and as JSON."""

import os
import platform
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from .rows import MIB, OURS, TORCH
from .runner import Plan, Result


def _three_digits(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def format_value(value: float, unit: str) -> str:
    if unit == "ratio":
        return f"{_three_digits(value)}x"
    if unit == "cores":
        return f"{_three_digits(100 * value)}%"
    if unit == "bytes":
        return f"{_three_digits(value / MIB)} MiB"
    for scale, suffix in ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if value >= scale:
            return f"{_three_digits(value / scale)} {suffix}"
    return f"{_three_digits(value / 1e-9)} ns"


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


def describe_run(plan: Plan) -> str:
    rounds = "One round" if plan.rounds == 1 else f"Medians of {plan.rounds} interleaved rounds"
    return (
        f"{rounds}{' of short workloads, so the figures are rough' if plan.quick else ''}. "
        f"{_usable_cores()} {platform.machine()} cores, Python {platform.python_version()}, "
        f"torch {metadata.version('torch')}{f', {plan.gpu}' if plan.gpu else ''}."
    )


def _table(subject: str, *headings: str) -> Table:
    table = Table(subject, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def print_results(console: Console, plan: Plan, results: Sequence[Result]) -> None:
    speed = _table("Time per message", TORCH.name, OURS.name, "Speed-up")
    memory = _table("Memory", "Ratio")
    for result in results:
        cells = {name: format_value(value, result.figure.unit) for name, value in result.medians.items()}
        if result.speedup is None:
            memory.add_row(result.figure.label, cells[OURS.name])
        else:
            speedup = f"[bold]{format_value(result.speedup, 'ratio')}[/]"
            speed.add_row(result.figure.label, cells[TORCH.name], cells[OURS.name], speedup)
    for table in (speed, memory):
        if table.row_count:
            console.print(table, "")
    console.print(describe_run(plan), style="dim")
    console.print("zerolink_mp ran on the C path: its tensors were pooled, with no fallback.", style="dim")


def as_document(plan: Plan, results: Sequence[Result]) -> dict[str, Any]:
    return {
        "machine": {
            "platform": platform.platform(),
            "cores": _usable_cores(),
            "memory_bytes": psutil.virtual_memory().total,
            "gpu": plan.gpu,
        },
        "versions": {"python": platform.python_version(), "torch": metadata.version("torch")},
        "rounds": plan.rounds,
        "quick": plan.quick,
        "results": [
            {
                "row": result.row.name,
                "figure": result.figure.key,
                "label": result.figure.label,
                "unit": result.figure.unit,
                "parameters": dict(result.row.parameters),
                "medians": result.medians,
                "speedup": result.speedup,
                "samples": result.samples,
            }
            for result in results
        ],
    }
