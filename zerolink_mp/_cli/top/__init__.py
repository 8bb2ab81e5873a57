"""``top``: this user's pools, seen from outside.

``sampling`` reads the pools, ``document`` turns two readings into the JSON form, and ``view`` draws that.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator

from ..._base.extension import native
from .. import terminal
from . import document, sampling, view

SUMMARY = "Show which process holds how much, what sits unread, queue depths and rates."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--once", action="store_true", help="print one report and end; the default off a terminal")
    parser.add_argument("--json", action="store_true", help="print one report as JSON")
    parser.add_argument(
        "--interval",
        type=terminal.seconds,
        default=1.0,
        metavar="SECONDS",
        help="the time between refreshes, over which rates are taken (default: 1)",
    )
    parser.add_argument("--pid", type=int, help="show only the pools that this process has open")


def _reports(interval_seconds: float, pid: int | None) -> Iterator[document.Document]:
    """A report after each interval. The first comes at once and has no rates, which need two readings."""
    before: dict[int, sampling.Reading] = {}
    while True:
        readings, unreadable = sampling.read_pools(pid)
        yield document.build(before, readings, unreadable)
        before = readings
        time.sleep(interval_seconds)


def run(arguments: argparse.Namespace) -> int:
    if native is None:
        print(
            "top: cannot read pools without zerolink_mp's C extension, which needs Linux. "
            "If ZEROLINK_DISABLE is set, unset it for this command.",
            file=sys.stderr,
        )
        return 1
    console = terminal.plain_console()
    reports = _reports(arguments.interval, arguments.pid)
    if not (arguments.once or arguments.json) and sys.stdout.isatty() and not console.is_dumb_terminal:
        view.show_live(console, reports)
        return 0
    report = next(reports)
    if report["pools"]:
        report = next(reports)
    if arguments.json:
        terminal.write(json.dumps(report, indent=2))
    else:
        terminal.show(console, view.draw(report))
    return 0
