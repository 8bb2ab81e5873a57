"""Compare zerolink_mp with torch, its peers and the physical limit, and write JSON, a Markdown table and a plot."""

import argparse
import json
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from isolation import offline_launcher
from markdown_table import markdown_table
from suite import CONTESTANTS, PEERS, RAY, ROWS

from zerolink_mp._cli.bench.options import add_run_options, add_selection, plan_from
from zerolink_mp._cli.bench.process import MeasurementError
from zerolink_mp._cli.bench.results import as_document
from zerolink_mp._cli.bench.rows import Contestant
from zerolink_mp._cli.bench.runner import run_plan

_HERE = Path(__file__).resolve().parent
_INSTALL = "pip install -r benchmarks/requirements.txt"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_options(parser, ROWS)
    add_selection(parser, "--contestants", CONTESTANTS)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/benchmarks"),
        metavar="DIRECTORY",
        help="where results.json, results.md and the plot go (default: %(default)s)",
    )
    parser.add_argument("--plot-format", choices=("svg", "png"), default="svg", help="default: %(default)s")
    return parser.parse_args()


def _installed(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))


def _runnable(names: list[str]) -> list[Contestant]:
    """The chosen contestants that can run here, with a message for each one that cannot."""
    runnable = []
    for contestant in CONTESTANTS:
        if contestant.name not in names:
            continue
        if contestant in PEERS and not _installed(contestant.name):
            print(f"Skipping {contestant.name}, which is not installed: {_INSTALL}", file=sys.stderr)
        elif contestant is not RAY:
            runnable.append(contestant)
        elif launcher := offline_launcher():
            runnable.append(replace(RAY, launcher=launcher))
        else:
            print(
                "Skipping ray: it calls cloud metadata addresses, and no network namespace could be made to contain "
                "it. That takes the unshare and ip programs, and root or unprivileged user namespaces.",
                file=sys.stderr,
            )
    return runnable


def main() -> None:
    arguments = _parse_arguments()
    plan = replace(plan_from(arguments, ROWS, _runnable(arguments.contestants)), import_paths=(_HERE,))
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot make the output directory: {error}. Choose another with --output.")
    try:
        results = run_plan(plan)
    except MeasurementError as error:
        sys.exit(str(error))
    if not results:
        sys.exit("None of these contestants takes part in these rows. Choose others with --contestants or --rows.")

    document = as_document(plan, results)
    entered = {contestant.name for contestant in plan.contestants}
    document["versions"] |= {peer.name: metadata.version(peer.name) for peer in PEERS if peer.name in entered}
    (arguments.output / "results.json").write_text(json.dumps(document, indent=2) + "\n")
    table = markdown_table(plan, results)
    (arguments.output / "results.md").write_text(table, encoding="utf-8")
    print(table)

    if _installed("matplotlib"):
        from plot import save_plot

        plot_path = arguments.output / f"results.{arguments.plot_format}"
        if not save_plot(plan, results, plot_path):
            plot_path.unlink(missing_ok=True)  # An earlier run's plot would not match the new table.
    else:
        print(f"Skipping the plot, because matplotlib is not installed: {_INSTALL}", file=sys.stderr)
    print(f"Results are in {arguments.output}", file=sys.stderr)


if __name__ == "__main__":
    main()
