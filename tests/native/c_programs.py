"""Building and running the C programs of this folder."""

import functools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "_native"
CORE = sorted(path for path in NATIVE.rglob("*.c") if "python" not in path.relative_to(NATIVE).parts)

CC = shlex.split(os.environ.get("CC", "cc"))
STRICT = ["-std=c11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", f"-I{NATIVE}"]
PYTHON = ["-DPy_LIMITED_API=0x030B0000", "-isystem", sysconfig.get_path("include")]
DEBUG = [*STRICT, "-DZL_DEBUG", "-DZL_FAULTS", "-g1", "-pthread"]
SANITIZED = [*DEBUG, "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
THREAD_SANITIZED = [*DEBUG, "-DZL_TSAN", "-fsanitize=thread"]
WATCHDOG_S = 100


def require(tool):
    """Skips the test without the tool, except in CI, which must run everything."""
    if not shutil.which(tool):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{tool} is not installed")


def attempt(*command, cwd=None, watchdog_s=WATCHDOG_S):
    """The exit status and the output. Whatever the program has forked ends with it."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=log, stderr=log, process_group=0)
        watchdog = threading.Timer(watchdog_s, process.terminate)
        watchdog.start()
        try:
            # Not reaping it yet keeps the group's id from being reused.
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        finally:
            watchdog.cancel()
            os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        log.seek(0)
        output = log.read()
    if status == -signal.SIGTERM:
        pytest.fail(f"{command} hung, after printing:\n{output}", pytrace=False)
    return status, output


def run(*command, **options):
    """Fails the test unless the command succeeds. Returns the ``name=number`` pairs that it printed."""
    status, output = attempt(*command, **options)
    if status:
        pytest.fail(f"{shlex.join(map(str, command))} ended with status {status}:\n{output}", pytrace=False)
    print(output, end="")
    return {name: int(number) for name, number in re.findall(r"(\w+)=(\d+)", output)}


@functools.cache
def symbols(object_file, *options):
    listing = subprocess.run(["nm", "-P", *options, object_file], check=True, capture_output=True, text=True).stdout
    return [line.split()[0] for line in listing.splitlines()]


def compile_each(compiler, sources, folder):
    objects = [folder / f"{source.parent.name}-{source.stem}.o" for source in sources]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(lambda source, target: run(*compiler, "-c", source, "-o", target), sources, objects))
    return objects
