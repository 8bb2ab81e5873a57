"""``run``: a program under ``install()``, with no change to its code.

This process becomes a new interpreter. So the program's arguments, ``__main__``, signals and exit status are exactly
those of ``python script.py``, and it imports torch only when it chooses to.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .._install import children

SUMMARY = "Run a Python program with our DataLoader and channels in place of the standard ones."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    program = parser.add_mutually_exclusive_group(required=True)
    program.add_argument("script", nargs="?", metavar="SCRIPT", help="a Python file. All that follows it is its own")
    program.add_argument("-m", dest="module", metavar="MODULE", help="a module, as for python -m")


def own_word_count(words: Sequence[str]) -> int:
    """How many of the words after ``run`` name the program. Argparse must not see the rest: it would drop a ``--``."""
    return 2 if words and words[0] in ("-m", "--") else 1


def _interpreter_options() -> list[str]:
    """Those of ``python -u -m zerolink_mp``. Any in the first line of the ``zerolink`` script are not the user's."""
    if getattr(sys.modules["__main__"].__spec__, "name", None) != "zerolink_mp.__main__":
        return []
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    # The last may be written apart from its -m or not, and the -m may follow other letters, as in -um.
    letters = (options.pop() if last == "zerolink_mp" else last.removesuffix("zerolink_mp")).removesuffix("m")
    return options if letters == "-" else [*options, letters]


def _remedy(word: str) -> str:
    if re.fullmatch(r"python[\d.]*", word):
        return "Leave that word out: `zerolink run` stands in its place."
    if found := shutil.which(word):
        return f"If {found!r} is a Python script, give that path."
    return "Give the path of a Python file, or -m and a module."


def run(arguments: argparse.Namespace) -> int:
    script = arguments.script
    if script is not None and script != "-" and not os.path.exists(script):
        print(f"run: there is no file {script!r}. {_remedy(script)}", file=sys.stderr)
        return 2
    if (options := _interpreter_options()) and (sys.flags.ignore_environment or sys.flags.no_site):
        print("run: -E, -I and -S would turn it off. Leave them out, or call zerolink_mp.install().", file=sys.stderr)
        return 2
    # Under `python -m`, the package may have been found only because it lies in the current folder.
    if (root := str(Path(__file__).parents[2])) == sys.path[0]:
        children.add_to_python_path(root)
    children.export()
    program = ["-m", arguments.module] if script is None else ["--", script] if script.startswith("-") else [script]
    command = [sys.executable, *options, *program, *arguments.rest]
    if sys.platform == "win32":  # its execv would end this process at once, with status 0, and quotes no argument
        signal.signal(signal.SIGINT, lambda *_: None)  # the console gives Ctrl-C to the program too
        return subprocess.call(command)
    os.execv(sys.executable, command)
