"""The machinery of run_offline.py, over tests that really hang and crash."""

import json
import os
import textwrap
from pathlib import Path

import lane
import pytest
import run_offline
import verdict
import watchdog
from support import is_running, wait_until

from zerolink_mp._cli.bench.rows import CUDA_ROWS

pytestmark = pytest.mark.tiers("driver")

FAULTS = """
    import ctypes, os, pathlib, signal, subprocess
    import pytest

    def test_first():
        pass

    @pytest.mark.forked
    def test_stuck_in_c_with_the_gil():
        stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
        pathlib.Path("pids").write_text(f"{os.getpid()} {stray.pid}")
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.PyDLL(None).pause()

    def test_kills_pytest():
        os.kill(os.getpid(), signal.SIGKILL)

    def test_fails():
        assert 1 == 2, "the reason"

    def test_skips():
        pytest.skip("no need")

    def test_last_sees_the_earlier_results_on_disk():
        assert "test_kills_pytest" in pathlib.Path("out/results.jsonl").read_text()

    def test_memory_outlives_its_killed_exporter():
        pass
"""


@pytest.fixture
def run(tmp_path):
    return watchdog.Run(tmp_path / "out", tmp_path, dict(os.environ))


def results(tmp_path):
    entries = map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())
    return {entry["name"].rpartition("::test_")[2]: entry for entry in entries}


def test_a_hang_a_crash_and_a_broken_file_cost_only_their_own_results(run, tmp_path):
    (tmp_path / "test_faults.py").write_text(textwrap.dedent(FAULTS))
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    run.pytest(["."], lanes=1, limit_s=4, until_s=80)
    found = results(tmp_path)
    assert [(name, entry["outcome"]) for name, entry in found.items()] == [
        ("test_broken.py", "failed"),
        ("memory_outlives_its_killed_exporter", "passed"),
        ("first", "passed"),
        ("stuck_in_c_with_the_gil", "hung"),
        ("kills_pytest", "crashed"),
        ("fails", "failed"),
        ("skips", "skipped"),
        ("last_sees_the_earlier_results_on_disk", "passed"),
    ]
    assert "the reason" in found["fails"]["detail"] and "no_such_module" in (tmp_path / "out/log.txt").read_text()
    wait_until(lambda: not any(is_running(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


def test_lanes_run_each_test_once_and_a_second_try_runs_only_what_it_is_given(run, tmp_path):
    (tmp_path / "test_many.py").write_text("".join(f"def test_{number}(): pass\n" for number in range(20)))
    (alone := tmp_path / lane.ALONE).parent.mkdir()
    alone.write_text("def test_alone(): pass")
    run.pytest(["."], lanes=2, limit_s=40, until_s=80)
    assert run.not_run() == [f"{lane.ALONE}::test_alone"]
    run.pytest(["."], lanes=1, limit_s=40, until_s=80, only=["test_many.py::test_7", *run.not_run()])
    assert {test: len(run.outcomes[test]) for test in run.tests if len(run.outcomes[test]) != 1} == {
        "test_many.py::test_7": 2
    }


def test_a_command_is_ended_at_its_limit_and_none_starts_after_the_runs(run):
    assert run.command("stuck", ["-c", "import time; time.sleep(600)"], 0.2, until_s=80) is None
    assert run.command("sound", ["-c", "print(6 * 7)"], 40, until_s=80) == "42\n"
    assert run.command("late", ["-c", "pass"], 40, until_s=0) is None
    assert run.outcomes == {"stuck": ["hung"], "sound": ["passed"], "late": ["out of time"]}


def test_the_plan_names_only_what_exists():
    tests = Path(__file__).parents[1]
    paths = [tests.parent / path for path in run_offline.TEST_PATHS]
    files = [file for path in paths for file in (path.glob("test_*.py") if path.is_dir() else [path])]
    text = "".join(f"{file}\n{file.read_text()}" for file in files if file != Path(__file__))
    assert [part for part in (*lane.MOST_TELLING_FIRST, lane.ALONE) if part not in text] == []
    assert tuple(row.name for row in CUDA_ROWS) == verdict.ROWS


def test_the_summary_holds_each_mode_to_the_targets(run):
    run.tests = ["a[sync]", "a[vmm]", "b"]
    run.outcomes = {"a[sync]": ["passed"], "a[vmm]": ["hung", "passed"], "bench cuda-vmm, round 2": ["out of time"]}
    rounds = {row: [{"torch": 12e-4, "zerolink_mp": 1e-4}] for row in verdict.ROWS}
    rounds["cuda-vmm"], rounds["cuda-busy-sync"] = (
        [{"torch": 9.0, "zerolink_mp": 1.0}],
        [{"torch": 1, "zerolink_mp": 2}],
    )
    rounds["cuda-16m-vmm"] = []
    figures = {"torch": (1.06, 60), "sync": (1.01, 90), "vmm": (1.2, 50)}
    model = "".join(
        json.dumps({"way": way, "used_over_model": used, "wall_us_a_tensor": wall}) + "\n"
        for way, (used, wall) in figures.items()
    )
    lines = verdict.summary(run, rounds, model)
    assert lines[0] == "hung, then alone passed: a[vmm]" and not any("round 2" in line for line in lines)
    assert lines[-3:] == [
        "ZEROLINK_CUDA=sync: of its own tests 1 passed. It misses: cuda-busy-sync, the model's time.",
        "ZEROLINK_CUDA=vmm: of its own tests 1 hung. It misses: cuda-vmm, the model's memory. "
        "Not measured: cuda-16m-vmm.",
        "Tests: 1 passed, 1 hung, 1 not run",
    ]
