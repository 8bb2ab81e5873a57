"""The command line.

A subcommand is a module, named after the command, that offers ``SUMMARY``, ``add_arguments(parser)`` and
``run(arguments)``, which returns the exit status.
"""

import argparse
import signal
import sys
from collections.abc import Sequence

from . import bench, doctor, run, top

_COMMANDS = {"bench": bench, "doctor": doctor, "run": run, "top": top}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="zerolink", description="Tools for zerolink_mp.")
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY))
    words = list(sys.argv[1:] if argv is None else argv)
    ours = 1 + run.own_word_count(words[1:]) if words[:1] == ["run"] else len(words)
    arguments = parser.parse_args(words[:ours])
    arguments.rest = words[ours:]
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
