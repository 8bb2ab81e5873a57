"""The command line.

A subcommand is a module, named after the command, that offers ``SUMMARY``, ``add_arguments(parser)`` and
``run(arguments)``, which returns the exit status.
"""

import argparse
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from . import run


def _commands(only_run: bool) -> dict[str, ModuleType]:
    """The others import torch, which `run` leaves to its program."""
    if only_run:
        return {"run": run}
    from . import bench, doctor, top

    return {"bench": bench, "doctor": doctor, "run": run, "top": top}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="zerolink", description="Tools for zerolink_mp.")
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    words = list(sys.argv[1:] if argv is None else argv)
    commands = _commands(is_run := words[:1] == ["run"])
    for name, command in commands.items():
        command.add_arguments(subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY))
    ours = 1 + run.own_word_count(words[1:]) if is_run else len(words)
    arguments = parser.parse_args(words[:ours])
    arguments.rest = words[ours:]
    try:
        return int(commands[arguments.command].run(arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
