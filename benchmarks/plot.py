"""Results as a picture: one small bar chart for each time that several contestants have."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from suite import LIMIT

from zerolink_mp._cli.bench.results import describe_run, format_value
from zerolink_mp._cli.bench.rows import OURS
from zerolink_mp._cli.bench.runner import Plan, Result

_COLUMNS = 3
_COLOURS = {OURS.name: "#1f6feb", LIMIT.name: "#e1e4e8"}
_PEER_COLOUR = "#9aa4af"
# Leaves room at the right of the longest bar for its label.
_AXIS_MARGIN = 1.35


def _draw(axes: Axes, result: Result, slots: int) -> None:
    """Bars show the rate, on a linear scale from zero, and are labelled with the time."""
    medians = result.medians
    names = sorted(medians, key=medians.__getitem__)
    rates = [1 / medians[name] for name in names]
    bars = axes.barh(names, rates, color=[_COLOURS.get(name, _PEER_COLOUR) for name in names])
    axes.bar_label(bars, [format_value(medians[name], "seconds") for name in names], padding=3)
    axes.set_title(result.figure.label, loc="left", fontsize=9, fontweight="bold")
    axes.set(xlim=(0, rates[0] * _AXIS_MARGIN), ylim=(slots - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def save_plot(plan: Plan, results: Sequence[Result], path: Path) -> bool:
    """Return whether there was a comparison to draw."""
    compared = [result for result in results if result.figure.unit == "seconds" and len(result.samples) > 1]
    if not compared:
        return False
    lines = [compared[start : start + _COLUMNS] for start in range(0, len(compared), _COLUMNS)]
    slots = [max(len(result.samples) for result in line) for line in lines]
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none"}):
        figure = Figure(figsize=(11.5, 0.7 + 0.24 * sum(slots) + 0.45 * len(lines)), layout="constrained")
        grid = figure.add_gridspec(len(lines), _COLUMNS, height_ratios=slots, hspace=0.08)
        for index, result in enumerate(compared):
            line, column = divmod(index, _COLUMNS)
            _draw(figure.add_subplot(grid[line, column]), result, slots[line])
        figure.suptitle("Longer bars are faster. Labels give the time.", fontsize=11)
        figure.supxlabel(describe_run(plan), fontsize=8)
        figure.savefig(path, dpi=130)
    return True
