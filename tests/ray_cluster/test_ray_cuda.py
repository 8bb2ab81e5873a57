"""CUDA tensors under Ray. These use only copies, so that they run on the simulated driver, which has no kernels."""

import os
import signal

import pytest
import ray
import standins
import torch
from ray_support import (
    GPUS,
    call,
    fallbacks,
    forget,
    hold,
    keep,
    own_stats,
    pattern,
    recall,
    start_actor,
    wait_for_empty_pool,
    when_ready,
)
from support import MIB, wait_until

import zerolink_mp as mp
from zerolink_mp.ray import WorkerGroup

pytestmark = pytest.mark.skipif(GPUS == 0, reason="needs ZEROLINK_TEST_CUDA=sim, or gpu with two of them")


def seeing(gpus, node, **variables):
    variables |= {"CUDA_VISIBLE_DEVICES": gpus, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    return start_actor(node, runtime_env={"env_vars": variables})


def on_gpu(seed=0, device="cuda:0"):
    return pattern(MIB, seed).to(device)


def look(tensor, seed=0):
    return str(tensor.device), mp.is_pooled(tensor), torch.equal(tensor.cpu(), pattern(MIB, seed))


def uuid(device=None):
    return str(torch.cuda.get_device_properties(device).uuid)


@pytest.fixture(scope="module")
def gpu_actors(nodes):
    actors = {
        "sender": seeing("0,1", nodes[0], ZEROLINK_CUDA="vmm"),
        "reversed": seeing("1,0", nodes[0], ZEROLINK_CUDA="vmm"),
        "other gpu": seeing("1", nodes[0]),
        "other node": seeing("0,1", nodes[1]),
    }
    return when_ready(actors)


@pytest.fixture
def source(gpu_actors):
    yield gpu_actors["sender"]
    for actor in gpu_actors.values():
        call(actor, forget)
    for actor in gpu_actors.values():
        wait_for_empty_pool(actor, "cuda:0")
        wait_for_empty_pool(actor)


def test_actors_that_see_one_gpu_share_its_memory_whatever_they_number_it(source, gpu_actors):
    receiver = gpu_actors["reversed"]
    ref = source.send.remote(lambda: keep(on_gpu()))
    for _ in range(2):
        assert call(receiver, look, ref) == ("cuda:1", True, True)
    call(receiver, lambda tensor: hold(tensor.copy_(pattern(MIB, 1))), ref)
    assert call(source, lambda: look(recall(), 1)) == ("cuda:0", True, True)
    assert call(source, own_stats, "cuda:0").live_bytes == 4 * MIB
    assert fallbacks(receiver, "ray_carried") == 0


@pytest.mark.parametrize("where", ["other gpu", "other node"])
def test_a_gpu_that_is_out_of_reach_is_carried_by_ray(source, gpu_actors, where):
    receiver = gpu_actors[where]
    before = fallbacks(receiver, "ray_carried")
    assert call(receiver, look, source.send.remote(on_gpu)) == ("cuda:0", True, True)
    assert fallbacks(receiver, "ray_carried") == before + 1


def test_a_tensor_from_a_gpu_that_it_cannot_see_lands_on_the_actors_current_gpu(nodes):
    def from_afar():
        # The test's nodes have the same GPUs, where real ones have none in common.
        mp.ray._by_value._uuid = lambda device: "of another node"
        return on_gpu(), torch.empty(0, device="cuda")

    def report(tensors):
        return look(tensors[0]), str(tensors[1].device), mp.cuda._streams.active_ordinals()

    sender, receiver = seeing("0", nodes[0]), seeing("0,1", nodes[1])
    when_ready({"sender": sender, "receiver": receiver})
    call(receiver, lambda: torch.cuda.set_device(1))
    assert call(receiver, report, sender.send.remote(from_afar)) == (("cuda:1", True, True), "cuda:1", [1])


@pytest.mark.parametrize("where", ["reversed", "other node"])
def test_host_and_cuda_tensors_and_views_travel_together(source, gpu_actors, where):
    def mixed():
        base = on_gpu()
        return pattern(10), base[100:200], base[150:], torch.empty(0, device="cuda")

    def report(tensors):
        gap = tensors[2].data_ptr() - tensors[1].data_ptr()
        return [tensor.device.type for tensor in tensors], gap, tensors[0].tolist(), tensors[1].cpu().tolist()

    expected = ["cpu", "cuda", "cuda", "cuda"], 200, pattern(10).tolist(), pattern(MIB)[100:200].tolist()
    assert call(gpu_actors[where], report, source.send.remote(mixed)) == expected


@pytest.mark.skipif(GPUS != 2, reason="holds back a stream of the simulated driver")
def test_a_receiver_waits_for_the_senders_queued_work(source, gpu_actors):
    def unfinished():
        result, values = mp.empty(MIB, dtype=torch.int32, device="cuda:0"), keep(on_gpu(3))
        standins.hold()
        return result.copy_(values)

    ref = source.send.remote(unfinished)
    call(gpu_actors["reversed"], hold, ref)
    assert call(source, standins.pending) > 0
    answer = gpu_actors["reversed"].call.remote(lambda: look(recall(), 3))
    assert not ray.wait([answer], timeout=0.5)[0]
    call(source, standins.release)
    assert ray.get(answer) == ("cuda:1", True, True)


def test_a_received_cuda_tensor_outlives_its_killed_sender(nodes, source):
    victim = seeing("0,1", nodes[0])
    call(source, hold, victim.send.remote(on_gpu))
    pid = call(victim, lambda: torch.cuda.synchronize() or os.getpid())
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: call(source, lambda: all(n.maker_pid != pid for n in mp.ray._neighbours._kept.values())))
    assert call(source, lambda: look(recall())) == ("cuda:0", True, True)
    if GPUS == 2:
        before = call(source, standins.used_bytes)
        call(source, forget)
        wait_until(lambda: call(source, standins.used_bytes) < before, 15)


def test_a_gpu_without_a_pool_is_carried_by_ray_and_no_gpu_is_an_error(nodes, source):
    assert call(source, look, seeing("0,1", nodes[0], ZEROLINK_CUDA="torch").send.remote(on_gpu)) == (
        "cuda:0",
        True,
        True,
    )
    with pytest.raises(Exception, match="this process sees no GPU"):
        call(seeing("", nodes[0]), look, source.send.remote(on_gpu))


@pytest.mark.skipif(not hasattr(ray.experimental.rdt.rdt_manager, "RDTSource"), reason="this Ray lets only actors put")
def test_the_driver_can_put_a_cuda_tensor_for_another_node(source, gpu_actors):
    assert call(gpu_actors["other node"], look, ray.put(on_gpu(), _tensor_transport="zerolink"))[1:] == (True, True)


def test_a_group_takes_listed_gpus_in_turn_and_shares_one_broadcast(nodes):
    def work(seed):
        return uuid(), look(shared.value), on_gpu(seed, "cuda")

    with WorkerGroup(2, devices=[0, 1]) as group:
        shared = group.broadcast(on_gpu())
        for seed, (gpu, seen, result) in enumerate(group.map(work, range(2))):
            assert (gpu, seen, look(result, seed)) == (uuid(seed), ("cuda:0", True, True), (f"cuda:{seed}", True, True))
        assert [stats.fallback_reasons for stats in group.stats()[nodes[0]].values()] == [{}, {}]


def test_by_default_ray_gives_each_worker_a_gpu_and_each_gpu_one_copy(nodes):
    with WorkerGroup(4) as group:
        shared = group.broadcast(on_gpu())
        seen = group.map(lambda _: (uuid(), torch.cuda.device_count(), look(shared.value)), range(4))
        assert sorted(seen) == sorted([(uuid(gpu), 1, ("cuda:0", True, True)) for gpu in (0, 1)] * 2)
        assert sorted(stats.live_bytes for stats in group.stats("cuda:0")[nodes[0]].values()) == [0, 0, 0, 4 * MIB]
