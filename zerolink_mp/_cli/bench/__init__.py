"""``bench``: torch.multiprocessing and zerolink_mp, side by side.

``rows`` says what is measured, ``runner`` schedules it, and ``process`` starts ``measure.py`` once for each
measurement. That script runs one function from ``workloads``, and ``results`` and ``tables`` present the figures.
"""

import argparse
import json
import sys

from rich.console import Console

from .options import add_run_options, plan_from
from .process import MeasurementError
from .results import as_document
from .rows import OURS, ROWS, TORCH
from .runner import run_plan
from .tables import print_results

SUMMARY = "Measure torch.multiprocessing and zerolink_mp side by side."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, ROWS)
    parser.add_argument("--json", action="store_true", help="print JSON, with every round's figure, instead of tables")


def run(arguments: argparse.Namespace) -> int:
    plan = plan_from(arguments, ROWS, (TORCH, OURS))
    try:
        results = run_plan(plan)
    except MeasurementError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps(as_document(plan, results), indent=2))
    else:
        print_results(Console(highlight=False), plan, results)
    return 0
