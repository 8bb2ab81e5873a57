"""What doctor, top, the metrics and the profiler say about GPUs."""

import contextlib
import io
import json
import os
import uuid

import pytest
import torch
from cuda_support import on_standins
from support import MIB, mp, send_to_self

from zerolink_mp import profiler
from zerolink_mp._cli import main
from zerolink_mp._memory import census, slabs
from zerolink_mp.cuda import _placement, vmm

TRIALS = ("cuda-vmm", "cuda-streams", "cuda-pinning")


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(list(arguments)), output.getvalue()


def doctor(*arguments):
    status, output = command("doctor", "--json", *arguments)
    return status, json.loads(output)["checks"]


def test_doctor_tries_every_gpu_and_leaves_its_own_process_without_cuda():
    status, checks = doctor("cuda-driver", *TRIALS)
    assert (status, [checks[name]["status"] for name in TRIALS]) == (0, ["ok"] * 3)
    assert checks["cuda-driver"]["status"] == ("ok" if torch.version.cuda else "warning")
    assert mp.cuda._driver._bindings is None
    assert all(f"cuda:{gpu.ordinal}" in checks["cuda-vmm"]["detail"] for gpu in vmm.devices())


@on_standins
@pytest.mark.parametrize(
    ("variable", "value", "falling_back", "cause"),
    [
        ("CUDA_STANDIN_LACKS", "102", ["cuda-vmm"], "virtual memory management"),
        ("CUDA_STANDIN_FAIL", "cuMemImportFromShareableHandle=801", ["cuda-vmm"], "cuMemImportFromShareableHandle"),
        ("CUDA_STANDIN_FAIL", "cuMemHostRegister=800", ["cuda-streams", "cuda-pinning"], "cuMemHostRegister"),
    ],
)
def test_doctor_names_what_falls_back_and_fails_only_on_demand(variable, value, falling_back, cause, monkeypatch):
    monkeypatch.setenv(variable, value)
    status, checks = doctor(*TRIALS)
    assert (status, [name for name in TRIALS if checks[name]["status"] == "fallback"]) == (0, falling_back)
    assert all(cause in checks[name]["detail"] and checks[name]["remedy"] for name in falling_back)
    assert doctor("pool", "--require", falling_back[0])[0] == 1


def gpu_name():
    return f"GPU-{uuid.UUID(bytes=vmm.device(0).uuid)}"


def test_gpu_and_pinned_memory_are_reported_by_device(start_peer):
    viewer = start_peer()
    storage, pinned = _placement.new_storage(16 * MIB, 0), slabs.allocate_pinned(mp._memory.home(), 8 * MIB)
    found = census.take(mp._memory.home())
    assert found.fragmentation(gpu_name()) == 1 - storage.nbytes() / slabs.SLAB_BYTES
    assert found.fragmentation("cpu") == pytest.approx(1 - pinned.nbytes / slabs.SLAB_BYTES, abs=0.01)

    options = ("top", "--interval", "0.01", "--pid", str(os.getpid()))
    pools = json.loads(viewer.call(command, *options, "--json")[1])["pools"]
    (shown,) = [pool for pool in pools if pool["id"] == f"{mp._memory.home().id:016x}"]
    assert shown["devices"][gpu_name()]["live_bytes"] == 16 * MIB
    assert shown["devices"]["cpu"]["pinned_bytes"] == slabs.SLAB_BYTES
    assert [shown["processes"][0][key] for key in ("pid", "held_bytes", "gpu_bytes")] == [
        os.getpid(),
        8 * MIB,
        16 * MIB,
    ]
    text = viewer.call(command, *options, "--once")[1]
    assert f"{gpu_name()[:12]} 16 MiB live, 64 MiB resident" in text and "64 MiB pinned" in text

    pytest.importorskip("prometheus_client")
    from zerolink_mp import metrics

    assert f'zerolink_live_bytes{{device="{gpu_name()}"}} 1.6777216e+07' in metrics.render()


@pytest.mark.tiers("sim", "gpu")
def test_a_cuda_transfer_has_every_phase_and_waits_unread_like_any_other(pool):
    tensor, queue = torch.ones(MIB, dtype=torch.uint8).cuda(), mp.Queue()
    send_to_self(torch.ones(4).cuda())
    with profiler.profile() as p:
        queue.put(tensor)
        found = census.take(mp._memory.home())
        queue.get()
    assert list(p.report()) == ["allocate", "copy", "pickle", "wait", "rebuild"]
    assert found.unread_tensors == 1 and MIB < found.unread_bytes < MIB + 4096
