"""What several of these tests do to a pool, and how they run the command line."""

import contextlib
import io
import os
import signal

import psutil
from support import mp, wait_until

from zerolink_mp._cli import main


def command(*arguments):
    """The exit status and the output of a command, run in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(list(map(str, arguments)))
    return status, output.getvalue()


def _stay_in_the_lock(ready):
    blocks = [mp._memory.native.allocate(64, mp._memory.lib.ZL_DATA) for _ in range(20_000)]
    ready.send(len(blocks))
    while True:
        mp._memory.check()


def start_stopped_locker():
    """Starts a process that is nearly always inside the pool's lock, and stops it."""
    ours, theirs = mp.Pipe()
    process = mp.get_context("fork").Process(target=_stay_in_the_lock, args=(theirs,))
    process.start()
    ours.recv()
    watched = psutil.Process(process.pid)
    started = sum(watched.cpu_times()[:2])
    wait_until(lambda: sum(watched.cpu_times()[:2]) > started + 0.015)
    os.kill(process.pid, signal.SIGSTOP)
    wait_until(lambda: watched.status() == psutil.STATUS_STOPPED)
    return process


def counter(number):
    return mp._memory.home().figures().counters[number]


def repairs():
    return counter(mp._memory.lib.ZL_REPAIRS)


def kill_inside_the_lock():
    before = repairs()
    while repairs() == before:
        process = start_stopped_locker()
        process.kill()
        process.join()
