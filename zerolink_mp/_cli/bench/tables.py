"""Results for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from .results import describe_run, format_value
from .rows import OURS, TORCH
from .runner import Plan, Result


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
