"""One suite on three tiers, chosen with ZEROLINK_TEST_CUDA.

driver  (default) the real bindings over the stand-in driver; torch needs no CUDA
sim     a CUDA 13 build of torch over the stand-in driver and runtime
gpu     hardware

A test runs on all of them unless it is marked `tiers(...)`. Each runs in a fork of its own, and pytest's own process
never initialises the driver, so every test starts with a fresh one. This folder must have no __init__.py, which would
hide NVIDIA's `cuda` package.
"""

import contextlib
import ctypes
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import standins
from standins import build

TIERS = ("driver", "sim", "gpu")
TIER = os.environ.get("ZEROLINK_TEST_CUDA", "driver")
TEST_LIMIT_S = 90


def pytest_configure(config):
    config.addinivalue_line("markers", f"tiers(*names): runs only on these of the CUDA tiers {TIERS}")
    if TIER not in TIERS:
        raise pytest.UsageError(f"ZEROLINK_TEST_CUDA is {TIER!r}. Use one of: {', '.join(TIERS)}.")
    if TIER == "gpu":
        return
    if TIER == "sim" and "torch" in sys.modules:
        raise pytest.UsageError("The stand-in runtime must load before torch. Run the sim tier as: pytest tests/cuda")
    machine = tempfile.TemporaryDirectory(prefix="cuda-standin-")
    config.add_cleanup(machine.cleanup)
    libraries = build.build(config.cache.mkdir("cuda-standins") if hasattr(config, "cache") else machine.name)
    os.environ.update(build.environment(libraries, machine.name, runtime=TIER == "sim"))
    # The loader has read its variables already, so they serve only new programs.
    ctypes.CDLL(str(libraries / build.DRIVER))
    if TIER == "sim":
        ctypes.CDLL(str(libraries / build.RUNTIME), mode=ctypes.RTLD_GLOBAL)


def pytest_collection_modifyitems(items):
    for item in items:
        if not item.path.is_relative_to(Path(__file__).parent):
            continue
        if marker := next((tiers for tiers in item.iter_markers("tiers") if TIER not in tiers.args), None):
            item.add_marker(pytest.mark.skip(reason=f"needs ZEROLINK_TEST_CUDA={' or '.join(marker.args)}"))
        elif not item.get_closest_marker("isolated"):
            item.add_marker(pytest.mark.forked)
            item.add_marker(pytest.mark.timeout(TEST_LIMIT_S, func_only=True))


@pytest.fixture
def tier():
    return TIER


@pytest.fixture(autouse=True)
def graphs_without_kernels(monkeypatch):
    """Torch 2.11 launches kernels around a graph, to keep random numbers in step. No test here draws any."""
    if TIER != "sim":
        return
    import torch

    for name in ("capture_begin", "replay"):
        skipping = mock.patch.dict(os.environ, CUDA_STANDIN_SKIP_KERNELS="1")
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, skipping(getattr(torch.cuda.CUDAGraph, name)))


@pytest.fixture
def pool():
    """A fresh pool, whose invariants must hold at the end."""
    import buffers

    import zerolink_mp as mp

    mp._memory.start_new_family()
    if TIER == "driver":
        buffers.stand_in_for_torch()
    yield
    mp._memory.check()


@pytest.fixture(params=["sync", "vmm"])
def mode(request, pool, monkeypatch):
    monkeypatch.setenv("ZEROLINK_CUDA", request.param)
    return request.param


@pytest.fixture
def asynchronous(pool, monkeypatch):
    monkeypatch.setenv("ZEROLINK_CUDA", "vmm")


@pytest.fixture
def start_peer(pool):
    """Forks a `support.Peer`. CUDA does not survive a fork, so call this before the test's first use of it."""
    from support import Peer, mp

    with contextlib.ExitStack() as peers:
        yield lambda: peers.enter_context(Peer(mp.get_context("fork")))


@pytest.fixture(autouse=True)
def own_devices(monkeypatch):
    """Gives each test its own stand-in GPUs, since an earlier test's locker keeps their memory for a moment longer."""
    if TIER == "gpu":
        yield
        return
    with tempfile.TemporaryDirectory(dir=os.environ["CUDA_STANDIN_DIR"], ignore_cleanup_errors=True) as machine:
        monkeypatch.setenv("CUDA_STANDIN_DIR", machine)
        yield
        assert standins.reset() == 0, "queued work touched memory that had been unmapped or unpinned"
