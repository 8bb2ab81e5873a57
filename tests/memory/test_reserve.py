"""reserve() on the host."""

import time
from concurrent.futures import Future

import pytest
import torch
from support import KIB, MIB, PATIENCE_S, Peer

import zerolink_mp as mp
from zerolink_mp._memory import machine


def block(size_bytes):
    return mp.empty(size_bytes, dtype=torch.uint8)


def test_reserve_warms_pages_that_later_allocations_use():
    future = mp.reserve(32 * MIB)
    assert isinstance(future, Future)
    future.result(PATIENCE_S)
    warm = mp.stats()
    assert (warm.resident_bytes >= 32 * MIB, warm.live_bytes) == (True, 0)
    tensors = [block(4 * MIB).zero_() for _ in range(6)]
    assert mp.stats().resident_bytes <= warm.resident_bytes + tensors[0].nbytes // 2


@pytest.mark.parametrize("last_freed_bytes", [2 * MIB, 6 * MIB])
def test_reserve_warms_the_right_pages_wherever_the_last_block_lay(last_freed_bytes):
    low, high = block(64 * MIB), block(last_freed_bytes)
    del low
    mp.empty_cache()
    del high
    mp.reserve(32 * MIB).result(PATIENCE_S)
    warm = mp.stats().resident_bytes
    tensor = block(32 * MIB)
    assert (mp.stats().resident_bytes, mp.stats().live_bytes) == (warm, tensor.nbytes)


def test_a_reserve_serves_one_large_tensor_beside_a_small_one():
    small = block(64)
    mp.reserve(32 * MIB).result(PATIENCE_S)
    warm = mp.stats().resident_bytes
    large = block(32 * MIB)
    assert (mp.stats().resident_bytes, mp.stats().live_bytes) == (warm, small.nbytes + large.nbytes)


def test_a_child_forked_during_a_reserve_does_not_hold_it(fork):
    future = mp.reserve(256 * MIB)
    while not future.done() and mp.stats().resident_bytes < 16 * MIB:
        pass
    with Peer(fork):
        future.result(PATIENCE_S)
        mp.empty_cache()
        assert mp.stats().resident_bytes < 2 * MIB


@pytest.mark.parametrize("size_bytes", [0, 1, 100 * KIB, 3 * MIB + 1])
def test_a_reserve_of_any_size_outlasts_a_cache_limit_of_nothing(size_bytes):
    mp.configure(cache_limit=0)
    mp.reserve(size_bytes).result(PATIENCE_S)
    warm = mp.stats().resident_bytes
    assert size_bytes <= warm <= size_bytes + 4 * MIB
    tensor = block(size_bytes)
    assert (mp.stats().resident_bytes, mp.stats().live_bytes) == (warm, tensor.nbytes)


def test_a_reserve_stops_when_others_take_the_memory(monkeypatch):
    def headroom():
        return (400 * MIB if mp.stats().resident_bytes < 8 * MIB else 0), "the machine"

    monkeypatch.setattr(machine, "headroom", headroom)
    assert "the machine has only" in str(mp.reserve(300 * MIB).exception(PATIENCE_S))
    assert mp.stats().resident_bytes == 0


def test_a_refused_reserve_leaves_an_earlier_one_alone(monkeypatch):
    mp.configure(cache_limit=0)
    mp.reserve(16 * MIB).result(PATIENCE_S)
    monkeypatch.setattr(machine, "headroom", lambda: (100 * MIB, "the machine"))
    assert isinstance(mp.reserve(300 * MIB).exception(PATIENCE_S), mp.PoolExhaustedError)
    assert mp.stats().resident_bytes == 16 * MIB


def test_empty_cache_ends_a_reserve_that_is_under_way(monkeypatch):
    def headroom():
        if mp.stats().resident_bytes >= 8 * MIB:
            mp.empty_cache()
        return 400 * MIB, "the machine"

    monkeypatch.setattr(machine, "headroom", headroom)
    mp.reserve(62 * MIB).result(PATIENCE_S)
    assert mp.stats().resident_bytes == 0


def test_empty_cache_leaves_nothing_of_the_slab_being_warmed():
    for turn in range(40):
        future = mp.reserve(256 * MIB)
        while not future.done() and mp.stats().resident_bytes < 4 * MIB:
            pass
        time.sleep(turn % 10 * 2e-4)
        mp.empty_cache()
        future.result(PATIENCE_S)
        assert mp.stats().resident_bytes == 0


def test_the_larger_of_two_overlapping_reserves_stands():
    mp.configure(cache_limit=0)
    for _ in range(60):
        mp.empty_cache()
        for future in [mp.reserve(16 * MIB), mp.reserve(MIB)]:
            future.result(PATIENCE_S)
        assert mp.stats().resident_bytes >= 16 * MIB


def test_a_scattered_cache_makes_way_for_a_reserve(monkeypatch):
    blocks = [block(MIB) for _ in range(256)]
    del blocks[::2]
    total_bytes = mp.stats().resident_bytes + 48 * MIB
    monkeypatch.setattr(machine, "headroom", lambda: (total_bytes - mp.stats().resident_bytes, "the machine"))
    mp.reserve(100 * MIB).result(PATIENCE_S)
    warm = mp.stats().resident_bytes
    blocks.append(block(100 * MIB))
    assert mp.stats().resident_bytes == warm


def test_a_failed_reserve_does_not_bring_back_one_that_was_ended(monkeypatch):
    def headroom():
        if not ended and mp.stats().resident_bytes >= 40 * MIB:
            ended.append(mp.empty_cache())
        return (0 if ended else 400 * MIB), "the machine"

    ended = []
    mp.configure(cache_limit=0)
    mp.reserve(32 * MIB).result(PATIENCE_S)
    with monkeypatch.context() as patch:
        patch.setattr(machine, "headroom", headroom)
        assert isinstance(mp.reserve(300 * MIB).exception(PATIENCE_S), mp.PoolExhaustedError)
    block(24 * MIB)
    assert mp.stats().resident_bytes == 0
