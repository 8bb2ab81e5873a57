"""Every channel carries tensors through the pool, and our Queue does what the standard one cannot."""

import importlib
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from support import MIB, PATIENCE_S, Peer, dumps, fill, finish, keep, kept, send_to_self, start, values_in

import zerolink_mp as mp


@pytest.mark.parametrize("module", [mp, multiprocessing, torch.multiprocessing], ids=lambda module: module.__name__)
@pytest.mark.parametrize("name", ["Queue", "JoinableQueue", "SimpleQueue"])
def test_any_queue_uses_the_pool(module, name):
    queue, tensor = getattr(module, name)(), torch.ones(100)
    queue.put(tensor)
    assert queue.get().is_set_to(tensor)
    assert (mp.is_pooled(tensor), mp.stats().live_blocks, mp.stats().fallbacks) == (True, 1, 0)


def ones():
    """Loading this function imports zerolink_mp in a worker, as a program's main module would."""
    return torch.ones(3)


def test_executors_pools_and_managers_use_the_pool():
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("forkserver")) as executor:
        results = [executor.submit(ones).result(PATIENCE_S)]
    for make_pool in (multiprocessing.Pool, mp.Pool, importlib.import_module("zerolink_mp.pool").Pool):
        with make_pool(1) as pool:
            results.append(pool.apply(ones))
    with mp.Manager() as manager:
        results.append(manager.list([torch.ones(3)])[0])
    assert [(mp.is_pooled(tensor), values_in(tensor)) for tensor in results] == [(True, [1])] * 5


def test_sharing_strategy_does_not_take_tensors_out_of_the_pool():
    mp.set_sharing_strategy("file_system")
    assert mp.is_pooled(send_to_self(torch.ones(3)))
    assert mp.is_pooled(torch.ones(3).share_memory_())


@pytest.mark.parametrize("name", ["Queue", "JoinableQueue"])
def test_put_is_complete_on_return_and_needs_no_thread(ctx, name):
    queue, message = getattr(ctx, name)(), ["as it was"]
    threads = psutil.Process().num_threads()
    queue.put(message)
    message.clear()
    assert (queue.empty(), queue.get_nowait()) == (False, ["as it was"])
    assert psutil.Process().num_threads() == threads


def test_unpicklable_object_raises_in_put_and_takes_no_place():
    queue = mp.JoinableQueue(1)
    with pytest.raises(TypeError, match="cannot pickle"):
        queue.put(threading.Lock())
    with pytest.raises(RuntimeError, match="non-leaf"):
        queue.put(torch.ones(2, requires_grad=True) * 2)
    queue.join()
    queue.put_nowait("fits")
    assert queue.get_nowait() == "fits"


@pytest.mark.parametrize("make", [np.ones, bytearray, bytes], ids=["array", "bytearray", "bytes"])
def test_large_values_wait_in_the_pool(make):
    queue = mp.Queue()
    queue.put(make(4 * MIB))
    assert mp.stats().live_bytes >= 4 * MIB
    assert len(queue.get_nowait()) == 4 * MIB
    assert mp.stats().live_bytes == 0


def test_array_travels_by_value():
    queue, array = mp.Queue(), np.zeros(MIB)
    queue.put(array)
    array += 1
    first = queue.get_nowait()
    queue.put(first)
    first += 2
    second = queue.get_nowait()
    assert [set(np.unique(a)) for a in (array, first, second)] == [{1}, {2}, {0}]


def test_received_array_is_private_across_a_fork(fork):
    queue = mp.Queue()
    queue.put(np.zeros(MIB))
    array = queue.get_nowait()
    finish(start(fork, array.fill, 1))
    assert not array.any()


def test_many_queues_can_be_made_and_dropped():
    for i in range(3000):
        queue = mp.Queue()
        queue.put(i)
        assert queue.get_nowait() == i
    assert mp.stats().resident_bytes <= 16 * MIB


def mappings_and_descriptors():
    with open("/proc/self/maps") as maps:
        return len(maps.readlines()), psutil.Process().num_fds()


def test_kept_tensors_cost_no_descriptors_or_mappings(peer):
    peer.call(keep, first=torch.ones(1000))
    mappings, descriptors = peer.call(mappings_and_descriptors)
    peer.call(keep, many=[torch.ones(1000) for _ in range(3000)])
    now = peer.call(mappings_and_descriptors)
    assert now[0] <= mappings + 30
    assert now[1] == descriptors


def test_received_storage_is_exactly_its_own_size(peer):
    lengths = [1, 63, 65, 4097, MIB + 1]
    assert [peer.call(torch.ones, n, dtype=torch.uint8).untyped_storage().nbytes() for n in lengths] == lengths


def test_torchs_own_shared_memory_stays_where_it_is_and_is_counted(fork, peer):
    kept["tensor"] = tensor = torch.empty(0).set_(torch.UntypedStorage._new_using_fd_cpu(400)).zero_()
    with Peer(fork) as earlier_sharer:
        peer.call(keep, tensor=tensor)
        earlier_sharer.call(fill, "tensor", 3)
    assert peer.call(values_in, kept.pop("tensor")) == [3]
    stats = mp.stats()
    assert (mp.is_pooled(tensor), stats.fallbacks, sum(stats.fallback_reasons.values())) == (False, 2, 2)


@pytest.mark.parametrize("method", ["_share_fd_cpu_", "_share_filename_cpu_"])
def test_torch_cannot_cut_a_pooled_storage_off_from_its_peers(peer, method):
    tensor = torch.zeros(100)
    peer.call(keep, tensor=tensor)
    with pytest.raises(RuntimeError, match="pool"):
        getattr(tensor.untyped_storage(), method)()
    peer.call(fill, "tensor", 3)
    assert values_in(tensor) == [3]


def test_message_can_be_loaded_again_while_its_tensor_lives(peer):
    message = dumps(torch.full((100,), 4.0))
    first = pickle.loads(message)
    assert pickle.loads(message).is_set_to(first)
    assert peer.call(pickle.loads, message).is_set_to(first)


def test_subclass_may_use_a_name_that_the_standard_queue_does_not():
    class Tagging(mp.queue.Queue):
        def _send(self, item):
            self.put(("tag", item))

    (queue := Tagging())._send({1})
    assert queue.get() == ("tag", {1})


@pytest.mark.parametrize("item", [1, {1}], ids=["plain", "pickled"])
def test_put_without_a_write_end_raises_and_sends_nothing(item):
    queue = mp.JoinableQueue()
    queue._writer.close()
    with pytest.raises(OSError, match="closed"):
        queue.put(item)
    assert queue.qsize() == 0
    queue.join()


def report_ends(queue, pipe):
    pipe.send((queue._reader.closed, queue._writer.closed))


@pytest.mark.parametrize("end", ["_reader", "_writer"])
def test_child_inherits_a_closed_end_as_closed(quick_ctx, end):
    queue, (here, there) = quick_ctx.Queue(), quick_ctx.Pipe()
    getattr(queue, end).close()
    finish(start(quick_ctx, report_ends, queue, there))
    assert here.recv() == (end == "_reader", end == "_writer")
