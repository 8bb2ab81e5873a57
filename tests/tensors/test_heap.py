"""`empty_cache` gives back the private memory that dropped tensors took."""

import gc

import psutil
import pytest
import torch
from support import MIB, PATIENCE_S, finish, send_to_self, start, values_in

import zerolink_mp as mp
from zerolink_mp._memory import native


def test_the_weak_references_to_ended_storages_are_freed_and_no_others():
    freed, free = [], torch.UntypedStorage._free_weak_ref
    tensors = [mp.empty(1).fill_(number) for number in range(3000)]
    ended = {tensor.untyped_storage()._cdata for tensor in tensors if tensor.item() % 1000}
    tensors = tensors[::1000]
    native.bind(free_weak=lambda weak: freed.append(weak) or free(weak))
    mp.empty_cache()
    native.bind(free_weak=free)
    assert sorted(freed) == sorted(ended)
    for tensor in tensors + [mp.empty(1) for _ in range(3000)]:
        assert send_to_self(tensor).untyped_storage() is tensor.untyped_storage()


def test_a_block_that_was_only_in_flight_at_the_time_arrives_whole():
    (queue := mp.Queue()).put(mp.empty(4).fill_(1))
    mp.empty_cache()
    assert (values_in(got := queue.get_nowait()), mp.is_pooled(got)) == ([1], True)


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def produce(queue, count):
    for _ in range(count // 50):
        queue.put([torch.ones(4) for _ in range(50)])


@pytest.mark.parametrize("count", [50_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_nine_tenths_of_the_heap_come_back(fork, count):
    queue = fork.Queue(64)
    child = start(fork, produce, queue, count)
    gc.collect()
    mp.empty_cache()
    before = private_bytes()
    tensors = [queue.get(timeout=PATIENCE_S) for _ in range(count // 50)]
    taken = private_bytes() - before
    finish(child)
    del tensors
    mp.empty_cache()
    stays = private_bytes() - before
    print(f"{count} tensors took {taken / MIB:.1f} MiB, and {stays / MIB:.1f} MiB stays")
    # A few MiB stay whatever the count, which matters only in the short run.
    assert taken > 300 * count and stays < taken / 10 + 4 * MIB
