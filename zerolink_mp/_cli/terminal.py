"""Input and output that ``top`` and ``doctor`` share."""

import argparse
import io
import math
import os
import signal
import sys

from rich.console import Console, RenderableType


def printable(text: str) -> str:
    """Spells out whatever a terminal would obey rather than show, such as an escape or a change of direction."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def plain_console() -> Console:
    """A console that never reads a string as markup, and survives characters that the output's encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return Console(markup=False, emoji=False, highlight=False)


def show(console: Console, drawing: RenderableType) -> None:
    """Prints without the spaces that pad a table's last column, which would be noise in a file."""
    with console.capture() as captured:
        console.print(drawing)
    write("\n".join(line.rstrip(" ") for line in captured.get().splitlines()))


def write(text: str) -> None:
    """Prints, and ends quietly if the reader has gone, as `head` does."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        sys.exit(128 + signal.SIGPIPE)


def seconds(text: str) -> float:
    """An argparse type."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0.01 <= value <= 86400:
        raise argparse.ArgumentTypeError(f"must be a number of seconds from 0.01 to 86400, not {text!r}")
    return value
