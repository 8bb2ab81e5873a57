"""Host memory that is both shared and pinned."""

import itertools
import os
import random
import signal
import time

import buffers
import pytest
import standins
import torch
from buffers import Stream, new, values
from cuda_support import on_standins
from support import KIB, MIB, forget, keep, mp, read, wait_for_live_bytes, wait_until

from zerolink_mp._memory import home, lib, native, slabs
from zerolink_mp.cuda import _driver, _streams, _torch

pytestmark = pytest.mark.usefixtures("pool")
with_real_torch = pytest.mark.tiers("sim", "gpu")


def pinned(nbytes, byte):
    return mp.empty(nbytes, dtype=torch.uint8, pin_memory=True).fill_(byte)


def is_pinned(tensor):
    if buffers.REAL_TORCH:
        return tensor.is_pinned()
    with _driver.context(0):
        return not _driver.api().cuMemHostGetDevicePointer(tensor.data_ptr(), 0)[0]


def test_a_pinned_tensor_is_pooled_and_counted():
    tensor = pinned(MIB, 1)
    assert (is_pinned(tensor), mp.is_pooled(tensor), is_pinned(mp.empty(4))) == (True, True, False)
    assert (mp.stats().pinned_bytes, mp.stats().live_bytes) == (slabs.SLAB_BYTES, MIB)
    with pytest.raises(ValueError, match="only host memory can be pinned"):
        mp.empty(1, device="cuda", pin_memory=True)


def has_started_cuda():
    return torch.cuda.is_initialized()


def test_only_a_receiver_that_uses_cuda_pins(start_peer):
    plain, user = start_peer(), start_peer()
    user.call(values, new(KIB, 0))
    tensor = pinned(MIB, 3)
    plain.call(keep, x=tensor)
    assert (plain.call(read, "x"), plain.call(has_started_cuda), user.call(is_pinned, tensor)) == ([3], False, True)
    del tensor
    plain.call(forget)
    wait_for_live_bytes(0)


def what_a_late_copy_reads():
    """The copy is on a stream that the tensor was neither made, declared nor dropped on."""
    source, target, side = pinned(MIB, 1), new(MIB), Stream()
    with standins.held(side):
        with side:
            if buffers.REAL_TORCH:
                torch.empty(0, dtype=torch.uint8, device="cuda").set_(target).copy_(source, non_blocking=True)
            else:
                buffers.copy(target, source.untyped_storage())
        del source
        mp.stats()
        pinned(MIB, 2)
    return values(target)


@on_standins
def test_a_copy_in_flight_keeps_its_block():
    assert what_a_late_copy_reads() == [1]
    wait_for_live_bytes(0)


@on_standins
def test_without_the_wait_a_copy_in_flight_reads_the_next_tensor(monkeypatch):
    monkeypatch.setattr(_streams.Mark, "has_passed", lambda _: True)
    assert what_a_late_copy_reads() == [2]


@on_standins
def test_pages_go_back_only_after_they_are_unpinned():
    pinned(MIB, 1)
    wait_for_live_bytes(0)
    standins.fail("cuMemHostUnregister", 800, times=None)
    with pytest.warns(RuntimeWarning, match="cannot release GPU memory"):
        mp.empty_cache()
        assert mp.stats().resident_bytes >= slabs.SLAB_BYTES
    standins.fail("cuMemHostUnregister", 0, times=0)
    mp.empty_cache()
    assert (mp.stats().pinned_bytes, standins.resources()["registrations"]) == (0, 0)
    assert mp.stats().resident_bytes < MIB


def test_empty_pinned_slabs_make_way_for_other_host_tensors():
    mp.configure(limit="80M")
    pinned(MIB, 1)
    wait_for_live_bytes(0)
    assert (mp.empty(40 * MIB, dtype=torch.uint8).nbytes, mp.stats().pinned_bytes) == (40 * MIB, 0)
    mp.configure(limit="20M")
    assert (is_pinned(pinned(MIB, 1)), mp.stats().pinned_bytes) == (True, 8 * MIB)


def collate_by_hand(samples):
    return torch.stack(samples)


@pytest.mark.parametrize("collate_fn", [None, collate_by_hand])
@pytest.mark.parametrize("module", [torch.utils.data, mp], ids=["torch's", "ours"])
def test_loader_batches_are_shared_and_pinned(module, collate_fn):
    mp.configure(pin=True)
    _torch.initialise()
    _driver.primary_context(0)
    data = [torch.full((100,), float(index)) for index in range(8)]
    loader = module.DataLoader(
        data, 2, num_workers=2, collate_fn=collate_fn, pin_memory=buffers.REAL_TORCH, multiprocessing_context="fork"
    )
    batches = [*loader, *loader]  # the second epoch's workers are forked with the slab already pinned
    assert torch.equal(torch.cat(batches), torch.stack(data * 2))
    # A batch that the pin thread had copied would be in torch's memory.
    assert [(mp.is_pooled(batch), is_pinned(batch)) for batch in batches] == [(True, True)] * 8
    assert (native.lease_of(mp.empty(4).untyped_storage()).slab, mp.stats().fallbacks) == (0, 0)


@with_real_torch
def test_dropping_a_pinned_tensor_leaves_a_capture_valid():
    tensor = pinned(MIB, 1)
    with Stream().capturing():
        del tensor
        assert mp.stats().live_bytes == MIB
    wait_until(lambda: mp.stats().live_bytes == 0)


@on_standins
@pytest.mark.parametrize("after", [0, 1], ids=["trial", "slab"])
def test_memory_that_cannot_be_pinned_is_still_shared(after):
    standins.fail("cuMemHostRegister", 801, after=after, times=None)
    with pytest.warns(RuntimeWarning, match="cannot pin shared memory.*CUDA_ERROR_NOT_SUPPORTED") as caught:
        tensors = [pinned(KIB, 1), pinned(KIB, 2)]
    assert [(mp.is_pooled(tensor), is_pinned(tensor)) for tensor in tensors] == [(True, False)] * 2
    assert (len(caught), mp.stats().fallback_reasons) == (1, {"cuda_not_pinned": 2})


@on_standins
def test_a_driver_too_old_to_pin_still_releases_everything():
    standins.fail("cuCtxRecordEvent", 801, times=None)
    with pytest.warns(RuntimeWarning, match="cannot pin shared memory.*cuCtxRecordEvent"):
        assert not is_pinned(pinned(KIB, 1))
    wait_for_live_bytes(0)


def churn(seed, ready):
    chance, live = random.Random(seed), {}
    os.write(ready, b"!")
    while True:
        live[chance.randrange(12)] = native.slab_allocate(lib.ZL_PINNED, int(2 ** chance.uniform(0, 20)), False)


@pytest.mark.tiers("driver")
def test_the_slab_allocator_survives_kills_inside_its_lock():
    """Pinned and GPU slabs share one allocator. This uses pinned ones, so that the killed children need no driver."""
    kept = slabs.allocate_pinned(home(), 5000)
    readable, ready = os.pipe()
    for seed in itertools.count():
        if home().figures().counters[lib.ZL_REPAIRS] >= 10:
            break
        if not (pid := os.fork()):
            try:
                churn(seed, ready)
            finally:
                os._exit(1)
        os.read(readable, 1)
        time.sleep(0.002)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        mp._memory.check()
        assert mp.stats().live_bytes == kept.nbytes
