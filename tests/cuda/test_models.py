"""Messages of many tensors, and sharing a GPU's memory with torch's allocator and with other programs."""

import multiprocessing
import pickle
import random

import buffers
import pytest
import standins
import torch
from buffers import Stream, new, wait_for_live_bytes
from cuda_support import on_standins
from support import KIB, MIB, dumps, forget, keep, kill, mp

from zerolink_mp.cuda import _streams

on_sim = pytest.mark.tiers("sim")
with_torch = pytest.mark.tiers("sim", "gpu")


def host_waits():
    return sum(count for name, count in standins.calls().items() if name.endswith("Synchronize"))


def model_of(sizes):
    model = torch.nn.ParameterList(torch.empty(nbytes // 4, device="cuda") for nbytes in sizes)
    for number, parameter in enumerate(model):
        parameter.detach()[:1].copy_(torch.tensor([float(number)]))
    return model


def numbers_in(tensors):
    return [tensor.detach()[0].item() for tensor in tensors]


def send_on(channel, item):
    if channel == "pipe":
        return pickle.loads(dumps(item))
    queue = multiprocessing.Queue() if channel == "standard" else getattr(mp, channel)()
    queue.put(item)
    return queue.get()


@on_sim
@pytest.mark.parametrize("channel", ["pipe", "Queue", "SimpleQueue", "standard"])
def test_a_message_of_many_tensors_waits_once(pool, channel):
    mp.share(model_of([4]))
    model = model_of([KIB] * 30)
    item, before = {"model": model, "views": list(model.state_dict().values())}, host_waits()
    arrived = send_on(channel, item)
    assert (host_waits() - before, mp.stats().fallbacks) == (1, 0)
    assert numbers_in(arrived["model"]) == numbers_in(arrived["views"]) == list(range(30))


@on_sim
def test_pooled_tensors_share_one_wait_or_promise(mode):
    model, later = mp.share(model_of([KIB] * 30)), torch.ones(KIB // 4).cuda()
    with standins.held():
        model[0].detach().copy_(later)
        before = host_waits(), standins.calls()["cuStreamWriteValue64"]
        dumps(model)
        added = host_waits() - before[0], standins.calls()["cuStreamWriteValue64"] - before[1]
    assert added == ((1, 0) if mode == "sync" else (0, 1))


class Flushes:
    def __init__(self, target, source):
        self.target, self.source = target, source

    def __reduce__(self):
        self.target.copy_(self.source)
        return int, ()


@on_sim
def test_a_write_by_an_objects_pickling_is_waited_for(pool):
    first, second, later = (mp.share(torch.full((4,), value).cuda()) for value in (0.0, 0.0, 1.0))
    with standins.held():
        dumps([first, Flushes(second, later), second])
        assert not standins.pending()


class LeavesOut:
    def __init__(self, tensor):
        self.tensor = tensor

    def __getstate__(self):
        return {}


@with_torch
def test_a_tensor_that_the_pickle_leaves_out_is_not_moved(pool):
    sent, left_out = torch.ones(4).cuda(), torch.ones(4).cuda()
    dumps([sent, LeavesOut(left_out)])
    assert (mp.is_pooled(sent), mp.is_pooled(left_out)) == (True, False)


def dump_a_model():
    standins.hold()
    return dumps(model_of([KIB] * 5))


@on_sim
def test_a_model_outlives_its_killed_sender(pool, start_peer):
    message = (peer := start_peer()).call(dump_a_model)
    kill(peer.process)
    assert numbers_in(pickle.loads(message)) == list(range(5))


@on_sim
def test_a_sent_model_takes_little_more_than_its_size(pool):
    sizes = [9 * MIB, 9 * MIB, *[9 * MIB // 4] * 4, 3 * KIB] * 4
    dumps(model := model_of(sizes))
    assert standins.used_bytes() <= 1.15 * sum(sizes)
    assert numbers_in(model) == list(range(len(sizes)))


@on_sim
def test_a_stream_of_new_tensors_leaves_torch_its_cache(pool):
    for _ in range(12):
        pickle.loads(dumps(torch.empty(4 * MIB, dtype=torch.uint8, device="cuda")))
        wait_for_live_bytes(0)
    assert standins.calls()["cudaFree"] == 0


def test_blocks_of_any_size_fill_a_slab_and_leave_it_whole(pool):
    chance, storages = random.Random(1), [new(9 * MIB) for _ in range(7)]
    for _ in range(150):
        storages[chance.randrange(7)] = None
        mp.stats(0)
        storages[storages.index(None)] = new(chance.randrange(200 * KIB, 3 * MIB))
        mp._memory.check()
    assert mp.stats(0).resident_bytes == 64 * MIB
    storages.clear()
    wait_for_live_bytes(0)
    assert (new(64 * MIB).nbytes(), mp.stats(0).resident_bytes) == (64 * MIB, 64 * MIB)


@on_standins
@pytest.mark.parametrize("device", [None, 0])
def test_the_memory_is_free_when_empty_cache_returns(pool, start_peer, device):
    peer, storage, side = start_peer(), new(MIB), Stream()
    peer.call(keep, x=storage)
    peer.call(forget)
    peer.call(mp.empty_cache)
    with standins.held(side), side:
        buffers.fill(storage, 1)
        del storage
        mp.empty_cache(device)
        assert standins.used_bytes() == 0


def allocate(mib, device="cuda"):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=device)


@on_sim
def test_use_pool_can_have_what_torch_has_cached(pool):
    allocate(600)
    with mp.cuda.use_pool():
        assert mp.is_pooled(allocate(600))


@on_sim
def test_use_pool_can_have_what_it_has_cached_itself(pool):
    with mp.cuda.use_pool():
        survivor = torch.ones(4).cuda()
        assert all(mp.is_pooled(allocate(mib)) for mib in range(200, 600, 50))
    assert pickle.loads(dumps(survivor)).tolist() == [1] * 4


@on_sim
def test_torch_can_have_what_use_pool_has_cached(pool):
    with mp.cuda.use_pool():
        allocate(600)
    assert not mp.is_pooled(allocate(600))


@on_sim
def test_a_loop_keeps_its_segments(pool):
    for _ in range(6):
        with mp.cuda.use_pool():
            allocate(200)
    assert mp.stats(0).resident_bytes < 3 * 200 * MIB


@with_torch
def test_use_pool_and_empty_cache_work_inside_a_users_own_pool(pool):
    with torch.cuda.use_mem_pool(own := torch.cuda.MemPool()):
        with mp.cuda.use_pool():
            assert mp.is_pooled(allocate(1))
        mp.empty_cache()
        assert not mp.is_pooled(allocate(1))
    mp.empty_cache()
    assert (mp.stats(0).resident_bytes, own.use_count()) == (0, 1)


@on_sim
def test_growth_on_a_full_gpu_makes_no_context_on_another(pool):
    torch.cuda.set_device(1)
    mp.configure(limit="4G", device=1)
    allocate(600)
    mp.reserve("600M", device=1).result()  # on a new thread, whose current GPU is 0
    assert (mp.stats(1).resident_bytes, _streams.active_ordinals()) == (600 * MIB, [1])
