"""A message that nobody will read gives its memory back, and one that somebody may still read does not."""

import gc
import multiprocessing
import pickle
import threading

import pytest
import torch
from support import (
    MIB,
    PATIENCE_S,
    Peer,
    dumps,
    finish,
    forget,
    kept,
    kill,
    start,
    values_in,
    wait_for_live_bytes,
)

import zerolink_mp as mp


def megabyte():
    return torch.ones(MIB // 4)


@pytest.mark.parametrize("name", ["Queue", "JoinableQueue", "SimpleQueue"])
def test_dropped_queue_returns_its_unread_messages(fork, name):
    queue = getattr(fork, name)()
    queue.put(megabyte())
    finish(start(fork, lambda put: put([megabyte(), megabyte()]), queue.put))
    assert mp.stats().live_bytes >= 3 * MIB
    del queue
    wait_for_live_bytes(0)


@pytest.mark.parametrize("calls", [("close", "cancel_join_thread"), ("cancel_join_thread", "close")])
def test_abandoned_queue_returns_its_unread_messages(calls):
    queue = mp.Queue()
    queue.put(megabyte())
    for call in calls:
        getattr(queue, call)()
    wait_for_live_bytes(0)


def take_from_kept_queue():
    return values_in(kept["queue"].get())


@pytest.mark.parametrize("name", ["Queue", "SimpleQueue"])
def test_messages_last_as_long_as_any_holder_of_the_queue(fork, name):
    mp.configure(grace=0)
    kept["queue"] = getattr(fork, name)()
    finish(start(fork, lambda: [kept["queue"].put(megabyte()) for _ in range(2)]))
    with Peer(fork) as last_holder:
        forget()
        assert mp.stats().live_bytes >= 2 * MIB
        assert last_holder.call(take_from_kept_queue) == [1]
        kill(last_holder.process)
    wait_for_live_bytes(0)


def expect_ones(queue):
    assert values_in(queue.get(timeout=PATIENCE_S)) == [1]


def test_queue_handed_to_a_starting_child_survives_being_dropped_by_the_parent(ctx):
    queue = ctx.Queue()
    queue.put(megabyte())
    child = start(ctx, expect_ones, queue)
    del queue
    mp.empty_cache()
    finish(child)


@pytest.mark.parametrize("channel", ["Queue", "SimpleQueue", "Pipe", "dumps", "Process"])
def test_failed_pickle_returns_the_tensors_before_the_failure(channel):
    queue, simple, (here, _there) = mp.Queue(), mp.SimpleQueue(), mp.Pipe()
    send = {"Queue": queue.put, "SimpleQueue": simple.put, "Pipe": here.send, "dumps": dumps}.get(
        channel, lambda message: start(mp.get_context("forkserver"), print, message)
    )
    with pytest.raises(TypeError, match="cannot pickle"):
        send([megabyte(), megabyte(), threading.Lock()])
    gc.collect()
    assert mp.stats().live_bytes == 0


class FailsOnArrival:
    def __reduce__(self):
        return int, ("not a number",)


def test_failed_unpickle_returns_the_tensors_after_the_failure():
    queue = mp.Queue()
    queue.put([megabyte(), FailsOnArrival(), megabyte()])
    with pytest.raises(ValueError, match="not a number"):
        queue.get()
    gc.collect()
    assert mp.stats().live_bytes == 0


def test_put_refused_by_a_full_queue_keeps_nothing():
    queue = mp.Queue(1)
    queue.put(None)
    before = mp.stats().live_bytes
    with pytest.raises(multiprocessing.queues.Full):
        queue.put(megabyte(), timeout=0.01)
    gc.collect()
    assert mp.stats().live_bytes == before


def test_arguments_of_a_child_killed_before_it_read_them_come_back():
    child = start(mp.get_context("spawn"), print, megabyte())
    assert mp.stats().live_bytes >= MIB
    kill(child)
    del child
    wait_for_live_bytes(0)


def test_message_in_a_pipe_lasts_as_long_as_its_sender_whatever_the_grace(peer):
    mp.configure(grace=0)
    message = peer.call(dump_a_megabyte)
    mp.empty_cache()
    assert mp.stats().live_bytes == MIB
    assert values_in(pickle.loads(message)) == [1]


def dump_a_megabyte():
    return dumps(megabyte())


def test_message_in_a_pipe_expires_a_grace_time_after_its_sender(peer):
    message = peer.call(dump_a_megabyte)
    mp.configure(grace=0.2)
    kill(peer.process)
    wait_for_live_bytes(0)
    with pytest.raises(mp.LeaseExpiredError):
        pickle.loads(message)
