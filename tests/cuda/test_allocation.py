"""Growing by slab, limits, and giving memory back."""

import random
import resource

import buffers
import pytest
import standins
from buffers import Stream, new, values, wait_for_live_bytes
from cuda_support import on_standins
from support import KIB, MIB, die, finish, forget, keep, mp, start, wait_until

from zerolink_mp._memory import home, lib, native, slabs
from zerolink_mp.cuda import _allocator, _gpus, vmm
from zerolink_mp.cuda._group import copy_between

SLAB = slabs.SLAB_BYTES
pytestmark = pytest.mark.usefixtures("pool")


def test_small_storages_share_a_slab_and_a_large_one_gets_its_own():
    small = [new(nbytes) for nbytes in (1, 700, 200 * KIB, 20 * MIB)]
    assert mp.stats(0).resident_bytes == SLAB
    large = new(101 * MIB)
    assert mp.stats(0).resident_bytes == SLAB + vmm.device(0).round_up(101 * MIB)
    assert mp.stats(0).live_bytes == sum(storage.nbytes() for storage in (*small, large))
    assert {storage.data_ptr() % 512 for storage in small} == {0}


def test_storages_never_overlap_under_churn():
    chance, live = random.Random(4), {}
    for step in range(400):
        live[chance.randrange(40)] = new(int(2 ** chance.uniform(0, 21)), step % 256), step % 256
        if step % 100 == 0:
            mp.empty_cache()
            mp._memory.check()
    assert [values(storage) for storage, _ in live.values()] == [[byte] for _, byte in live.values()]


def test_the_cpu_is_not_given_a_device_block_to_read():
    with pytest.raises(BufferError, match="on a GPU"):
        memoryview(native.lease_of(new(KIB)))


def test_the_limit_refuses_with_the_holders_and_a_remedy():
    mp.configure(limit="8M", device=0)
    held = new(5 * MIB)
    with pytest.raises(
        mp.PoolExhaustedError, match=r"(?s)5 MiB on cuda:0: .*limit there is 8 MiB.*holds 5 MiB.*device="
    ):
        new(held.nbytes())
    assert (mp.stats(0).limit_bytes, mp.stats(0).resident_bytes) == (8 * MIB, 8 * MIB)
    assert mp.stats().limit_bytes != 8 * MIB


@on_standins
def test_a_full_pool_waits_for_its_own_dropped_blocks():
    mp.configure(limit="2M", device=0)
    standins.hold()
    assert [new(2 * MIB, byte).nbytes() for byte in range(3)] == [2 * MIB] * 3


@on_standins
def test_empty_slabs_make_way_for_a_larger_one_and_live_storages_stay(start_peer, monkeypatch):
    monkeypatch.setenv("CUDA_STANDIN_MEMORY_BYTES", str(3 * SLAB))
    peer = start_peer()
    mp.configure(limit="1G", cache_limit="1G", device=0)
    live, passing = new(KIB, 3), [new(30 * MIB) for _ in range(5)]
    address = live.data_ptr()
    peer.call(keep, x=passing)
    peer.call(forget)
    del passing
    wait_for_live_bytes(KIB)
    assert standins.used_bytes() == 3 * SLAB
    large = new(2 * SLAB)
    assert (live.data_ptr(), values(live), mp.stats(0).resident_bytes) == (address, [3], SLAB + large.nbytes())
    with pytest.raises(mp.PoolExhaustedError, match="the GPU has only 0 B free"):
        new(SLAB)


@on_standins
def test_empty_cache_frees_the_memory_in_every_process(start_peer):
    peer = start_peer()
    peer.call(keep, x=new(MIB))
    peer.call(forget)
    wait_for_live_bytes(0)
    mp.empty_cache("cpu")
    assert standins.used_bytes() == mp.stats(0).resident_bytes == SLAB
    mp.empty_cache("cuda:0")
    wait_until(lambda: standins.used_bytes() == 0)
    assert (mp.stats(0).resident_bytes, +standins.resources(), +peer.call(standins.resources)) == (0, {}, {})


def test_the_cache_limit_bounds_empty_slabs():
    mp.configure(cache_limit=SLAB, device=0)
    storages = [new(30 * MIB) for _ in range(6)]
    assert mp.stats(0).resident_bytes == 3 * SLAB
    del storages
    wait_until(lambda: mp.stats(0).resident_bytes == SLAB)


def test_reserved_memory_stays_and_serves_any_size():
    mp.configure(cache_limit=0, device=0)
    mp.reserve("200M", device="cuda:0").result()
    assert mp.stats(0).resident_bytes == 200 * MIB
    for nbytes in (KIB, 200 * MIB, 70 * MIB):
        assert (new(nbytes).nbytes(), mp.stats(0).resident_bytes) == (nbytes, 200 * MIB)
        wait_for_live_bytes(0)
    mp.empty_cache()
    assert mp.stats(0).resident_bytes == 0
    mp.configure(limit="100M", device=0)
    with pytest.raises(mp.PoolExhaustedError, match="limit there is 100 MiB"):
        mp.reserve("200M", device=0).result()


def reserve_200_mib():
    mp.reserve("200M", device=0).result()


def test_a_reserve_does_not_undo_one_that_another_process_makes_meanwhile(start_peer, monkeypatch):
    def grow_after_the_peer(*args, **kwargs):
        peer.call(reserve_200_mib)
        return grow(*args, **kwargs)

    peer, grow = start_peer(), _allocator._grow_or_defragment
    mp.configure(cache_limit=0, device=0)
    monkeypatch.setattr(_allocator, "_grow_or_defragment", grow_after_the_peer)
    mp.reserve("64M", device=0).result()
    mp.configure(cache_limit=0, device=0)
    assert mp.stats(0).resident_bytes == 264 * MIB


def test_a_failed_reserve_does_not_bring_back_one_that_it_ended():
    mp.configure(cache_limit=0, limit="300M", device=0)
    reserve_200_mib()
    with pytest.raises(mp.PoolExhaustedError):
        mp.reserve("400M", device=0).result()
    new(MIB)
    wait_for_live_bytes(0)
    mp.configure(cache_limit=0, device=0)
    assert mp.stats(0).resident_bytes == 0


@pytest.mark.parametrize(
    ("slab_mib", "block_mib", "blocks", "freed", "wanted"),
    [(96, 8, 12, 8, [KIB, 8 * MIB, 17 * MIB]), (258, 1, 258, 200, [MIB] * 100)],
    ids=["runs", "slots"],
)
def test_a_slab_of_any_size_serves_from_what_was_freed(slab_mib, block_mib, blocks, freed, wanted):
    mp.reserve(slab_mib * MIB, device=0).result()
    storages = [new(block_mib * MIB) for _ in range(blocks)]
    slab = native.lease_of(storages[0]).slab
    del storages[:freed]
    wait_for_live_bytes((blocks - freed) * block_mib * MIB)
    added = [new(nbytes) for nbytes in wanted]
    assert {native.lease_of(storage).slab for storage in added} == {slab}


@on_standins
def test_growth_that_fails_half_way_leaves_nothing():
    _gpus.usable(0)
    for call in ("cuMemCreate", "cuMemExportToShareableHandle", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"):
        standins.fail(call, 800)
        with pytest.raises(vmm.DriverError, match=call):
            new(MIB)
        assert (+standins.resources(), standins.used_bytes(), mp.stats(0).resident_bytes) == ({}, 0, 0)
    assert values(new(MIB, 1)) == [1]


@on_standins
def test_many_slabs_do_not_use_up_the_descriptors():
    _gpus.usable(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    for _ in range(70):
        mp.reserve("2M", device=0).result()
    assert mp.stats(0).resident_bytes == 140 * MIB


def die_while_growing():
    native.slab_open = lambda *_: die()
    new(MIB)


@on_standins
def test_the_slab_of_a_process_killed_while_growing_comes_back():
    finish(start(mp.get_context("fork"), die_while_growing), exitcode=-9)
    assert standins.used_bytes() == SLAB
    mp.empty_cache()
    assert (standins.used_bytes(), slabs.locker(home()).keys()) == (0, [])


@on_standins
def test_a_slab_that_c_retires_and_nobody_has_mapped_leaves_the_locker():
    finish(start(mp.get_context("fork"), new, MIB))
    gpu = _gpus.usable(0)
    wait_for_live_bytes(0)
    assert lib.zl_device_trim(home().c, gpu.number, True) == SLAB
    wait_until(lambda: standins.used_bytes() == 0, 10)


@on_standins
@pytest.mark.parametrize("direct", [True, False])
def test_a_copy_between_gpus_follows_both_streams(direct, monkeypatch):
    monkeypatch.setenv("CUDA_STANDIN_PEER_ACCESS", str(int(direct)))
    source, target, sending, receiving = new(MIB, 1), new(MIB, 0, device=1), Stream(0), Stream(1)
    with standins.held(sending), sending, receiving:
        buffers.fill(source, 2)
        copy_between(target.data_ptr(), 1, source.data_ptr(), 0, MIB, direct)
        assert mp.stats().live_bytes == (0 if direct else MIB)
        assert values(target) == [2]
    assert standins.calls()["cuMemcpyPeerAsync"] == direct


@on_standins
def test_a_group_refuses_what_is_no_set_of_its_gpus():
    for devices, error, text in [
        ([], ValueError, "one or more"),
        ([0, "cuda:0"], ValueError, "different"),
        (["cpu"], ValueError, "not a CUDA device"),
        ([2], vmm.CudaUnavailableError, "no cuda:2"),
        ("cuda:0", TypeError, "a list"),
        ([None], TypeError, "NoneType"),
    ]:
        with pytest.raises(error, match=text):
            mp.cuda.DeviceGroup(devices)
    with pytest.raises(ValueError, match=r"cuda:1 is not in DeviceGroup\(\[0\]\)"):
        mp.cuda.DeviceGroup([0]).empty(1, device=1)
