"""Run this folder's tests and the benchmark on a machine that has torch, pytest and a C compiler, but no package index.

On a machine that has an index, fill a folder with wheels for the other machine's Python and processor:

    python tests/cuda/run_offline.py fetch WHEELS --python-version 3.12

Take that folder and this checkout across, and there:

    python tests/cuda/run_offline.py all WHEELS --out RESULTS

Within eight minutes that runs doctor, the tests with the most telling first, the benchmark against torch's CUDA IPC and
the send of a model. Each has a watchdog. Time that is left goes to the tests that had no turn, and then to a second try
of each failure by itself. RESULTS gets results.jsonl and log.txt as the run goes, and summary.txt at its end. For one
part only, with no watchdog:

    python tests/cuda/run_offline.py test WHEELS [pytest's arguments]
    python tests/cuda/run_offline.py bench WHEELS [the bench command's arguments]

The tier is gpu, or sim with ZEROLINK_TEST_CUDA=sim. Everything is unpacked and built in a temporary folder, so neither
the interpreter's packages nor the checkout change.
"""

import argparse
import collections
import contextlib
import json
import os
import platform
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import watchdog
from standins import build

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCES = ("_native", "zerolink_mp", "tests", "setup.py", "pyproject.toml", "README.md", "LICENSE")
# These are fetched without dependencies, so all are listed: pytest's plugins would otherwise bring a second pytest.
# cuda-bindings is left out, because a CUDA build of torch installs it.
BUILD = ("setuptools>=77", "cffi>=1.17", "pycparser")
RUN = ("psutil>=5.9", "rich>=13", "markdown-it-py", "mdurl", "pygments", "pytest-forked", "pytest-timeout", "py")

BUILD_COMMAND = ["setup.py", "--quiet", "build_ext", "--inplace"]
TESTS = ["tests/cuda", *(f"tests/memory/test_{name}.py" for name in ("storm", "deaths", "stopped_owner"))]
BENCH_ROWS, BENCH_ROUNDS = ("cuda-sync", "cuda-vmm"), 3
TARGET_SPEEDUP = 10
# The rest of the time is kept for the measurements, which need the GPU to themselves.
TESTS_SHARE = 0.62
CLEARING_UP_S = 8


def fetch(wheels, python_version, machine):
    platforms = [f"--platform={tag}_{machine}" for tag in ("manylinux_2_28", "manylinux_2_17", "manylinux2014")]
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={python_version}", f"--dest={wheels}", *platforms]
    return subprocess.call([sys.executable, "-m", "pip", "download", *options, *BUILD, *RUN])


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
        on_gpu = environment["ZEROLINK_TEST_CUDA"] == "gpu"
        yield copy, environment, {} if on_gpu else build.environment(build.build(scratch), scratch, runtime=True)


def run_one_part(wheels, action, rest):
    with unpacked(wheels) as (copy, environment, for_programs):
        if status := subprocess.call([sys.executable, *BUILD_COMMAND], cwd=copy, env=environment):
            return status
        if action == "test":
            return subprocess.call([sys.executable, "-m", "pytest", "tests/cuda", *rest], cwd=copy, env=environment)
        command = [sys.executable, "-m", "zerolink_mp", "bench", "--device", "cuda", *rest]
        return subprocess.call(command, cwd=copy, env=environment | for_programs)


def measure(run, limit_s, until_s, variables):
    """Returns lines for the summary. Each round of each row is a command, so a crash of torch's loses only that one."""
    rounds, model = {row: [] for row in BENCH_ROWS}, None
    for number in range(BENCH_ROUNDS):
        for row, medians in rounds.items():
            if run.outcomes.get(f"bench {row}, round 1") == ["hung"]:
                continue
            command = ["-m", "zerolink_mp", "bench", "--json", "--rounds", "1", "--rows", row]
            if output := run.command(f"bench {row}, round {number + 1}", command, limit_s, until_s, variables):
                medians.append(json.loads(output)["results"][0]["medians"])
        if number == 0:
            model = run.command("model", ["tests/cuda/model_send.py"], limit_s, until_s, variables)
    return [
        *(compare(row, medians) for row, medians in rounds.items() if medians),
        *([model.rstrip()] if model else []),
    ]


def compare(row, rounds):
    theirs, ours = (statistics.median(each[name] for each in rounds) for name in ("torch", "zerolink_mp"))
    return (
        f"{row}: torch {theirs * 1e6:.0f} us a tensor, zerolink_mp {ours * 1e6:.0f} us, {theirs / ours:.1f}x "
        f"(the target is {TARGET_SPEEDUP}x; medians of {len(rounds)} rounds)"
    )


def summary(run, tier, figures):
    counts = collections.Counter(run.outcomes.get(test, ["not run"])[0] for test in run.tests)
    faults = {name: outcomes for name, outcomes in run.outcomes.items() if outcomes[0] not in watchdog.GOOD}
    return [
        *(f"{', then alone '.join(outcomes)}: {name}" for name, outcomes in faults.items()),
        *figures,
        "Tests: " + (", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "none were collected"),
        f"It took {run.elapsed_s:.0f} s, "
        + ("on hardware." if tier == "gpu" else "on the stand-ins, and not on a GPU."),
    ]


def run_all(wheels, out, budget_s, limit_s, lanes):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the watchdog gets the stacks of a hang with SIGABRT
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with unpacked(wheels) as (copy, environment, for_programs):
        run, figures, until_s = watchdog.Run(out, copy, environment), [], budget_s - CLEARING_UP_S
        try:
            if run.command("build", BUILD_COMMAND, until_s, until_s) is not None:
                run.command("doctor", ["-m", "zerolink_mp", "doctor"], 2 * limit_s, until_s, for_programs)
                run.pytest(TESTS, lanes, limit_s, TESTS_SHARE * budget_s)
                figures = measure(run, 2 * limit_s, until_s, for_programs)
                run.pytest(TESTS, lanes, limit_s, until_s, only=run.not_run() if run.tests else None)
                failed = [test for test in run.tests if run.outcomes.get(test, ["passed"])[0] not in watchdog.GOOD]
                run.pytest(TESTS, 1, limit_s, until_s, only=failed)
        finally:
            text = "\n".join(summary(run, environment["ZEROLINK_TEST_CUDA"], figures))
            (out / "summary.txt").write_text("\n".join([*(f"not run: {test}" for test in run.not_run()), text, ""]))
            print(f"\n{text}\nThe details are in {out}.")
    is_sound = all(outcomes[0] in watchdog.GOOD for outcomes in run.outcomes.values())
    return 0 if is_sound and run.tests and not run.not_run() else 1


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
    lanes = min(6, len(os.sched_getaffinity(0)))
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
