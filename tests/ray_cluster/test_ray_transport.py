"""`tensor_transport="zerolink"`, towards an actor on the same node and one on another."""

import asyncio
import os
import signal
import sys
import threading
import traceback

import psutil
import pytest
import ray
import torch
from ray.experimental import set_target_for_ref
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ray_support import (
    call,
    describe,
    every_kind,
    fallbacks,
    forget,
    hold,
    keep,
    own_stats,
    pattern,
    place_of,
    pool_id,
    recall,
    start_actor,
    visible_pools,
    wait_for_empty_pool,
)
from support import MIB, PATIENCE_S, wait_until

import zerolink_mp as mp
import zerolink_mp.ray
from zerolink_mp._memory import native
from zerolink_mp.ray._contents import take_apart
from zerolink_mp.ray._parcels import Shipment


def is_pattern(tensor, seed=0):
    return tensor.numel() > 0 and torch.equal(tensor, pattern(tensor.numel(), seed))


def test_the_two_nodes_cannot_reach_each_others_pools(near, far):
    near_pool, far_pool = call(near, pool_id), call(far, pool_id)
    assert visible_pools().keys() & {near_pool, far_pool} == {near_pool}
    assert call(far, visible_pools).keys() & {near_pool, far_pool} == {far_pool}


def test_on_one_node_a_tensor_is_the_same_memory(sender, near):
    zerolink_mp.ray.register()  # a second time
    before = call(near, own_stats).fallbacks
    ref = sender.send.remote(lambda: keep(pattern(MIB)))
    assert call(near, is_pattern, ref)
    assert call(near, place_of, ref) == call(sender, lambda: place_of(recall()))
    call(near, lambda tensor: hold(tensor.fill_(7)), ref)
    assert call(sender, lambda: recall().unique().tolist()) == [7]
    assert call(near, own_stats).fallbacks == before


def test_between_nodes_ray_carries_it_and_the_receiver_counts_that(sender, far):
    before = fallbacks(far, "ray_carried")
    ref = sender.send.remote(pattern, 4 * MIB)
    assert call(far, lambda tensor: (is_pattern(tensor), mp.is_pooled(tensor), tensor.zero_().any().item()), ref) == (
        True,
        True,
        False,
    )
    assert fallbacks(far, "ray_carried") == before + 1
    assert call(far, is_pattern, ref)


def test_every_kind_of_tensor_arrives_as_it_was(sender, receiver):
    assert call(receiver, describe, sender.send.remote(every_kind)) == describe(every_kind())


def test_a_result_without_tensors_arrives(sender, receiver):
    assert call(receiver, lambda value: value, sender.send.remote(lambda: {"a": 1})) == {"a": 1}


def test_views_of_one_storage_stay_views(sender, receiver):
    def views():
        base = torch.arange(1000, dtype=torch.int32)
        return base[101:200], base.view(torch.int64)[60:70], base.view(torch.uint8)[403:]

    def write_through_first(tensors):
        tensors[0].fill_(-1)
        return tensors[1].unique().tolist(), tensors[2][:2].tolist(), tensors[2][-4:].tolist()

    assert call(receiver, write_through_first, sender.send.remote(views)) == ([-1], [0, 255], [231, 3, 0, 0])


def test_only_the_covered_part_of_a_storage_crosses_the_network(sender, far):
    ref = sender.send.remote(lambda: pattern(MIB)[5000:5100])
    values, nbytes = call(far, lambda tensor: (tensor.tolist(), tensor.untyped_storage().nbytes()), ref)
    assert values == pattern(MIB)[5000:5100].tolist()
    assert nbytes < 400 + 64


def test_the_driver_gets_a_result_from_either_node(receiver):
    assert is_pattern(ray.get(receiver.send.remote(pattern, MIB)))


def test_a_target_buffer_is_filled(receiver):
    ref, target = receiver.send.remote(pattern, 1000), torch.zeros(1000, dtype=torch.int32)
    set_target_for_ref(ref, [target])
    assert ray.get(ref) is target
    assert is_pattern(target)


@pytest.mark.skipif(not hasattr(ray.experimental.rdt.rdt_manager, "RDTSource"), reason="this Ray lets only actors put")
def test_the_driver_can_put_a_tensor(receiver):
    ref = ray.put(pattern(MIB), _tensor_transport="zerolink")
    assert call(receiver, is_pattern, ref)
    del ref
    wait_until(lambda: own_stats().live_bytes == 0)


def test_a_forwarded_tensor_is_not_copied_and_outlives_its_first_reference(sender, near, far):
    first = sender.send.remote(pattern, MIB)
    place, second = call(sender, place_of, first), near.send.remote(lambda tensor: tensor, first)
    del first
    assert place_of(ray.get(second)) == place
    assert call(far, is_pattern, second)


def test_actors_on_two_nodes_can_receive_from_each_other_at_once(near, far):
    from_near = [near.send.remote(pattern, MIB // 4, seed) for seed in range(8)]
    from_far = [far.send.remote(pattern, MIB // 4, seed) for seed in range(8)]
    ray.wait(from_near + from_far, num_returns=16)
    checks = [
        actor.call.remote(is_pattern, refs[seed], seed)
        for seed in range(8)
        for actor, refs in ((near, from_far), (far, from_near))
    ]
    assert ray.get(checks, timeout=PATIENCE_S) == [True] * 16


def test_a_stream_reuses_blocks_and_never_mixes_them_up(sender, near):
    checks = [near.call.remote(is_pattern, sender.send.remote(pattern, 50_000, seed), seed) for seed in range(150)]
    assert ray.get(checks, timeout=PATIENCE_S) == [True] * 150


def test_a_lease_lasts_as_long_as_the_reference_or_a_receivers_tensor(sender, near):
    ref = sender.send.remote(pattern, MIB)
    assert call(near, is_pattern, ref)
    assert call(sender, own_stats).live_bytes == 4 * MIB
    call(near, hold, ref)
    del ref
    wait_until(lambda: call(sender, lambda: not zerolink_mp.ray._transport._shipments))
    assert call(near, is_pattern, sender.send.remote(pattern, MIB, 1), 1)
    assert call(near, lambda: is_pattern(recall()))
    call(near, forget)
    wait_for_empty_pool(sender)


def test_a_large_tensors_old_buffer_goes_while_the_tensor_stays(sender, near):
    def private_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    before = call(sender, private_bytes)
    assert call(near, is_pattern, sender.send.remote(lambda: keep(pattern(16 * MIB))))
    wait_until(lambda: call(sender, private_bytes) < before + 32 * MIB)
    assert call(sender, lambda: mp.is_pooled(recall()) and recall()[:1000].equal(pattern(1000)))


def test_a_reference_that_nobody_reads_frees_its_block(sender):
    ref = sender.send.remote(pattern, MIB)
    wait_until(lambda: call(sender, own_stats).live_bytes == 4 * MIB)
    del ref
    wait_for_empty_pool(sender)


def test_memory_that_others_alias_is_copied_and_stays_aliased(sender, receiver, tmp_path):
    def aliased():
        array = keep(torch.arange(10).numpy())
        in_file = torch.from_file(str(tmp_path / "file"), shared=True, size=10, dtype=torch.int64).fill_(4)
        in_torch = torch.full((10,), 5)
        in_torch.untyped_storage()._share_fd_cpu_()
        return keep(torch.from_numpy(array), "tensor"), in_file, in_torch

    before = fallbacks(sender, "ray_copied")
    ref = sender.send.remote(aliased)
    for _ in range(2):
        assert call(receiver, lambda tensors: [t.sum().item() for t in tensors], ref) == [45, 40, 50]
    assert fallbacks(sender, "ray_copied") == before + 3
    assert call(sender, lambda: recall().fill(1) or recall("tensor").sum().item()) == 10


def test_a_full_pool_raises_in_the_receiver_and_the_sender_carries_on(sender, receiver):
    limit = call(sender, own_stats).limit_bytes
    call(sender, lambda: mp.configure(limit="2M"))
    try:
        with pytest.raises(Exception, match="PoolExhaustedError: cannot allocate 4 MiB"):
            call(receiver, is_pattern, sender.send.remote(pattern, MIB))
        assert call(receiver, is_pattern, sender.send.remote(pattern, 100))
    finally:
        call(sender, lambda: mp.configure(limit=limit))


def test_verify_catches_a_write_after_the_send(sender, receiver):
    call(sender, lambda: mp.configure(verify=True))
    try:
        ref = sender.send.remote(lambda: keep(pattern(1000)))
        assert call(receiver, is_pattern, ref)
        call(sender, lambda: recall()[500:501].add_(1).item())
        with pytest.raises(Exception, match=r"IntegrityError: .* changed between its send and its receipt"):
            call(receiver, is_pattern, ref)
    finally:
        call(sender, lambda: mp.configure(verify=False))


def test_a_killed_receiver_gives_back_what_it_held(nodes, sender):
    victim = start_actor(nodes[0])
    call(victim, hold, sender.send.remote(pattern, MIB))
    wait_until(lambda: call(sender, lambda: not zerolink_mp.ray._transport._shipments))
    assert call(sender, own_stats).live_bytes == 4 * MIB
    os.kill(call(victim, os.getpid), signal.SIGKILL)
    wait_for_empty_pool(sender)


def test_a_killed_senders_memory_goes_but_for_what_was_received(nodes, near, far):
    victim = start_actor(nodes[0])
    pool = call(victim, pool_id)
    small, large = victim.send.remote(pattern, MIB), victim.send.remote(pattern, 16 * MIB)
    call(near, hold, small)
    ray.wait([large])
    assert visible_pools()[pool] > 68 * MIB

    os.kill(call(victim, os.getpid), signal.SIGKILL)
    wait_until(lambda: visible_pools()[pool] < 16 * MIB, describe=visible_pools)
    assert call(near, lambda: is_pattern(recall()))
    for actor in (near, far):
        with pytest.raises(Exception, match=r"LeaseExpiredError: .* the process that made them has ended"):
            call(actor, is_pattern, large)
    call(near, forget)
    wait_until(lambda: pool not in visible_pools())


def test_an_actor_without_a_pool_sends_and_receives_by_value(nodes, sender):
    off = start_actor(nodes[0], runtime_env={"env_vars": {"ZEROLINK_DISABLE": "1"}})
    assert call(off, lambda t: (is_pattern(t), mp.is_pooled(t)), sender.send.remote(pattern, MIB)) == (True, False)
    assert call(sender, is_pattern, off.send.remote(pattern, MIB))


def test_an_unresizable_storage_is_not_copied_while_another_thread_moves_it(nodes):
    tensor, parcels = torch.frombuffer(bytearray(64), dtype=torch.uint8), []
    native.moving[tensor.untyped_storage()] = threading.get_ident()  # as a first send does
    thread = threading.Thread(target=lambda: parcels.append(shipment.by_handle()))
    shipment = Shipment(take_apart(tensor), verify=False)
    thread.start()
    wait_until(
        lambda: parcels or "copy_on_host" in str(traceback.extract_stack(sys._current_frames().get(thread.ident)))
    )
    tensor.fill_(2)
    del native.moving[tensor.untyped_storage()]
    thread.join()
    assert parcels[0].open().assemble().tolist() == [2] * 64


def test_an_async_actor_works_again_after_a_restart(nodes, near, far):
    @ray.remote(num_cpus=0, max_restarts=1, max_task_retries=-1)
    class Restarting:
        def __init__(self):
            zerolink_mp.ray.register()

        @ray.method(tensor_transport="zerolink")
        async def negate(self, tensor):
            await asyncio.sleep(0)
            return -tensor

        async def pid(self):
            return os.getpid()

    actor = Restarting.options(scheduling_strategy=NodeAffinitySchedulingStrategy(nodes[0], soft=False)).remote()
    pid = ray.get(actor.pid.remote())
    old = actor.negate.remote(near.send.remote(torch.ones, 3))
    assert call(far, torch.Tensor.tolist, old) == [-1] * 3
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: ray.get(actor.pid.remote()) != pid)
    for other in (near, far):
        assert call(other, torch.Tensor.tolist, actor.negate.remote(other.send.remote(torch.ones, 3))) == [-1] * 3
    with pytest.raises(Exception, match="LeaseExpiredError"):
        call(far, torch.Tensor.tolist, old)
