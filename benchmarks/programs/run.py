"""Run whole programs under stock torch and under zerolink_mp, and write JSON and a Markdown table."""

import argparse
import json
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from catalogue import CONTESTANTS, PROGRAMS
from table import markdown_table, spread
from trials import Trials

from zerolink_mp._cli.bench.options import add_run_options, plan_from
from zerolink_mp._cli.bench.process import MeasurementError
from zerolink_mp._cli.bench.results import as_document
from zerolink_mp._cli.bench.rows import Contestant, Row
from zerolink_mp._cli.bench.runner import Heat, Plan, Result, run_plan

_PROGRAMS = {program.name: program for program in PROGRAMS}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_options(parser, [program.row(quick=False) for program in PROGRAMS])
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("build/benchmarks"),
        metavar="DIRECTORY",
        help="where programs.json and programs.md go (default: %(default)s)",
    )
    return parser.parse_args()


def _versions(plan: Plan) -> dict[str, str]:
    try:
        return {name: metadata.version(name) for row in plan.rows for name in _PROGRAMS[row.name].packages}
    except metadata.PackageNotFoundError as error:
        sys.exit(f"{error.name} is missing. Run `pip install -r benchmarks/requirements.txt`, or choose other --rows.")


def _measure(plan: Plan, folder: Path) -> list[Result]:
    trials = {}
    for row in plan.rows:
        program, own_folder = _PROGRAMS[row.name], folder / row.name
        own_folder.mkdir()
        trials[row.name] = Trials(program, program.make_input(own_folder, row.parameters["size"]))

    def run_heat(plan: Plan, row: Row, sides: list[Contestant]) -> Heat:
        return ((side, trials[row.name].run(side)) for side in sides)

    return run_plan(plan, run_heat)


def main() -> None:
    arguments = _parse_arguments()
    rows = [program.row(arguments.quick) for program in PROGRAMS]
    plan = plan_from(arguments, rows, CONTESTANTS)
    versions = _versions(plan)
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot make the output directory: {error}. Choose another with --output.")
    try:
        with tempfile.TemporaryDirectory() as folder:
            results = _measure(plan, Path(folder))
    except MeasurementError as error:
        sys.exit(str(error))

    document = as_document(plan, results)
    document["versions"] |= versions
    for entry, result in zip(document["results"], results, strict=True):
        entry["spreads"] = {side: spread(result, side) for side in result.samples}
    (arguments.output / "programs.json").write_text(json.dumps(document, indent=2) + "\n")
    table = markdown_table(plan, results)
    (arguments.output / "programs.md").write_text(table, encoding="utf-8")
    print(table)
    print(f"Results are in {arguments.output}", file=sys.stderr)


if __name__ == "__main__":
    main()
