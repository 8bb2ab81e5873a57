"""The doctor command. Each test really breaks what a check tries. The GPU checks are tested in tests/cuda."""

import ctypes
import json
import os
import resource
import signal

import pytest
import torch
from report_support import command
from support import MIB, is_running, stay, wait_until

import zerolink_mp as mp
from zerolink_mp._cli.doctor import trial
from zerolink_mp._memory import machine

pytestmark = pytest.mark.isolated

PR_SET_THP_DISABLE = 41


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def doctor(*arguments):
    status, output = command("doctor", "--json", *arguments)
    report = json.loads(output)
    assert report["healthy"] == (status == 0)
    return status, report["checks"]


def test_a_sound_machine_with_no_gpu_is_healthy():
    status, checks = doctor()
    assert status == 0, checks
    assert {checks[name]["status"] for name in ("pool", "transfer", "recovery", "attach")} == {"ok"}
    assert checks["torch"]["status"] == "ok"
    assert torch.__version__ in checks["torch"]["detail"]
    assert {checks[name]["status"] for name in ("cuda-vmm", "cuda-streams", "cuda-pinning")} == {"absent"}


def test_a_required_check_must_be_ok():
    assert doctor("pool", "--require", "transfer")[0] == 0
    status, text = command("doctor", "pool", "--require", "cuda-vmm")
    assert (status, text.splitlines()[-1]) == (1, "Unhealthy: cuda-vmm.")


def test_without_huge_pages_it_falls_back_and_says_what_to_do():
    assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0
    status, text = command("doctor", "huge-pages")
    assert status == 0
    assert text.splitlines()[1].split()[:2] == ["huge-pages", "fallback"] and "To do:" in text
    assert all(line.isprintable() and len(line) <= 80 and not line.endswith(" ") for line in text.split("\n"))


def test_a_limit_beyond_the_memory_is_a_warning(monkeypatch):
    monkeypatch.setenv("ZEROLINK_LIMIT", str(2 * machine.physical_bytes()))
    status, checks = doctor("memory")
    assert (status, checks["memory"]["status"]) == (0, "warning")
    assert "ZEROLINK_LIMIT" in checks["memory"]["remedy"]


def test_the_smallest_limit_is_healthy(monkeypatch):
    monkeypatch.setenv("ZEROLINK_LIMIT", "1M")
    status, checks = doctor("transfer", "recovery", "memory", "huge-pages")
    assert status == 0, checks


@pytest.mark.parametrize(("free_mib", "status", "verdict"), [(400, 0, "ok"), (100, 0, "warning"), (8, 1, "failed")])
def test_a_cgroup_is_judged_by_what_it_has_left(free_mib, status, verdict, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(str(512 * MIB))
    (tmp_path / "memory.current").write_text(str((512 - free_mib) * MIB))
    cgroup = machine._Cgroup(tmp_path, "memory.max", "memory.current", "")
    monkeypatch.setattr(machine, "_limiting_cgroups", lambda proc: [cgroup])
    found, checks = doctor("memory")
    assert (found, checks["memory"]["status"]) == (status, verdict)
    assert f"a cgroup limit of 512 MiB; the memory cgroup has {free_mib} MiB left" in checks["memory"]["detail"]


def test_a_machine_where_no_pool_can_be_made_is_unhealthy():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    status, checks = doctor("transfer")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, checks["transfer"]["status"]) == (1, "failed")
    assert "ulimit -f" in checks["transfer"]["detail"]


def test_a_transfer_that_copies_fails(monkeypatch):
    put = type(mp.Queue()).put
    monkeypatch.setattr(type(mp.Queue()), "put", lambda queue, tensor: put(queue, tensor.clone()))
    status, checks = doctor("transfer")
    assert (status, checks["transfer"]["detail"]) == (1, "The sender does not see what the receiver wrote.")


def test_memory_that_never_comes_back_fails(monkeypatch):
    monkeypatch.setattr(mp._memory.pool.MemoryPool, "sweep", lambda pool: None)
    status, checks = doctor("recovery")
    assert (status, checks["recovery"]["detail"]) == (1, "The memory of a killed process did not come back.")


def test_an_old_torch_fails(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cpu")
    status, checks = doctor("torch")
    assert (status, checks["torch"]["remedy"]) == (1, "Install torch 2.6 or later.")


def test_a_check_that_is_killed_is_a_finding():
    finding = trial.run(lambda: os.kill(os.getpid(), signal.SIGKILL), 30)
    assert finding.status == "failed" and "killed by signal 9" in finding.detail


def test_a_check_that_hangs_is_ended_with_its_children(tmp_path):
    def hang():
        if pid := os.fork():
            (tmp_path / "pid").write_text(str(pid))
        stay()

    while not (tmp_path / "pid").exists():
        finding = trial.run(hang, 0.3)
    assert finding.status == "failed" and "did not finish in 0.3 s" in finding.detail
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_an_unknown_check_is_refused_with_the_choices(capsys):
    with pytest.raises(SystemExit, match="2"):
        command("doctor", "gpu")
    assert "Choose from: pool, torch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mode", "status", "words"), [(0o777, "warning", "Any user may rename"), (0o1777, None, "Names and pools are in")]
)
def test_the_shared_folder_is_tried_and_left_empty(tmp_path, monkeypatch, mode, status, words):
    assert doctor("folder")[1]["folder"]["status"] == "ok"
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(mode)
    monkeypatch.setenv("ZEROLINK_DIR", str(shared))
    exit_status, checks = doctor("folder", "attach")
    assert exit_status == 0 and checks["attach"]["status"] == "ok"
    assert words in checks["folder"]["detail"] and status in (None, checks["folder"]["status"])
    mp.stats()
    assert list(shared.iterdir()) == []
