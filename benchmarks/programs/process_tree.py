"""Run a command, and measure it together with every process that descends from it."""

import contextlib
import ctypes
import os
import resource
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_LEAST_PAUSE_SECONDS = 0.05
# The kernel walks a process's page tables to report its memory, and that time is taken from the program.
_PAUSE_PER_SAMPLING_SECOND = 20
_STRAGGLER_SECONDS = 5


@dataclass(frozen=True)
class Usage:
    status: int
    wall_seconds: float
    user_seconds: float
    system_seconds: float
    peak_bytes: int


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _mapped_bytes(pid: int) -> dict[str, int]:
    lines = (line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[-1] == "kB"}


def _shared_file_bytes(pid: int) -> dict[tuple[int, int], int]:
    """By device and inode, so that a file which several processes have open counts once."""
    found = {}
    for name in os.listdir(folder := f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link := f"{folder}/{name}").startswith(("/memfd:", "/dev/shm/")):
                file = os.stat(link)
                found[file.st_dev, file.st_ino] = file.st_blocks * 512
    return found


def _memory_bytes() -> int:
    """The sum of our descendants' PSS, in which a page that several of them map counts once.

    PSS misses shared memory that nobody has mapped, such as a tensor in a queue or a cached sample. So their open
    memfds and files in /dev/shm count in full.
    """
    private, mapped_shared, files = 0, 0, {}
    for process in _descendants():
        # Only root may look at a process that is ending.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            sizes = _mapped_bytes(process.pid)
            private += sizes.get("Pss", 0) - sizes.get("Pss_Shmem", 0)
            mapped_shared += sizes.get("Pss_Shmem", 0)
            files |= _shared_file_bytes(process.pid)
    return private + max(mapped_shared, sum(files.values()))


class _MemoryWatch(threading.Thread):
    def __init__(self) -> None:
        super().__init__()
        self.done, self.peak_bytes = threading.Event(), 0

    def run(self) -> None:
        pause = _LEAST_PAUSE_SECONDS
        while not self.done.wait(pause):
            start = time.thread_time()
            self.peak_bytes = max(self.peak_bytes, _memory_bytes())
            pause = max(_LEAST_PAUSE_SECONDS, _PAUSE_PER_SAMPLING_SECOND * (time.thread_time() - start))


def _end_descendants(patience_seconds: float) -> None:
    """Waiting for a process is what adds its CPU time to ours."""
    while left := psutil.wait_procs(_descendants(), patience_seconds)[1]:
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        patience_seconds = _STRAGGLER_SECONDS


def measure(command: Sequence[str], env: Mapping[str, str], stdout: IO, stderr: IO, timeout_seconds: float) -> Usage:
    """The caller must have no other children. A command that runs out of time is killed."""
    # An orphan, such as a resource tracker, becomes our child, and so is counted too.
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    start = time.perf_counter()
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=env)
    # A wait with a timeout would poll, and be up to 50 ms late.
    watch, deadline = _MemoryWatch(), threading.Timer(timeout_seconds, process.kill)
    try:
        watch.start()
        deadline.start()
        process.wait()
        wall_seconds = time.perf_counter() - start
    finally:
        deadline.cancel()
        watch.done.set()
        _end_descendants(_STRAGGLER_SECONDS if process.returncode == 0 else 0)
    watch.join()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    user_seconds, system_seconds = after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime
    return Usage(process.returncode, wall_seconds, user_seconds, system_seconds, watch.peak_bytes)
