"""Running one check in a process of its own, so that a crash or a hang in a driver is a finding like any other."""

import contextlib
import enum
import math
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from ... import _memory
from ..._tensors import devices

START_METHOD = "fork" if hasattr(os, "fork") else "spawn"
"""A fork saves each check the import of torch."""


class Status(enum.StrEnum):
    OK = "ok"
    FALLBACK = "fallback"  # programs work, more slowly
    WARNING = "warning"  # some programs will not work
    ABSENT = "absent"  # there is nothing to try
    FAILED = "failed"


class Finding(NamedTuple):
    status: Status
    detail: str
    remedy: str = ""


Check = Callable[[], Finding]


def _failure(error: Exception) -> Finding:
    remedy = "Check the memory limit, ulimit -a and the security profile. ZEROLINK_DISABLE=1 avoids the pool."
    return Finding(Status.FAILED, " ".join(f"{type(error).__name__}: {error}".split()), remedy)


def _try(check: Check, answer: Connection, timeout_seconds: float) -> None:
    if START_METHOD == "fork":
        os.setpgid(0, 0)
        # If the doctor is killed, as by a container's health check, nothing else would end this process group.
        signal.signal(signal.SIGALRM, lambda number, frame: os.killpg(0, signal.SIGKILL))
        signal.alarm(math.ceil(timeout_seconds) + 1)
    try:
        torch.set_num_threads(1)
        if devices.host.has_pool:
            _memory.start_new_family()
        answer.send(check())
    except Exception as error:
        answer.send(_failure(error))


def run(check: Check, timeout_seconds: float) -> Finding:
    context: Any = multiprocessing.get_context(START_METHOD)
    try:
        answers, answer = context.Pipe(duplex=False)
        process = context.Process(target=_try, args=(check, answer, timeout_seconds))
        process.start()
    except OSError as error:
        return Finding(Status.FAILED, f"Cannot start a process: {error}.", "Raise the limits on processes and files.")
    answer.close()
    try:
        if not answers.poll(timeout_seconds):
            remedy = "If the machine is only busy, raise --timeout. Otherwise look in dmesg for the cause."
            return Finding(Status.FAILED, f"The check did not finish in {timeout_seconds:g} s.", remedy)
        finding: Finding = answers.recv()
        return finding
    except EOFError:
        process.join(timeout_seconds)
        code = process.exitcode or 0
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"ended with status {code}"
        remedy = "Look in dmesg for the out-of-memory killer, a seccomp rule or a fault in a driver."
        return Finding(Status.FAILED, f"The check's process {how}.", remedy)
    finally:
        if START_METHOD == "fork":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join(timeout_seconds)
        answers.close()
