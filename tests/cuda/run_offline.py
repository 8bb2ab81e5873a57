"""Run this folder's tests and the benchmark on a machine that has torch, NumPy and a C compiler, but no package index.

On a machine that has an index, fill a folder with wheels for the other machine's Python and processor:

    python tests/cuda/run_offline.py fetch WHEELS --python-version 3.12

Take that folder and this checkout across, and there:

    python tests/cuda/run_offline.py all WHEELS --out RESULTS

Within eight minutes that runs doctor, the tests with the most telling first, the benchmark against torch's CUDA IPC and
the send of a model. Each has a watchdog. Time that is left goes to the tests that had no turn, to a second try of each
failure by itself, and to more rounds of the benchmark. RESULTS gets results.jsonl and log.txt as the run goes, and
summary.txt at its end. For one part only, with no watchdog:

    python tests/cuda/run_offline.py test WHEELS [pytest's arguments]
    python tests/cuda/run_offline.py bench WHEELS [the bench command's arguments]

The tier is gpu, or sim with ZEROLINK_TEST_CUDA=sim. Everything is unpacked and built in a temporary folder, so neither
the interpreter's packages nor the checkout change.
"""

import argparse
import contextlib
import json
import os
import platform
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import lane
import verdict
import watchdog
from standins import build

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCES = ("_native", "zerolink_mp", "tests", "setup.py", "pyproject.toml", "README.md", "LICENSE")
# These are fetched without dependencies, so all are listed. Pytest is among them so that a rehearsal has the same one.
# cuda-bindings is left out, because a CUDA build of torch installs it.
BUILD = ("setuptools>=77", "cffi>=1.17", "pycparser")
RUN = ("psutil>=5.9", "rich>=13", "markdown-it-py", "mdurl", "pygments")
TEST = ("pytest>=8", "iniconfig", "packaging", "pluggy", "pytest-forked", "pytest-timeout", "py")
TEST += ("hypothesis", "sortedcontainers")

BUILD_COMMAND = ["setup.py", "--quiet", "build_ext", "--inplace"]
MEMORY_TESTS = ("test_storm.py", "test_deaths.py", "test_stopped_owner.py", "locker/test_locker.py")
TEST_PATHS = ("tests/cuda", "tests/channels", "tests/workers", *(f"tests/memory/{name}" for name in MEMORY_TESTS))
# Of the host's tests, only those in which processes are killed or stopped. They have seldom met many cores.
TESTS = [*TEST_PATHS, "-k", "cuda or kill or dead or death or die or storm or stopped"]
# The rest of the time is kept for the measurements, which need the GPU to themselves.
TESTS_SHARE = 0.55
CLEARING_UP_S = 15


def fetch(wheels, python_version, machine):
    platforms = [f"--platform={tag}_{machine}" for tag in ("manylinux_2_28", "manylinux_2_17", "manylinux2014")]
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={python_version}", f"--dest={wheels}", *platforms]
    return subprocess.call([sys.executable, "-m", "pip", "download", *options, *BUILD, *RUN, *TEST])


@contextlib.contextmanager
def unpacked(wheels):
    """Yields a copy of the checkout, the environment to run it in, and what a program needs beyond that on its tier."""
    with tempfile.TemporaryDirectory(prefix="zerolink-offline-") as scratch:
        packages, copy = Path(scratch, "packages"), Path(scratch, "checkout")
        for file in wheels.glob("*.whl"):
            with zipfile.ZipFile(file) as wheel:
                wheel.extractall(packages)
        for source in (CHECKOUT / name for name in SOURCES):
            if source.is_dir():
                shutil.copytree(source, copy / source.name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
            else:
                shutil.copy(source, copy)
        paths = filter(None, [str(copy), str(packages), os.environ.get("PYTHONPATH")])
        environment = {"ZEROLINK_TEST_CUDA": "gpu", **os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        # Torch may be installed without its bytecode, and each process would then compile it again.
        environment |= {"PYTHONPYCACHEPREFIX": str(Path(scratch, "bytecode")), "PYTHONDONTWRITEBYTECODE": ""}
        environment["OMP_NUM_THREADS"] = "1"  # or each lane would start a thread for every core
        for_programs = {}
        if environment["ZEROLINK_TEST_CUDA"] != "gpu":
            for_programs = build.environment(build.build(scratch), scratch, runtime=True)
            for_programs["CUDA_STANDIN_SKIP_KERNELS"] = "1"  # the benchmark's only kernel just takes time
        yield copy, environment, for_programs


def run_one_part(wheels, action, rest):
    with unpacked(wheels) as (copy, environment, for_programs):
        if status := subprocess.call([sys.executable, *BUILD_COMMAND], cwd=copy, env=environment):
            return status
        if action == "test":
            return subprocess.call([sys.executable, "-m", "pytest", "tests/cuda", *rest], cwd=copy, env=environment)
        command = [sys.executable, "-m", "zerolink_mp", "bench", "--device", "cuda", *rest]
        return subprocess.call(command, cwd=copy, env=environment | for_programs)


class Measurements:
    """Each round of each row is a command, so a crash of torch's loses only that one."""

    def __init__(self, run, limit_s, until_s, variables):
        self.rounds, self.model = {row: [] for row in verdict.ROWS}, ""
        self._run, self._limit_s, self._until_s, self._variables = run, limit_s, until_s, variables

    def _take(self, name, command):
        return self._run.command(name, command, self._limit_s, self._until_s, self._variables)

    def bench(self, rows, number):
        for row in rows:
            has_hung = self._run.outcomes.get(f"bench {row}, round 1") == ["hung"]
            if number > 1 and (has_hung or self._run.elapsed_s >= self._until_s):
                continue
            command = ["-m", "zerolink_mp", "bench", "--json", "--rounds", "1", "--rows", row]
            if output := self._take(f"bench {row}, round {number}", command):
                self.rounds[row].append(json.loads(output)["results"][0]["medians"])

    def send_model(self):
        self.model = self._take("model", ["tests/cuda/model_send.py"]) or ""


def follow_the_plan(run, measurements, for_programs, lanes, limit_s, budget_s):
    """What has had no turn comes before any second try, so that a lack of time costs only the second tries."""
    until_s, first_rows, other_rows = budget_s - CLEARING_UP_S, verdict.TARGET_ROWS, verdict.ROWS[2:]
    with run.meanwhile(["-c", "import pytest, torch, torch._dynamo"]):  # reads them from disk, and writes the bytecode
        if run.command("build", BUILD_COMMAND, until_s, until_s) is None:
            return
    run.command("doctor", ["-m", "zerolink_mp", "doctor"], 2 * limit_s, until_s, for_programs)
    run.pytest(TESTS, lanes, limit_s, TESTS_SHARE * budget_s)
    measurements.bench(first_rows, 1)
    measurements.send_model()
    run.pytest(TESTS, 1, limit_s, until_s, only=[test for test in run.not_run() if lane.ALONE in test])
    measurements.bench(other_rows, 1)
    run.pytest(TESTS, lanes, limit_s, until_s, only=run.not_run() if run.tests else None)
    measurements.bench(first_rows, 2)
    run.pytest(TESTS, 1, limit_s, until_s, only=run.failed())
    measurements.bench(first_rows, 3)
    for number in (2, 3):
        measurements.bench(other_rows, number)


def run_all(wheels, out, budget_s, limit_s, lanes):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the watchdog gets the stacks of a hang with SIGABRT
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with unpacked(wheels) as (copy, environment, for_programs):
        run = watchdog.Run(out, copy, environment)
        measurements = Measurements(run, 2 * limit_s, budget_s - CLEARING_UP_S, for_programs)
        try:
            follow_the_plan(run, measurements, for_programs, lanes, limit_s, budget_s)
        finally:
            where = (
                "on hardware" if environment["ZEROLINK_TEST_CUDA"] == "gpu" else "on the stand-ins, and not on a GPU"
            )
            lines = verdict.summary(run, measurements.rounds, measurements.model)
            text = "\n".join([*lines, f"It took {run.elapsed_s:.0f} s, {where}."])
            (out / "summary.txt").write_text("\n".join([*(f"not run: {test}" for test in run.not_run()), text, ""]))
            print(f"\n{text}\nThe details are in {out}.")
    return 0 if run.tests and not (run.not_run() or verdict.faults(run)) else 1


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError
    return number


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.allow_abbrev = False  # or pytest's --l... and --m... would be taken for these
    parser.add_argument("action", choices=("fetch", "all", "test", "bench"))
    parser.add_argument("wheels", type=Path)
    parser.add_argument("--python-version", default="{}.{}".format(*sys.version_info), help="for fetch")
    parser.add_argument("--machine", default=platform.machine(), help="for fetch: x86_64 or aarch64")
    parser.add_argument("--out", type=Path, help="for all: the folder for the results")
    parser.add_argument("--seconds", type=positive, default=480, help="for all: the limit of the whole run (480)")
    parser.add_argument("--watchdog", type=positive, default=45, help="for all: the limit of one test, in seconds (45)")
    lanes = min(8, len(os.sched_getaffinity(0)))
    parser.add_argument("--lanes", type=positive, default=lanes, help=f"for all: how many tests run at once ({lanes})")
    options, rest = parser.parse_known_args()
    if rest and options.action in ("fetch", "all"):
        parser.error(f"{options.action} does not take {' '.join(rest)}")
    if options.action == "fetch":
        return fetch(options.wheels, options.python_version, options.machine)
    if not any(options.wheels.glob("*.whl")):
        return f"There are no wheels in {options.wheels}. Fill it with: {Path(__file__).name} fetch {options.wheels}"
    if options.action != "all":
        return run_one_part(options.wheels, options.action, rest)
    if options.out is None:
        parser.error("all needs --out, a folder for the results")
    return run_all(options.wheels, options.out, options.seconds, options.watchdog, options.lanes)


if __name__ == "__main__":
    sys.exit(main())
