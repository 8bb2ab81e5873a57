"""The results as a Markdown table."""

from collections.abc import Sequence

from catalogue import CPU, MEMORY, PROGRAMS, SYSTEM, WHOLE, WORK

from zerolink_mp._cli.bench.results import describe_run, format_value
from zerolink_mp._cli.bench.rows import TORCH, Figure
from zerolink_mp._cli.bench.runner import Plan, Result

_COLUMNS = WHOLE, WORK, CPU, SYSTEM, MEMORY


def spread(result: Result, side: str) -> float:
    """Half the range of the rounds, as a share of their median."""
    samples = result.samples[side]
    return (max(samples) - min(samples)) / 2 / result.medians[side] if result.medians[side] else 0


def _cell(result: Result, side: str) -> str:
    medians = result.medians
    text = format_value(medians[side], result.figure.unit)
    if len(result.samples[side]) > 1:
        text += f" ±{spread(result, side):.0%}"
    if side != TORCH.name and result.figure not in (SYSTEM, MEMORY):
        text += f" (**{format_value(medians[TORCH.name] / medians[side], 'ratio')}**)"
    return text


def _table(results: Sequence[Result], columns: Sequence[Figure]) -> str:
    lines = [["Program", "Under", *(figure.label for figure in columns)], ["---", "---", *["---:"] * len(columns)]]
    for program in PROGRAMS:
        found = {result.figure: result for result in results if result.row.name == program.name}
        if all(figure in found for figure in columns):
            for side in program.flags:
                label = program.label if side == TORCH.name else ""
                lines.append([label, side, *(_cell(found[figure], side) for figure in columns)])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def markdown_table(plan: Plan, results: Sequence[Result]) -> str:
    phases = [*dict.fromkeys(result.figure for result in results if result.figure not in _COLUMNS)]
    tables = [_table(results, columns) for columns in (_COLUMNS, phases) if columns]
    spreads = ", and ± is half the range of the rounds" if plan.rounds > 1 else ""
    return "\n".join([*tables, f"In brackets is the speed-up over torch{spreads}. {describe_run(plan)}\n"])
