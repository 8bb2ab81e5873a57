"""``doctor``: what works on this machine, found out by trying it.

``host``, ``sharing`` and ``gpu`` define the checks, and ``trial`` runs each in a process of its own.
"""

import argparse
import json

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from ..._memory import folder
from ..._tensors import devices
from .. import terminal
from . import gpu, host, kernel, sharing, trial
from .trial import Finding, Status

SUMMARY = "Try each thing that zerolink_mp needs or uses on this machine, and say what to do about the rest."

_CHECKS = {
    "pool": host.pool,
    "torch": host.torch_version,
    "torch-internals": host.torch_internals,
    "transfer": host.transfer,
    "recovery": host.recovery,
    "attach": host.attach,
    "folder": sharing.folder_check,
    "system-calls": kernel.optional_calls,
    "memory": host.memory,
    "huge-pages": host.huge_pages,
    "cuda-driver": gpu.driver,
    "cuda-vmm": gpu.vmm_export_and_import,
    "cuda-streams": gpu.stream_counters,
    "cuda-pinning": gpu.pinning,
}
_STYLES = {Status.OK: "green", Status.ABSENT: "dim", Status.FAILED: "bold red"}


def _find_out(name: str, timeout_seconds: float) -> Finding:
    in_pool = name in ("recovery", "attach", "memory", "huge-pages")
    needs_pool = name in ("torch-internals", "system-calls") or (name == "folder" and not folder.shared())
    if (in_pool and not devices.host.pools_tensors) or (needs_pool and not devices.host.has_pool):
        return Finding(Status.ABSENT, "Not tried: there is no pool for tensors.")
    return trial.run(_CHECKS[name], timeout_seconds)


def _check_name(text: str) -> str:
    if text not in _CHECKS:
        raise argparse.ArgumentTypeError(f"there is no check {text!r}. Choose from: {', '.join(_CHECKS)}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a check fails or a required one is not ok, and otherwise 0."
    parser.add_argument(
        "checks", nargs="*", type=_check_name, metavar="CHECK", help=f"run only these of: {', '.join(_CHECKS)}"
    )
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        type=_check_name,
        metavar="CHECK",
        help="fail unless this check is ok; may be repeated",
    )
    parser.add_argument(
        "--timeout",
        type=terminal.seconds,
        default=30.0,
        metavar="SECONDS",
        help="fail a check that takes longer than this (default: 30)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _draw(findings: dict[str, Finding], faults: list[str]) -> Group:
    columns = Column("CHECK", no_wrap=True), Column("RESULT", no_wrap=True), Column("DETAIL", overflow="fold")
    table = Table(*columns, box=None, pad_edge=False)
    for name, finding in findings.items():
        detail = Text(terminal.printable(finding.detail))
        if finding.remedy:
            detail.append("\nTo do: ", style="bold").append(terminal.printable(finding.remedy))
        table.add_row(name, Text(finding.status, style=_STYLES.get(finding.status, "yellow")), detail)
    verdict = Text(f"Unhealthy: {', '.join(faults)}.", style="bold red") if faults else Text("Healthy.", style="green")
    return Group(table, Text(), verdict)


def run(arguments: argparse.Namespace) -> int:
    wanted = {*(arguments.checks or _CHECKS), *arguments.require}
    findings = {name: _find_out(name, arguments.timeout) for name in _CHECKS if name in wanted}
    faults = [
        name
        for name, finding in findings.items()
        if finding.status is Status.FAILED or (name in arguments.require and finding.status is not Status.OK)
    ]
    if arguments.json:
        checks = {name: finding._asdict() for name, finding in findings.items()}
        terminal.write(json.dumps({"version": 1, "healthy": not faults, "checks": checks}, indent=2))
    else:
        terminal.show(terminal.plain_console(), _draw(findings, faults))
    return 1 if faults else 0
