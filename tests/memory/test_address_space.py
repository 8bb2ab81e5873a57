"""A process maps about as much of the pool as it uses, and records take memory only while they are needed."""

import contextlib
import os
import pickle
import resource

import psutil
import pytest
import torch
from support import (
    GIB,
    MIB,
    PATIENCE_S,
    Peer,
    dumps,
    finish,
    keep,
    kept,
    read,
    start,
    values_in,
    wait_for_live_bytes,
)

import zerolink_mp as mp
from zerolink_mp._memory import census, home, lib, native


def mapped_bytes():
    return sum(area.size for area in psutil.Process().memory_maps(False) if f"{home().id:016x}" in area.path)


def cap(room_bytes):
    """Leaves that much address space. None lifts the cap."""
    soft = resource.RLIM_INFINITY if room_bytes is None else psutil.Process().memory_info().vms + room_bytes
    resource.setrlimit(resource.RLIMIT_AS, (soft, resource.RLIM_INFINITY))


def test_mapping_starts_small_and_grows_with_use():
    assert (before := mapped_bytes()) < 256 * MIB
    tensor = mp.empty(300 * MIB, dtype=torch.uint8)
    assert abs(mapped_bytes() - before - tensor.nbytes) < 32 * MIB


def double(tensor):
    return mp.share(tensor * 2), mapped_bytes()


@pytest.mark.long
def test_capped_worker_does_not_map_what_others_use(quick_ctx):
    with Peer(quick_ctx) as worker:
        worker.call(cap, 300 * MIB)
        large = mp.empty(GIB, dtype=torch.uint8)
        many = [mp.empty(16).fill_(1) for _ in range(40_000)]
        result, mapped = worker.call(double, many[-1])
    assert (values_in(result), mp.is_pooled(large)) == ([2], True)
    assert mapped < 256 * MIB


@pytest.mark.long
def test_forked_child_maps_only_what_it_inherits(fork):
    cached, inherited = mp.empty(GIB, dtype=torch.uint8), mp.empty(5 * MIB).fill_(3)
    del cached
    keep(inherited=inherited)
    with Peer(fork) as child:
        assert child.call(mapped_bytes) < 256 * MIB < mapped_bytes()
        assert child.call(read, "inherited") == [3]
        assert values_in(child.call(double, torch.ones(100 * MIB))[0]) == [2]
    kept.clear()


def get_kept(name):
    return values_in(kept[name].get(timeout=PATIENCE_S))


def test_what_does_not_fit_under_the_cap_is_refused_and_not_lost(fork):
    keep(queue=mp.Queue())
    with Peer(fork) as child:
        child.call(cap, 100 * MIB)
        kept["queue"].put(mp.empty(256 * MIB, dtype=torch.uint8).fill_(5))
        for call in [(get_kept, "queue"), (mp.empty, 64 * MIB)]:
            with pytest.raises(mp.PoolExhaustedError, match="ulimit -v"):
                child.call(*call)
        child.call(cap, None)
        assert child.call(get_kept, "queue") == [5]
    kept.clear()


def test_capped_consumer_reads_a_backlog_that_is_larger_than_its_cap(fork):
    keep(queue=mp.Queue())
    with Peer(fork) as child:
        child.call(cap, 100 * MIB)
        for number in range(30):
            kept["queue"].put(mp.empty(8 * MIB, dtype=torch.uint8).fill_(number))
        assert [child.call(get_kept, "queue") for _ in range(30)] == [[number] for number in range(30)]
    kept.clear()


def test_empty_cache_unmaps_what_is_no_longer_used():
    before, stays = mapped_bytes(), mp.empty(MIB).fill_(1)
    mp.empty(100 * MIB)
    mp.empty_cache()
    assert mapped_bytes() < before + 32 * MIB
    assert (values_in(stays), values_in(mp.empty(100 * MIB).fill_(2))) == ([1], [2])


def close_the_pools_descriptors():
    mp.empty(1)
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if "zerolink" in os.readlink(f"/proc/self/fd/{fd}"):
                os.close(int(fd))


def test_member_that_has_closed_its_descriptors_can_map_more(peer):
    peer.call(close_the_pools_descriptors)
    peer.call(keep, far=mp.empty(64 * MIB, dtype=torch.uint8).fill_(9))
    assert peer.call(read, "far") == [9]


def test_process_gives_back_cached_pages_that_it_never_mapped(peer):
    mp.empty_cache()
    for_the_pipe = mp.stats().resident_bytes
    mp.empty(64 * MIB)
    mapped = peer.call(mapped_bytes)
    peer.call(mp.empty_cache)
    assert (mp.stats().resident_bytes, peer.call(mapped_bytes) <= mapped) == (for_the_pipe, True)


def file_bytes():
    return os.fstat(home().descriptor()).st_blocks * 512


def test_records_go_back_although_a_late_block_lives():
    queue, before = mp.Queue(), file_bytes()
    for _ in range(100_000):
        queue.put(mp.empty(1))
    late, peak = mp.empty(1).fill_(4), file_bytes()
    while not queue.empty():
        queue.get()
    mp.empty_cache()
    census.take(home())
    assert file_bytes() - before < (peak - before) / 10
    again = [mp.empty(1).fill_(number) for number in range(5000)]
    assert ([tensor.item() for tensor in again], late.item()) == (list(range(5000)), 4)


def test_stale_handle_is_refused_after_its_record_was_given_back():
    leases = [native.allocate(64, lib.ZL_DATA) for _ in range(5000)]
    message = dumps(mp.empty(16))
    pickle.loads(message)
    leases.clear()
    for _ in range(2):
        mp.empty_cache()
        leases = [native.allocate(64, lib.ZL_DATA) for _ in range(6000)]
        with pytest.raises(mp.LeaseExpiredError):
            pickle.loads(message)
        leases.clear()


def fork_with_no_free_descriptor():
    tensor = mp.empty(MIB)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with contextlib.suppress(OSError):
        while True:
            os.dup(0)
    for _ in range(3):
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    del tensor
    lib.zl_sweep(home().c, True)
    assert home().figures().live_bytes == 0


def test_fork_with_no_free_descriptor_leaks_nothing(fork):
    finish(start(fork, fork_with_no_free_descriptor))
    wait_for_live_bytes(0)
    assert mp.stats().fallbacks == 0
