"""At the limit the pool sweeps, gives back its cache, and only then raises an error that says what to do."""

import pickle

import pytest
import torch
from support import MIB, dumps, keep, kill, values_in

import zerolink_mp as mp

LIMIT = 32 * MIB


@pytest.fixture(autouse=True)
def small_pool(isolation):
    mp.configure(limit=LIMIT)


def block(size_bytes):
    return mp.empty(size_bytes, dtype=torch.uint8)


def fill_the_pool(size_bytes):
    blocks = []
    with pytest.raises(mp.PoolExhaustedError):
        while len(blocks) * size_bytes <= LIMIT:
            blocks.append(block(size_bytes).fill_(7))
    return blocks


def test_error_says_how_much_who_holds_it_and_what_to_do(peer):
    peer.call(keep, hoard=block(24 * MIB))
    with pytest.raises(MemoryError) as caught:
        block(12 * MIB)
    assert caught.type is mp.PoolExhaustedError
    for fact in ("12 MiB", "32 MiB", "24 MiB", f"pid {peer.process.pid}", "limit"):
        assert fact in str(caught.value).replace(".0 ", " ")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("size_bytes", [3000, MIB, 3 * MIB])
def test_most_of_the_limit_is_usable_and_it_is_never_exceeded(size_bytes):
    blocks = fill_the_pool(size_bytes)
    assert len(blocks) * size_bytes >= 0.75 * LIMIT
    assert mp.stats().resident_bytes <= LIMIT


@pytest.mark.parametrize("how", ["put", "dumps", "share", "share_memory_"])
def test_tensor_and_pool_stay_usable_after_a_refusal(how):
    queue, tensor, blocks = mp.Queue(), torch.ones(MIB), fill_the_pool(MIB)
    send = {"put": queue.put, "dumps": dumps, "share": mp.share, "share_memory_": torch.Tensor.share_memory_}[how]
    with pytest.raises(mp.PoolExhaustedError):
        send(tensor)
    assert (values_in(tensor.add_(1)), mp.is_pooled(tensor), queue.empty()) == ([2], False, True)
    assert all(values_in(held) == [7] for held in blocks)
    blocks.clear()
    queue.put(tensor)
    assert values_in(queue.get_nowait()) == [2]


def test_small_messages_still_pass_through_a_full_pool():
    queue = mp.Queue()
    blocks = fill_the_pool(MIB) + fill_the_pool(1000)
    queue.put("out of memory")
    queue.put(blocks[0])
    assert (queue.get_nowait(), values_in(queue.get_nowait())) == ("out of memory", [7])


def test_unbounded_queue_raises_at_the_limit_and_loses_nothing():
    queue, accepted = mp.Queue(), 0
    with pytest.raises(mp.PoolExhaustedError):
        while accepted < 100:
            queue.put(bytes([accepted]) * MIB)
            accepted += 1
    assert accepted >= 16
    assert [queue.get_nowait()[-1] for _ in range(queue.qsize())] == list(range(accepted))


def test_feeder_thread_of_a_standard_queue_passes_the_error_to_the_receiver():
    queue = torch.multiprocessing.Queue()
    queue.put(torch.ones(LIMIT))
    queue.put("next")
    with pytest.raises(mp.PoolExhaustedError):
        queue.get()
    assert queue.get() == "next"


def test_dead_members_are_swept_before_the_pool_refuses(peer):
    peer.call(keep, hoard=block(24 * MIB))
    kill(peer.process)
    assert values_in(block(24 * MIB).fill_(1)) == [1]


def test_cached_small_blocks_make_way_for_a_large_one():
    fill_the_pool(3000)
    assert values_in(block(24 * MIB).fill_(1)) == [1]
    assert mp.stats().resident_bytes <= LIMIT


def test_limit_can_be_lowered_under_live_tensors_and_raised_again():
    held = block(16 * MIB).fill_(7)
    mp.configure(limit=8 * MIB)
    with pytest.raises(mp.PoolExhaustedError):
        block(4 * MIB)
    mp.configure(limit=4 * LIMIT)
    assert (values_in(block(2 * LIMIT).fill_(1)), values_in(held)) == ([1], [7])


def test_request_beyond_any_machine_is_refused():
    with pytest.raises(mp.PoolExhaustedError):
        block(1 << 50)
