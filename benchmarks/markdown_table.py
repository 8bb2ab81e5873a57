"""Results as Markdown tables: one for the rows of tensors, and one for those against the standard library."""

from collections.abc import Sequence

from suite import LIMIT, STANDARD

from zerolink_mp._cli.bench.results import describe_run, format_value
from zerolink_mp._cli.bench.rows import OURS, TORCH
from zerolink_mp._cli.bench.runner import Plan, Result


def _cells(result: Result, names: Sequence[str], baseline: str) -> list[str]:
    medians = result.medians
    texts = {name: format_value(value, result.figure.unit) for name, value in medians.items()}
    rivals = [name for name in medians if name != LIMIT.name]
    if len(rivals) > 1:
        best = min(rivals, key=medians.__getitem__)
        texts[best] = f"**{texts[best]}**"
    compared = result.figure.unit == "seconds" and {baseline, OURS.name} <= medians.keys()
    speedup = format_value(medians[baseline] / medians[OURS.name], "ratio") if compared else ""
    return [result.figure.label, *(texts.get(name, "") for name in names), speedup]


def _table(plan: Plan, results: Sequence[Result], baseline: str) -> str:
    names = [entry.name for entry in plan.contestants if any(entry.name in result.samples for result in results)]
    lines = [
        ["Work", *names, f"Speed-up over {baseline}"],
        ["---", *["---:"] * (len(names) + 1)],
        *(_cells(result, names, baseline) for result in results),
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def markdown_table(plan: Plan, results: Sequence[Result]) -> str:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(STANDARD.name if STANDARD.name in result.row.contestants else TORCH.name, []).append(result)
    tables = "\n".join(_table(plan, group, baseline) for baseline, group in groups.items())
    notes = ["Lower is better, and the best contestant is in bold.", describe_run(plan)]
    single = [entry.name for entry in (*plan.contestants, *plan.rows) if entry.single_round]
    if single and plan.rounds > 1 and not plan.repeat_all:
        notes.append(f"Measured once: {', '.join(single)}.")
    return f"{tables}\n{' '.join(notes)}\n"
