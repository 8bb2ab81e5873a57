"""A tensor from another program's pool lasts as long as its message, and is the same memory where anyone could tell."""

import pickle

import pytest
import support
import torch
from support import (
    KIB,
    MIB,
    Peer,
    address,
    dumps,
    finish,
    kept,
    kill,
    start,
    values_in,
    wait_for_live_bytes,
    wait_until,
)

import zerolink_mp as mp
from zerolink_mp._base.extension import lib, native
from zerolink_mp._memory import home, start_new_family


@pytest.fixture(params=["Queue", "SimpleQueue", "Pipe"])
def channel(request, isolation):
    """It is in the test's pool. A peer that is started later has `send` among what it keeps."""
    if request.param == "Pipe":
        reader, writer = mp.Pipe(duplex=False)
        kept.update(send=writer.send, receive=reader.recv)
    else:
        queue = getattr(mp, request.param)()
        kept.update(send=queue.put, receive=queue.get)
    reader = writer = queue = None
    yield
    kept.clear()
    mp.empty_cache()  # leaves the other pools


@pytest.fixture
def outsider(channel, fork):
    with Peer(fork) as peer:
        peer.call(start_new_family)
        peer.call(mp.configure, grace=0)
        yield peer


def pool_of(tensor):
    return native.lease_of(tensor.untyped_storage()).pool


def make(how):
    """Each way gives a tensor of fives. An array over its block keeps a pooled one from moving."""
    tensor = torch.full((MIB // 4,), 5.0)
    if how != "private":
        mp.share(tensor)
    kept["tensor"] = torch.nn.Parameter(tensor) if how == "parameter" else tensor
    if how in ("viewed", "parameter"):
        kept["array"] = tensor.numpy()


def send(times=1):
    for _ in range(times):
        kept["send"](kept["tensor"])


def drop():
    del kept["tensor"]
    kept.pop("array", None)


def live_bytes():
    return mp.stats().live_bytes


def fallbacks():
    return {reason: count for reason, count in mp.stats().fallback_reasons.items() if count}


@pytest.mark.parametrize("how", ["private", "pooled", "viewed", "parameter"])
def test_it_is_the_same_memory_and_outlasts_its_pool(outsider, how):
    outsider.call(make, how)
    outsider.call(send)
    outsider.call(support.fill, "tensor", 6)
    first = kept["receive"]().detach()
    assert values_in(first) == [6]
    first.fill_(7)
    assert outsider.call(support.read, "tensor") == [7]
    moved = how in ("private", "pooled")
    assert (pool_of(first) == home().address, outsider.call(fallbacks)) == (moved, {} if moved else {"other_pool": 1})

    outsider.call(make, how)
    outsider.call(send, 2)
    del first
    kill(outsider.process)
    mp.empty_cache()  # leaves the outsider's pool, which then ends
    second, third = kept["receive"](), kept["receive"]()
    assert values_in(second) == [5] and address(second) == address(third)
    assert fallbacks() == ({} if moved else {"other_pool_gone": 2})


def test_a_write_after_the_send_arrives_though_the_sender_has_let_go(outsider):
    outsider.call(make, "viewed")
    outsider.call(send)
    outsider.call(support.fill, "tensor", 6)
    outsider.call(drop)
    assert outsider.call(live_bytes) == MIB
    assert values_in(kept["receive"]()) == [6]
    assert (outsider.call(live_bytes), live_bytes()) == (0, 0)


def send_a_row():
    kept["send"](kept["tensor"][KIB : 2 * KIB].copy_(torch.arange(KIB)))


def test_a_small_part_does_not_have_its_whole_storage_copied(outsider):
    outsider.call(make, "viewed")
    outsider.call(send_a_row)
    assert live_bytes() < 8 * KIB
    kill(outsider.process)
    assert kept["receive"]().tolist() == list(range(KIB))


def bytes_copied():
    return home().figures().counters[lib.ZL_BYTES_COPIED]


def send_views_of_a_flat_buffer():
    kept["send"]([torch.nn.Parameter(part) for part in kept["tensor"].chunk(16)])


def test_many_views_in_one_message_take_one_spare_copy_and_a_later_message_renews_it(outsider):
    outsider.call(make, "viewed")
    outsider.call(send_views_of_a_flat_buffer)
    assert bytes_copied() == MIB
    outsider.call(support.fill, "tensor", 6)
    outsider.call(send_views_of_a_flat_buffer)
    assert (bytes_copied(), live_bytes() // MIB) == (2 * MIB, 1)
    kill(outsider.process)
    assert [values_in(part) for _ in range(2) for part in kept["receive"]()] == [[6]] * 32


def test_a_full_pool_takes_the_tensor_without_a_spare_copy(outsider):
    mp.configure(limit=MIB)
    kept["filler"] = mp.empty(KIB)
    outsider.call(make, "pooled")
    outsider.call(send)
    kept["receive"]().fill_(8)
    assert outsider.call(support.read, "tensor") == [8]


def lend_to_a_queue_and_drop_it():
    queue = kept.pop("queue")
    make("viewed")
    queue.put(kept["tensor"])
    drop()


@pytest.mark.parametrize("end", ["dropped", "killed"])
def test_it_comes_back_when_its_message_ends_unread(fork, end):
    kept["queue"] = mp.Queue()
    with Peer(fork) as reader, Peer(fork) as outsider:
        kept.clear()
        outsider.call(start_new_family)
        outsider.call(lend_to_a_queue_and_drop_it)
        assert outsider.call(live_bytes) == MIB
        reader.call(support.forget) if end == "dropped" else kill(reader.process)
        wait_until(lambda: outsider.call(live_bytes) == 0)
        wait_for_live_bytes(0)


def dump_kept():
    return dumps(kept["tensor"])


@pytest.mark.parametrize("owner_keeps_it", [False, True])
def test_a_worker_forwards_it_and_exits(outsider, fork, owner_keeps_it):
    outsider.call(make, "pooled")
    message = outsider.call(dump_kept)
    if not owner_keeps_it:
        outsider.call(drop)
    finish(start(fork, lambda: kept["send"](pickle.loads(message))))
    assert outsider.call(live_bytes) == MIB * owner_keeps_it
    arrived = kept["receive"]()
    assert values_in(arrived) == [5]
    if owner_keeps_it:
        arrived.fill_(9)
        assert outsider.call(support.read, "tensor") == [9]


def publish_and_drop(name):
    make("viewed")
    mp.Topic(name).publish(kept["tensor"])
    support.fill("tensor", 6)
    drop()


def test_each_subscriber_gets_the_same_memory_and_a_late_one_the_spare_copy(stranger, name):
    topic = mp.Topic(name)
    first, second = topic.subscribe(), topic.subscribe()
    stranger.call(publish_and_drop, name)
    assert values_in(first.get_nowait().add_(1)) == [7]
    assert stranger.call(live_bytes) == MIB
    assert values_in(second.get_nowait()) == [7]
    kill(stranger.process)
    mp.empty_cache()
    assert values_in(topic.subscribe().get_nowait()) == [5]
