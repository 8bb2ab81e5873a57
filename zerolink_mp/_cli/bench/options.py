"""The command-line options that shape a run."""

import argparse
from collections.abc import Sequence

from .rows import Contestant, Row
from .runner import Plan

_DEFAULT_ROUNDS = 3


def _round_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def add_selection(parser: argparse.ArgumentParser, flag: str, among: Sequence[Row] | Sequence[Contestant]) -> None:
    names = [entry.name for entry in among]
    described = f"measure only these: {', '.join(names)}"
    parser.add_argument(flag, nargs="+", choices=names, default=names, metavar="NAME", help=described)


def add_run_options(parser: argparse.ArgumentParser, rows: Sequence[Row]) -> None:
    add_selection(parser, "--rows", rows)
    parser.add_argument(
        "--rounds",
        type=_round_count,
        metavar="N",
        help=f"take medians of N rounds (default: {_DEFAULT_ROUNDS}, but 1 for slow extras and with --quick)",
    )
    parser.add_argument("--quick", action="store_true", help="short workloads, for rough figures")


def plan_from(arguments: argparse.Namespace, rows: Sequence[Row], contestants: Sequence[Contestant]) -> Plan:
    return Plan(
        rows=tuple(row for row in rows if row.name in arguments.rows),
        contestants=tuple(contestants),
        rounds=arguments.rounds or (1 if arguments.quick else _DEFAULT_ROUNDS),
        repeat_all=arguments.rounds is not None,
        quick=arguments.quick,
    )
