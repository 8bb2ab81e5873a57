"""Results as text and as JSON."""

import os
import platform
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import psutil

from .runner import Plan, Result


def _three_digits(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def format_value(value: float, unit: str) -> str:
    if unit == "ratio":
        return f"{_three_digits(value)}x"
    if unit == "cores":
        return f"{_three_digits(100 * value)}%"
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
