"""The example, the manual's samples and the benchmark's guard."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from ray_support import GPUS
from support import wait_until

ROOT = Path(__file__).parents[2]
SAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "ray.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("number", range(2))
def test_the_manuals_samples_run(nodes, number):
    assert len(SAMPLES) == 2
    exec(SAMPLES[number], {"__name__": "__main__"})


@pytest.mark.skipif(GPUS == 2, reason="the simulated driver runs no kernels")
def test_the_example_starts_a_local_cluster_and_ends_it():
    own_folder = os.environ["RAY_TMPDIR"] + "/e"  # where it cannot find the tests' cluster
    command = [sys.executable, ROOT / "examples" / "ray_workers.py"]
    ended = subprocess.run(command, env=os.environ | {"RAY_TMPDIR": own_folder}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "Started a local Ray instance" in ended.stderr
    assert re.findall(r"worker (\d) on .* (\d+) fallbacks", ended.stdout) == [("0", "0"), ("1", "0")]
    assert re.search(r"Speed-up: \d+\.\dx, with the same outputs", ended.stdout)

    def left_running():
        processes = psutil.process_iter(["environ", "name"])
        return [p for p in processes if (p.info["environ"] or {}).get("RAY_TMPDIR") == own_folder]

    wait_until(lambda: not left_running(), describe=left_running)


def test_the_benchmark_refuses_to_start_ray_beside_a_network(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "ray_transport.py", "--one", "default", "--json", tmp_path / "out"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "only where loopback is the only network" in ended.stderr
