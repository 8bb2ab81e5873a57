"""One measurement's process, seen from outside. ``measure.py`` is the other end."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .rows import Contestant, Row

_SCRIPT = Path(__file__).with_name("measure.py")
_PACKAGE_PARENT = Path(__file__).parents[3]
_TIMEOUT_SECONDS = 180
_LOG_LINES = 25
# Senders and receivers would otherwise fight over the cores with their compute threads.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class MeasurementError(Exception):
    """A measurement gave no figure that can be trusted."""


@dataclass(frozen=True)
class Measurement:
    title: str
    process: subprocess.Popen[str]
    log: IO[str]

    def wait_until_ready(self) -> None:
        self._read_reply()

    def take(self) -> dict[str, float]:
        """Let the workload run, and return its figures once its process has gone."""
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), b"go\n")
        try:
            self.process.wait(_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise self._failure(f"did not finish in {_TIMEOUT_SECONDS} s. On a slow machine, try --quick.") from None
        finally:
            self.end()
        reply = json.loads(self._read_reply())
        if "refusal" in reply:
            raise MeasurementError(f"{self.title} was refused: {reply['refusal']}")
        return dict(reply["figures"])

    def end(self) -> None:
        """End the process, and any helper of its own that a failure left running."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def _read_reply(self) -> str:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        if not line:
            raise self._failure(f"failed with exit status {self.process.wait()}.")
        return str(line)

    def _failure(self, what: str) -> MeasurementError:
        self.log.seek(0)
        output = "".join(self.log.readlines()[-_LOG_LINES:]).rstrip()
        return MeasurementError(f"{self.title} {what}" + (f" Its last output:\n{output}" if output else ""))


@contextlib.contextmanager
def started(row: Row, contestant: Contestant, *, quick: bool, import_paths: Sequence[Path]) -> Iterator[Measurement]:
    """Start a fresh interpreter that imports what it needs and then waits to be told to measure."""
    module, function = row.workload.split(":")
    request = {
        "import_paths": [str(path) for path in (*import_paths, _PACKAGE_PARENT)],
        "transport": contestant.factory,
        "workload": f"{contestant.own_workloads or module}:{function}",
        "parameters": dict(row.parameters),
        "quick": quick,
    }
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [*contestant.launcher, sys.executable, str(_SCRIPT), json.dumps(request)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, **ONE_THREAD, "TMPDIR": scratch},
            start_new_session=True,
        ) as process,
    ):
        measurement = Measurement(f"{row.name} under {contestant.name}", process, log)
        try:
            yield measurement
        finally:
            if process.returncode is None:
                measurement.end()
