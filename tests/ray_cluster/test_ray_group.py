"""`WorkerGroup`, with two workers on the driver's node and two on another."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
import torch
from ray_support import GPUS, describe, every_kind, live_bytes, pattern, place_of
from support import MIB, PATIENCE_S, wait_until

import zerolink_mp as mp
from zerolink_mp.ray import WorkerDiedError, WorkerGroup, _by_value, _parcels

# A map gives its first items to the workers one each, so a map over this reaches them all.
EACH = range(4)


def node():
    return ray.get_runtime_context().get_node_id()


def test_stats_are_by_node_and_worker(nodes, group):
    stats = group.stats()
    assert {node_id: len(workers) for node_id, workers in stats.items()} == dict.fromkeys(nodes, 2)
    assert sorted(index for workers in stats.values() for index in workers) == [0, 1, 2, 3]
    assert {s.limit_bytes for workers in stats.values() for s in workers.values()} == {64 * MIB}


def test_map_keeps_the_order_and_takes_several_iterables(group):
    offset = torch.tensor(100)

    def work(tensor, delay):
        time.sleep(delay)
        return tensor + offset

    results = group.map(work, (pattern(10_000, seed) for seed in range(30)), [0.2] + [0] * 40)
    assert len(results) == 30
    assert all(torch.equal(result, pattern(10_000, seed) + 100) for seed, result in enumerate(results))
    assert group.map(work, [], []) == []


def test_every_kind_of_tensor_goes_out_and_comes_back(group):
    results = group.map(lambda kinds: (describe(kinds), kinds), [every_kind() for _ in EACH])
    expected = describe(every_kind())
    assert [(seen, describe(returned)) for seen, returned in results] == [(expected, expected)] * 4


def test_arguments_and_results_are_not_copied_on_the_drivers_node(nodes, group):
    def work(tensor):
        result = mp.empty(1000).fill_(1)
        return node(), place_of(tensor), place_of(result), result

    tensors = [pattern(1000, seed) for seed in EACH]
    shared = [
        (where, place_of(tensor) == seen, place_of(result) == made)
        for tensor, (where, seen, made, result) in zip(tensors, group.map(work, tensors), strict=True)
    ]
    assert sorted(shared) == sorted([(nodes[0], True, True), (nodes[1], False, False)] * 2)


def test_object_references_pass_through_items(group):
    assert group.map(lambda refs: ray.get(refs[0]), [[ray.put(number)] for number in EACH]) == list(EACH)


def test_a_broadcast_is_one_copy_on_each_node_until_its_handle_goes(nodes, group):
    shared = group.broadcast({"weights": pattern(2 * MIB)})

    def look(handle):
        weights = handle.value["weights"]
        return node(), place_of(weights), torch.equal(weights, pattern(2 * MIB))

    seen = set(group.map(look, [shared] * 4))
    assert sorted((where, right) for where, _, right in seen) == sorted((where, True) for where in nodes)
    assert look(shared) in seen
    assert sorted(live_bytes(group).values()) == [0, 0, 0, 8 * MIB, 8 * MIB]
    del shared
    wait_until(lambda: not any(live_bytes(group).values()))


def test_a_broadcast_shared_list_is_one_copy_on_each_node(group):
    shared = group.broadcast(mp.SharedList(f"{number:1000}" for number in range(1000)))
    assert group.map(lambda index: int(shared.value[index]), [0, 1, 500, -1]) == [0, 1, 500, 999]
    assert sorted(nbytes // 1_000_000 for nbytes in live_bytes(group).values()) == [0, 0, 0, 1, 1]


def test_a_broadcast_is_a_snapshot_that_keeps_tied_weights(group):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)).eval()
    model[2].weight = model[0].weight
    batch = torch.randn(2, 8)
    expected, shared = model(batch), group.broadcast(model)
    model[0].weight.data.zero_()
    assert not mp.is_pooled(model[0].weight)
    for output, tied in group.map(
        lambda x: (shared.value(x), shared.value[0].weight is shared.value[2].weight), [batch] * 4
    ):
        assert tied
        torch.testing.assert_close(output, expected)


def test_a_failure_is_raised_as_itself_and_leaves_nothing_behind(group):
    def work(number, tensor):
        if number == 5:
            raise KeyError("item five")
        return tensor + 1

    with pytest.raises(KeyError, match="item five"):
        group.map(work, range(12), (pattern(1000) for _ in range(12)))
    with pytest.raises(TypeError, match="pickle"):
        group.map(lambda _: threading.Lock(), EACH)
    with pytest.raises(TypeError, match="takes a function first"):
        group.map(EACH, abs)
    assert group.map(abs, [-1, -2]) == [1, 2]


def test_the_limit_holds_in_each_worker(group):
    with pytest.raises(mp.PoolExhaustedError, match="cannot allocate 80 MiB"):
        group.map(lambda _: torch.empty(20 * MIB), EACH)
    with pytest.raises(mp.PoolExhaustedError, match="cannot allocate 80 MiB"):
        group.broadcast(torch.zeros(20 * MIB))


def test_threads_take_turns(group):
    with ThreadPoolExecutor(3) as threads:
        sums = threads.map(lambda n: sum(group.map(torch.sum, [torch.full((10,), n)] * 6)).item(), range(6))
        assert list(sums) == [60 * n for n in range(6)]


def test_a_driver_that_cannot_join_a_pool_gets_copies(group, monkeypatch):
    monkeypatch.setattr("zerolink_mp.ray._parcels.claim", lambda handles: None)
    before = mp.stats().fallback_reasons.get("ray_carried", 0)
    assert all(torch.equal(t, pattern(1000, seed)) for seed, t in enumerate(group.map(pattern, [1000] * 4, EACH)))
    assert mp.stats().fallback_reasons["ray_carried"] == before + 4


def test_a_worker_that_dies_is_reported_and_replaced_with_the_broadcasts(nodes, group):
    shared = group.broadcast(pattern(MIB))
    before = group.map(lambda _: (node(), os.getpid()), EACH)
    # Kill the worker whose pool has the second node's copy. The copy must outlive the process that made that pool.
    holder = next(index for index, s in group.stats()[nodes[1]].items() if s.live_bytes)
    victim = before[holder]

    def work(number):
        if (node(), os.getpid()) == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(
        WorkerDiedError, match=rf"worker {holder} \(pid {victim[1]} on node {nodes[1]}\) died while it ran"
    ):
        group.map(work, EACH)
    # One that dies between calls is replaced without an error.
    idle = next(worker for worker in before if worker[0] == nodes[0])
    os.kill(idle[1], signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(idle[1]))

    after = group.map(lambda _: (node(), os.getpid(), place_of(shared.value), shared.value.equal(pattern(MIB))), EACH)
    assert {row[:2] for row in after} & set(before) == set(before) - {victim, idle}
    assert len({row[:2] for row in after}) == 4
    assert len({row[2] for row in after}) == len({row[0] for row in after})
    assert all(row[3] for row in after)


def test_verify_catches_a_changed_tensor_in_both_directions(nodes, monkeypatch):
    def spoil(parcel):
        tensors = parcel.copy.land() if parcel.copy else _parcels.claim(parcel.handles)
        tensors[0] += 1
        return parcel._replace(copy=_by_value.copy_of(tensors)) if parcel.copy else parcel

    for_node, open_parcel = _parcels.Shipment.for_node, _parcels.Parcel.open
    with WorkerGroup(1, devices="cpu", verify=True) as group:
        assert group.map(torch.neg, [torch.ones(3)])[0].tolist() == [-1] * 3
        with monkeypatch.context() as patch, pytest.raises(mp.IntegrityError):
            patch.setattr(_parcels.Shipment, "for_node", lambda *arguments: spoil(for_node(*arguments)))
            group.map(len, [torch.ones(3)])
        with monkeypatch.context() as patch, pytest.raises(mp.IntegrityError):
            patch.setattr(_parcels.Parcel, "open", lambda parcel: open_parcel(spoil(parcel)))
            group.map(torch.ones, [3])


def test_shutdown_ends_a_busy_worker_and_leaves_results_and_the_cluster(nodes, tmp_path):
    def sleep(_):
        (tmp_path / "asleep").touch()
        time.sleep(3600)

    with WorkerGroup(1, devices="cpu") as group, ThreadPoolExecutor(1) as thread:
        shared = group.broadcast(pattern(1000))
        ((result, actor_id),) = group.map(lambda _: (shared.value + 0, ray.get_runtime_context().get_actor_id()), [0])
        sleeping = thread.submit(group.map, sleep, [0])
        wait_until((tmp_path / "asleep").exists)
        group.shutdown()
        with pytest.raises(RuntimeError, match="has been shut down"):
            sleeping.result(PATIENCE_S)
    wait_until(lambda: ray._private.state.actors(actor_id)["State"] == "DEAD")
    assert torch.equal(result, pattern(1000))
    with pytest.raises(RuntimeError, match="has been shut down"):
        group.stats()
    with pytest.raises(LookupError, match="until shutdown"):
        _ = shared.value


def test_a_worker_that_does_not_start_in_time_is_an_error(nodes):
    with pytest.raises(TimeoutError, match="1 of 1 workers did not start within 0 s"):
        WorkerGroup(1, devices="cpu", start_timeout=0)


@pytest.mark.skipif(GPUS != 0, reason="needs a cluster without GPUs")
def test_asking_for_gpus_that_the_cluster_lacks_fails_at_once(nodes):
    with pytest.raises(ValueError, match="the Ray cluster has none"):
        WorkerGroup(1, devices="cuda")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("num_workers", value) for value in (0, 1.5, True, "2")),
        *(("devices", value) for value in ("gpu", [], [-1], 2, ["meta"])),
        ("limit", "lots"),
        ("verify", "perhaps"),
        ("start_timeout", -1),
    ],
)
def test_a_bad_argument_is_named_before_ray_is_touched(name, value, monkeypatch):
    monkeypatch.delattr(ray, "is_initialized")
    with pytest.raises(ValueError, match=name):
        WorkerGroup(**{"num_workers": 1, name: value})
