"""Results as a Markdown table."""

from collections.abc import Sequence

from suite import LIMIT

from zerolink_mp._cli.bench.results import describe_run, format_value
from zerolink_mp._cli.bench.runner import Plan, Result


def _cells(result: Result, names: Sequence[str]) -> list[str]:
    medians = result.medians
    texts = {name: format_value(value, result.figure.unit) for name, value in medians.items()}
    rivals = [name for name in medians if name != LIMIT.name]
    if len(rivals) > 1:
        best = min(rivals, key=medians.__getitem__)
        texts[best] = f"**{texts[best]}**"
    speedup = format_value(result.speedup, "ratio") if result.speedup else ""
    return [result.figure.label, *(texts.get(name, "") for name in names), speedup]


def markdown_table(plan: Plan, results: Sequence[Result]) -> str:
    names = [contestant.name for contestant in plan.contestants]
    lines = [
        ["Work", *names, "Speed-up over torch"],
        ["---", *["---:"] * (len(names) + 1)],
        *(_cells(result, names) for result in results),
    ]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    notes = ["Lower is better, and the best contestant is in bold.", describe_run(plan)]
    single = [entry.name for entry in (*plan.contestants, *plan.rows) if entry.single_round]
    if single and plan.rounds > 1 and not plan.repeat_all:
        notes.append(f"Measured once: {', '.join(single)}.")
    return f"{table}\n\n{' '.join(notes)}\n"
