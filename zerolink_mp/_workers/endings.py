"""Collecting a worker that has ended, and saying how it did."""

from __future__ import annotations

import os
import signal
import time
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from .._memory import machine

_EXIT_SECONDS = 1
_REAPED_SECONDS = 0.02  # for another thread that has collected an exit code to store it


class Death(NamedTuple):
    pid: int | None
    exitcode: int | None
    account: str
    """Such as "worker process 12 exited with code 1"."""


class Endings:
    """Made before the workers start, so that it can tell which kills by the OOM killer are new."""

    def __init__(self) -> None:
        self._oom_kills = machine.oom_kills()

    def describe(self, exitcode: int | None) -> str:
        if exitcode is None:
            return "ended"
        if exitcode >= 0:
            return f"exited with code {exitcode}"
        name = {int(known): known.name for known in signal.Signals}.get(-exitcode, f"signal {-exitcode}")
        if exitcode == -signal.SIGKILL and machine.oom_kills() > self._oom_kills:
            self._oom_kills += 1
            return (
                f"was killed by {name} (the cgroup reports a kill by the OOM killer: use fewer workers or more memory)"
            )
        return f"was killed by {name}"


def collect(process: BaseProcess) -> None:
    """For a process whose descriptors have closed."""
    if not _has_exited(process):  # a task has closed them all, or has run another program
        process.kill()
        _has_exited(process)
    process.join(0)  # so that multiprocessing forgets it


def _has_exited(process: BaseProcess) -> bool:
    """A process closes its descriptors a moment before its exit code can be had. join() could wait for good."""
    deadline, pause = time.monotonic() + _EXIT_SECONDS, 0.0001
    while process.exitcode is None and time.monotonic() < deadline:
        time.sleep(pause)
        pause *= 2
        if pause > _REAPED_SECONDS and _is_reaped(process):
            return True
    return process.exitcode is not None


def _is_reaped(process: BaseProcess) -> bool:
    """No exit code ever comes in a program that ignores SIGCHLD, or that waits for all its children itself."""
    return not os.path.exists(f"/proc/{process.pid}") and bool(connection.wait([process.sentinel], 0))
