"""``bench``: torch.multiprocessing and zerolink_mp, side by side.

``rows`` says what is measured, ``runner`` schedules it, and ``process`` starts ``measure.py`` once for each
measurement. That script runs one function from ``workloads``, and ``results`` presents the figures.
"""

import argparse
import dataclasses
import json
import sys

from rich.console import Console

from .options import add_run_options, plan_from
from .process import MeasurementError
from .results import as_document, print_results
from .rows import CUDA_ROWS, OURS, ROWS, TORCH
from .runner import run_plan

SUMMARY = "Measure torch.multiprocessing and zerolink_mp side by side."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, (*ROWS, *CUDA_ROWS))
    parser.set_defaults(rows=None)
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="with cuda, measure against torch's CUDA IPC on cuda:0"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every round's figure, instead of tables")


def _gpu_name() -> str:
    from ...cuda import _torch, vmm

    try:
        _torch.require_cuda_build()
        return vmm.device(0).name
    except vmm.CudaError as error:
        raise MeasurementError(f"cannot measure on a GPU. {error}") from error


def run(arguments: argparse.Namespace) -> int:
    arguments.rows = arguments.rows or [row.name for row in (CUDA_ROWS if arguments.device == "cuda" else ROWS)]
    plan = plan_from(arguments, (*ROWS, *CUDA_ROWS), (TORCH, OURS))
    try:
        if any(row in CUDA_ROWS for row in plan.rows):
            plan = dataclasses.replace(plan, gpu=_gpu_name())
        results = run_plan(plan)
    except MeasurementError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps(as_document(plan, results), indent=2))
    else:
        print_results(Console(highlight=False), plan, results)
    return 0
