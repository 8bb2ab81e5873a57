"""The command line.

A subcommand is a module, named after the command, that offers ``SUMMARY``, ``add_arguments(parser)`` and
``run(arguments)``, which returns the exit status.
"""

import argparse
import signal
from collections.abc import Sequence

from . import bench, doctor, top

_COMMANDS = {"bench": bench, "doctor": doctor, "top": top}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="zerolink", description="Tools for zerolink_mp.")
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY))
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
