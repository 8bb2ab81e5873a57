"""Machines that lack something, and the commands that say so."""

import json
import os
import subprocess
import sys

import pytest
import standins
from buffers import new, values
from cuda_support import on_standins, program
from support import MIB, dumps, mp

from zerolink_mp._cli import main
from zerolink_mp.cuda import _trials, vmm

pytestmark = pytest.mark.usefixtures("pool")


@on_standins
@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("CUDA_STANDIN_FAIL", "cuInit=100", "No GPU is visible"),
        ("CUDA_STANDIN_LACKS", "102", "does not support virtual memory management"),
        ("CUDA_STANDIN_LACKS", "103", "cannot export memory"),
        ("CUDA_STANDIN_FAIL", "cuMemImportFromShareableHandle=801", "CUDA_ERROR_NOT_SUPPORTED"),
    ],
)
def test_a_failed_trial_warns_once_with_the_reason(monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    with pytest.warns(RuntimeWarning, match=f"leaves CUDA tensors to torch.*{reason}") as caught:
        assert [new(MIB), new(MIB)] == [None, None]
    assert (len(caught), mp.stats().fallback_reasons, +standins.resources()) == (1, {"cuda_unavailable": 2}, {})
    assert mp.is_pooled(mp.empty(4))


@on_standins
def test_a_trial_on_a_full_gpu_is_made_again():
    standins.fail("cuMemCreate", 2)
    with pytest.warns(RuntimeWarning, match="while the GPU is full"):
        assert new(MIB) is None
    assert values(new(MIB, 1)) == [1]


@on_standins
def test_without_stream_counters_the_sender_waits(asynchronous, monkeypatch):
    monkeypatch.setenv("CUDA_STANDIN_LACKS", "122")
    standins.hold()
    with pytest.warns(RuntimeWarning, match="waits on the host.*no 64-bit stream memory operations"):
        storage = new(MIB, 1)
    dumps(storage)
    assert (standins.pending(0), mp.stats(0).fallback_reasons) == (0, {"cuda_host_wait": 1})


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("ZEROLINK_CUDA", "fast")
    with pytest.raises(ValueError, match="ZEROLINK_CUDA must be one of vmm, sync, torch, not 'fast'"):
        new(MIB)


@on_standins
def test_the_trials_leave_nothing_behind_and_notice_wrong_bytes(monkeypatch):
    for trial in (_trials.sharing, _trials.counters, _trials.pinning):
        trial(0)
    assert (+standins.resources(), standins.used_bytes()) == ({}, 0)
    monkeypatch.setattr(vmm, "import_allocation", lambda gpu, _, size_bytes: vmm.create(gpu, size_bytes))
    monkeypatch.setattr(_trials, "_PATTERN", os.urandom(256))
    with pytest.raises(vmm.CudaUnavailableError, match="other bytes"):
        _trials.sharing(0)


@on_standins
def test_importing_makes_no_cuda_call_and_the_exit_is_quiet():
    source = """
        import os, sys, threading, standins, zerolink_mp as mp
        os.dup2(1, 2)
        print("zerolink_mp.cuda" in sys.modules, mp.cuda.vmm.__name__, sum(standins.calls().values()))
        print(threading.active_count())
        import buffers
        if not buffers.REAL_TORCH:
            buffers.stand_in_for_torch()
        queue, kept = mp.Queue(), [buffers.new(1000, 1), mp.empty(4, pin_memory=True)]
        queue.put(kept)
        buffers.new(1000, 2)
    """
    with program(source, ZEROLINK_CUDA="vmm") as process:
        assert (process.stdout.read(), process.wait()) == ("False zerolink_mp.cuda.vmm 0\n1\n", 0)


@pytest.mark.tiers("driver")
def test_the_benchmark_says_why_it_cannot_use_a_gpu(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["bench", "--device", "cuda"]) == 1
    assert "cannot measure on a GPU" in capsys.readouterr().err


@pytest.mark.tiers("sim", "gpu")
def test_the_benchmark_runs_both_contestants_and_names_the_gpu():
    command = [sys.executable, "-m", "zerolink_mp", "bench", "--quick", "--json", "--rows", "cuda-vmm"]
    for _ in range(3):
        run = subprocess.run(command, capture_output=True, text=True)
        # Torch's own CUDA IPC now and then crashes in its feeder thread. A crash of ours gets no second try.
        if not ("under torch" in run.stderr and "SIGSEGV" in run.stderr):
            break
    assert run.returncode == 0, run.stderr
    document = json.loads(run.stdout)
    assert document["machine"]["gpu"] == vmm.device(0).name
    assert [sorted(result["medians"]) for result in document["results"]] == [["torch", "zerolink_mp"]]
