"""The C core, built for aarch64 and run under QEMU, with the kernel's pages at 4 and at 64 KiB.

This shows faults of alignment, of types and of page size. It cannot show one of memory order: QEMU keeps that of its
host, and x86 reorders very little. emulated_kernel.c stands in for the system calls that QEMU lacks.
"""

import functools
import sys

import pytest
import test_c_kill_points
import test_c_sync_kill_points
import test_c_topic_kill_points
from c_programs import CORE, DEBUG, HERE, attempt, compile_each, require, run

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
WRAPPED = ["madvise", "mmap", "munmap", "prctl", "pthread_mutex_timedlock", "pthread_mutex_trylock", "waitpid"]
AS_SUBREAPER = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); os.execvp(sys.argv[1], sys.argv[1:])"
SMALL, LARGE = 4096, 65536

QUICK = [
    "stress 3 300 10",
    "kill_points claim once",
    "sync_kill_points inherit",
    "topic_kill_points take-over",
    "busy_lock never-waits",
    "busy_lock fork",
    "hard_limits bytes",
    "slab_packing exact-holes",
]
ALL = [
    "stress 1 8000 0",
    "stress 4 500 200",
    *(f"kill_points {scenario} once" for scenario in test_c_kill_points.SCENARIOS),
    *(f"sync_kill_points {scenario}" for scenario in test_c_sync_kill_points.STEPS),
    *(f"topic_kill_points {scenario}" for scenario in test_c_topic_kill_points.STEPS),
]
# Each fork makes QEMU translate the child's code again, so the slow cases run with one size of page.
CASES = [(command, page_bytes) for command in QUICK for page_bytes in (SMALL, LARGE)] + [
    pytest.param(command, LARGE if command.startswith(("stress", "kill")) else SMALL, marks=pytest.mark.slow)
    for command in ALL
    if command not in QUICK
]


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """Builds a program, and gives the command that runs it. The core is optimised as it is for users."""
    require(COMPILER)
    require(EMULATOR)
    folder = tmp_path_factory.mktemp("arm")
    objects = compile_each([COMPILER, *DEBUG, "-O2"], [*CORE, HERE / "harness.c", HERE / "emulated_kernel.c"], folder)

    @functools.cache
    def build(name):
        wraps = (f"-Wl,--wrap={call}" for call in WRAPPED)
        run(COMPILER, *DEBUG, "-static", *wraps, HERE / f"{name}.c", *objects, "-o", folder / name)
        return folder / name

    def command(line, page_bytes):
        name, *arguments = line.split()
        return sys.executable, "-I", "-S", "-c", AS_SUBREAPER, EMULATOR, "-p", page_bytes, build(name), *arguments

    return command


@pytest.mark.parametrize(("command", "page_bytes"), CASES)
def test_program_passes(emulated, command, page_bytes):
    figures = run(*emulated(command, page_bytes))
    assert figures.get("deaths") != 0
    if figures["page_bytes"] != page_bytes:
        pytest.skip("this QEMU cannot change the size of a page")


def test_the_same_deaths_break_a_pool_that_does_not_roll_back(emulated):
    status, output = attempt(*emulated("kill_points claim without-rollback", SMALL))
    assert status == 1
    assert "broken invariant" in output
