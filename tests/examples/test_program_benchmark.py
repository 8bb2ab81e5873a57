"""The benchmark of whole programs: that it runs, that it refuses unfair figures, and that it counts a whole tree."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks" / "programs"
MIB = 1 << 20
POOL_ON = {"is_on": True, "fallbacks": {}}

pytestmark = pytest.mark.timeout(900)


def benchmark(output, *arguments, **variables):
    command = [sys.executable, FOLDER / "run.py", "--quick", "--output", output, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def figures(output):
    results = json.loads((output / "programs.json").read_text())["results"]
    return {(result["row"], result["figure"]): result["medians"] for result in results}


def test_a_program_is_measured_on_both_sides(tmp_path):
    run = benchmark(tmp_path, "--rows", "audio")
    assert run.returncode == 0, run.stderr
    found = figures(tmp_path)
    for side in ("torch", "zerolink_mp"):
        assert 0 < found["audio", "work"][side] < found["audio", "wall"][side]
        assert found["audio", "system"][side] < found["audio", "cpu"][side]
        assert found["audio", "memory"][side] > 20 * MIB
        assert f"| {side} |" in run.stdout
    assert (tmp_path / "programs.md").read_text(encoding="utf-8").strip() == run.stdout.strip()


@pytest.mark.slow
def test_every_program_runs_and_agrees_with_torch(tmp_path):
    run = benchmark(tmp_path)
    assert run.returncode == 0, run.stderr
    found = figures(tmp_path)
    assert {row for row, _ in found} == {"images", "text", "audio", "atari", "atari-pipes", "service", "actors"}
    assert found["images", "later_epoch"].keys() == {"torch", "zerolink_mp", "zerolink_mp, cached"}


@pytest.mark.slow
def test_a_run_with_the_pool_off_is_refused(tmp_path):
    run = benchmark(tmp_path, "--rows", "audio", ZEROLINK_DISABLE="1")
    assert run.returncode == 1 and "audio under zerolink_mp ran without the pool" in run.stderr


@pytest.mark.parametrize(
    ("side", "result", "pool", "complaint"),
    [
        ("torch", [1, 2], POOL_ON, "imported zerolink_mp"),
        ("zerolink_mp", [1, 2], None, "without the pool"),
        ("zerolink_mp", [1, 2], POOL_ON | {"fallbacks": {"torch_loader": 1}}, "torch_loader"),
        ("zerolink_mp", [1, 2.000001], POOL_ON, "gave 2.000001 as number 1, and 2 under torch"),
        ("zerolink_mp", [1, float("nan")], POOL_ON, "gave nan"),
        ("zerolink_mp", [1], POOL_ON, "gave 1 numbers, and 2 under torch"),
    ],
)
def test_an_unfair_or_wrong_run_is_refused(monkeypatch, side, result, pool, complaint):
    monkeypatch.syspath_prepend(FOLDER)
    from catalogue import CONTESTANTS, PROGRAMS
    from trials import MeasurementError, Trials

    sides, trials = {side.name: side for side in CONTESTANTS}, Trials(PROGRAMS[0], [])
    trials.check(sides["torch"], {"result": [1, 2], "pool": None})
    trials.check(sides["zerolink_mp"], {"result": [1, 2], "pool": POOL_ON})
    with pytest.raises(MeasurementError, match=complaint):
        trials.check(sides[side], {"result": result, "pool": pool})


ORPHAN = """
import os, time
if os.fork() == 0:
    while time.process_time() < 0.3:
        pass
"""
SHARING = """
import os, time
inherited = b"x" * (256 << 20)
unmapped = os.memfd_create("unmapped")
os.write(unmapped, inherited)
os.fork()
os.fork()
time.sleep(3)
"""


def usage_of(program):
    """From a process of its own, since measuring adopts and ends all the caller's descendants."""
    script = (
        "import json, os, sys, process_tree\n"
        "print(json.dumps(vars(process_tree.measure([sys.executable, '-c', sys.argv[1]], os.environ, None, None, 60))))"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", script, program], cwd=FOLDER))


def test_an_orphans_cpu_time_is_counted():
    usage = usage_of(ORPHAN)
    assert usage["user_seconds"] + usage["system_seconds"] >= 0.29


@pytest.mark.slow
def test_inherited_memory_counts_once_and_unmapped_shared_memory_counts():
    assert 500 * MIB < usage_of(SHARING)["peak_bytes"] < 600 * MIB
