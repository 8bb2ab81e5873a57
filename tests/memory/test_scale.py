"""A million tensors, a tensor over 4 GiB, 256 members, and the hard limits. The small variants run by default."""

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
    forget,
    keep,
    kept,
    kill,
    receive,
    start,
    stay,
    values_in,
    wait_for_live_bytes,
)

import zerolink_mp as mp
from zerolink_mp import _memory


def add_batch(tensors):
    kept.setdefault("tensors", []).extend(tensors)


def count_right_values():
    return sum(tensor.item() == i for i, tensor in enumerate(kept["tensors"]))


@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_many_live_tensors_keep_their_values_and_come_back(peer, count):
    for first in range(0, count, 10_000):
        peer.call(add_batch, [torch.tensor(i) for i in range(first, first + 10_000)])
    assert mp.stats().live_blocks == peer.call(count_right_values) == count
    assert mp.stats().resident_bytes <= 256 * count + 4 * MIB
    _memory.check()
    kill(peer.process)
    wait_for_live_bytes(0)


def read_and_mark(positions):
    found = kept["tensor"][positions].tolist()
    kept["tensor"][-1] = 99
    return found, kept["tensor"].untyped_storage().nbytes()


@pytest.mark.slow
def test_tensor_over_4_gib_is_moved_and_shared_whole(peer):
    if psutil.virtual_memory().available < 10 * GIB:
        pytest.skip("needs 10 GiB of free memory")
    size = 4 * GIB + MIB + 3
    positions = [0, 2 * GIB - 1, 2 * GIB, 4 * GIB - 1, 4 * GIB, size - 1]
    tensor = torch.empty(size, dtype=torch.uint8)
    tensor[positions] = torch.arange(1, 7, dtype=torch.uint8)
    peer.call(keep, tensor=tensor)
    assert peer.call(read_and_mark, positions) == ([1, 2, 3, 4, 5, 6], size)
    assert (tensor[-1], mp.is_pooled(tensor)) == (99, True)
    assert peer.call(torch.Tensor.tolist, tensor[-2:])[1] == 99


def report_and_stay(queue, common, rank):
    common[rank] = rank
    own = mp.empty(100).fill_(rank)
    queue.put(own)
    stay()


@pytest.mark.parametrize("count", [20, pytest.param(256, marks=pytest.mark.slow)])
def test_many_members_hold_one_block_together(fork, count):
    queue, common = fork.Queue(), mp.empty(count, dtype=torch.int64)
    members = [start(fork, report_and_stay, queue, common, rank) for rank in range(count)]
    assert sorted(values_in(queue.get(timeout=PATIENCE_S)) for _ in members) == [[rank] for rank in range(count)]
    assert common.tolist() == list(range(count))
    del common
    assert mp.stats().live_blocks == count + 1
    kill(*members[:-1])
    assert mp.stats().live_blocks == 2
    kill(members[-1])
    wait_for_live_bytes(0)


@pytest.mark.slow
def test_places_of_departed_members_are_used_again(fork):
    queue = fork.Queue()
    for i in range(3000):
        finish(start(fork, lambda i: queue.put(torch.tensor(i)), i))
        assert queue.get_nowait() == i


def allocate_and_report(report):
    try:
        kept["tensor"] = mp.empty(1)
        report.send("joined")
    except mp.PoolExhaustedError as error:
        report.send(str(error))
    stay()


@pytest.mark.slow
def test_member_past_the_limit_gets_an_error_and_a_place_when_one_is_free(fork):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    (here, there), members, answer = fork.Pipe(), [], "joined"
    while answer == "joined" and len(members) < 1100:
        members.append(start(fork, allocate_and_report, there))
        answer = receive(here)
    assert "1023 member processes" in answer
    kill(members[0])
    members[0] = start(fork, allocate_and_report, there)
    assert receive(here) == "joined"
    kill(*members)


def dump_from_a_new_family():
    _memory.start_new_family()
    return dumps(torch.ones(1))


def load_and_hold(message):
    add_batch([pickle.loads(message)])


def allow_all_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@pytest.mark.slow
def test_pool_past_the_limit_is_refused_until_another_is_let_go(fork, peer):
    peer.call(allow_all_descriptors)

    def receive_from_a_stranger():
        with Peer(fork) as stranger:
            peer.call(load_and_hold, stranger.call(dump_from_a_new_family))

    with pytest.raises(mp.PoolExhaustedError, match="1,024"):
        for _ in range(1025):
            receive_from_a_stranger()
    assert len(peer.call(held_values)) >= 1020
    peer.call(forget)
    receive_from_a_stranger()
    assert peer.call(held_values) == [1]


def held_values():
    return [tensor.item() for tensor in kept["tensors"]]
