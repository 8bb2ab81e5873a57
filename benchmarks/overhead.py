"""What the counters and the idle profiler cost a 4 KiB transfer.

    python benchmarks/overhead.py

It compiles the extension twice, once as it ships and once with ZL_OBSERVED=0, which removes the counters and the trace
points. A transfer is a put and a get in one process. That is the shortest there is, with no wake-up and no cache line
changing cores, so the cost is a larger share of it than of any other.

The difference is far smaller than the drift of a machine. So the processes of a round share one core and take short
turns on it, and each round has new processes, since their layout in memory matters too. A second process on the bare
build is the control: it shows what this method finds where there is nothing to find. Times are CPU times,
which leave out other programs' turns; these transfers never sleep.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table

ROOT = Path(__file__).parents[1]
BUDGET = 0.03
ITEMS = 1024
TRANSFERS_PER_TURN = 100
WORKLOADS = {"new": "New tensor, copied", "pooled": "Pooled tensor, no copy"}
# For each contestant: the value of ZL_OBSERVED in its build, and whether a profile runs.
CONTESTANTS = {"bare": (0, False), "control": (0, False), "shipped": (1, False), "profiling": (1, True)}
LABELS = {"control": "bare again (control)", "shipped": "as shipped", "profiling": "profiler on"}


def build(folder: Path, observed: int) -> Path:
    """A copy of the package, with an extension of its own."""
    package = folder / str(observed)
    shutil.copytree(ROOT / "zerolink_mp", package / "zerolink_mp", ignore=shutil.ignore_patterns("*.so"))
    command = [sys.executable, "setup.py", "build_ext", "-b", str(package), "-t", str(folder / f"objects{observed}")]
    flags = {"CPPFLAGS": f"{os.environ.get('CPPFLAGS', '')} -DZL_OBSERVED={observed}"}
    result = subprocess.run(command, cwd=ROOT, env=os.environ | flags, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"cannot build the extension. It needs a C compiler, setuptools and cffi:\n{result.stderr}")
    return package


def transfers(mp: Any) -> dict[str, Callable[[], None]]:
    queue, pooled = mp.Queue(), mp.empty(ITEMS)
    put, get, empty = queue.put, queue.get, torch.empty

    def send_new() -> None:
        for _ in range(TRANSFERS_PER_TURN):
            put(empty(ITEMS))
            get()

    def send_pooled() -> None:
        for _ in range(TRANSFERS_PER_TURN):
            put(pooled)
            get()

    return {"new": send_new, "pooled": send_pooled}


def serve(package: Path, observed: int, profiling: bool, orders: Connection) -> None:
    sys.path.insert(0, str(package))
    import zerolink_mp as mp
    from zerolink_mp import _memory, profiler

    if not _memory.family.exists() or not Path(_memory.native.__file__).is_relative_to(package):
        sys.exit(f"the build in {package} is not in use. Unset ZEROLINK_DISABLE.")
    turns = transfers(mp)
    with profiler.profile() as trial:
        turns["new"]()
    counted, traced = any(_memory.home().figures().counters), "copy" in trial.report()
    if not counted == traced == bool(observed):
        sys.exit(f"with ZL_OBSERVED={observed}, counting is {counted} and tracing is {traced}")
    with profiler.profile() if profiling else contextlib.nullcontext():
        orders.send(None)
        while workload := orders.recv():
            turns[workload]()  # the caches are another process's
            start_ns = time.thread_time_ns()
            turns[workload]()
            orders.send((time.thread_time_ns() - start_ns) / TRANSFERS_PER_TURN)


@contextlib.contextmanager
def contestant(packages: list[Path], name: str) -> Iterator[Connection]:
    observed, profiling = CONTESTANTS[name]
    ours, theirs = multiprocessing.Pipe()
    arguments = (packages[observed], observed, profiling, theirs)
    process = multiprocessing.get_context("fork").Process(target=serve, args=arguments)
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    except EOFError:
        sys.exit("a measuring process failed")
    finally:
        process.kill()
        process.join()


def run_round(packages: list[Path], turns: int) -> dict[tuple[str, str], tuple[float, float]]:
    """For each workload and contestant: its median nanoseconds, and its median ratio to the bare turn beside it."""
    results = {}
    with contextlib.ExitStack() as stack:
        names = random.sample(list(CONTESTANTS), len(CONTESTANTS))
        players = {name: stack.enter_context(contestant(packages, name)) for name in names}
        for workload in WORKLOADS:
            times: dict[str, list[float]] = {name: [] for name in names}
            for _ in range(turns):
                for name in random.sample(names, len(names)):
                    players[name].send(workload)
                    times[name].append(players[name].recv())
            for name in names:
                ratios = [own / bare for own, bare in zip(times[name], times["bare"], strict=True)]
                results[workload, name] = statistics.median(times[name]), statistics.median(ratios)
    return results


def mean_and_bounds(values: list[float]) -> tuple[float, float, float]:
    """The mean, and its 95% interval by the bootstrap."""
    means = sorted(statistics.fmean(random.choices(values, k=len(values))) for _ in range(2000))
    return statistics.fmean(values), means[50], means[-51]


def report(rounds: list[dict[tuple[str, str], tuple[float, float]]]) -> bool:
    """Prints the figures, and says whether the budget is shown to hold."""
    numbers = [Column(heading, justify="right") for heading in ("Time", "Over bare", "95% interval")]
    table = Table("4 KiB put and get", *numbers, box=None, pad_edge=False)
    within_budget = True
    for workload, title in WORKLOADS.items():
        time_ns = {name: statistics.median(one[workload, name][0] for one in rounds) for name in CONTESTANTS}
        table.add_row(f"{title}: bare", f"{time_ns['bare']:,.0f} ns")
        for name, label in LABELS.items():
            mean, low, high = mean_and_bounds([one[workload, name][1] - 1 for one in rounds])
            table.add_row(f"  {label}", f"{time_ns[name]:,.0f} ns", f"{mean:+.1%}", f"{low:+.1%} to {high:+.1%}")
            within_budget &= name != "shipped" or high < BUDGET
    Console().print(table)
    verdict = "is under" if within_budget else "is not shown to be under"
    print(
        f"\nWith the profiler off, the cost {verdict} {BUDGET:.0%} ({len(rounds)} rounds, torch {torch.__version__})."
    )
    return within_budget


def main() -> int:
    parser = argparse.ArgumentParser(description="What the counters and the idle profiler cost a 4 KiB transfer.")
    parser.add_argument("--rounds", type=int, default=30, help="sets of new processes (default: 30)")
    parser.add_argument("--turns", type=int, default=60, help="turns of each process in a round (default: 60)")
    arguments = parser.parse_args()
    if arguments.rounds < 5 or arguments.turns < 1:
        parser.error("an interval needs at least 5 rounds of at least 1 turn")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        packages = [build(Path(folder), observed) for observed in (0, 1)]
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        rounds = [run_round(packages, arguments.turns) for _ in range(arguments.rounds)]
    return 0 if report(rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
