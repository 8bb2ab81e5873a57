"""What Pipe and SimpleQueue have in common: large items go through the pool, as copies, whole or not at all."""

import mmap
import multiprocessing.queues
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import KIB, MIB, PATIENCE_S, die, finish, kill, start, stay, values_in, wait_for_live_bytes, wait_until
from support import wait_until_asleep as asleep

import zerolink_mp as mp
from zerolink_mp._channels.pressure import UNREAD_BYTES

KINDS = ["duplex", "one-way", "SimpleQueue"]


class Line:
    """One direction of any of the three."""

    def __init__(self, kind, ctx=mp):
        if kind == "SimpleQueue":
            self.queue = ctx.SimpleQueue()
        else:
            self.queue, self.ends = None, ctx.Pipe(kind == "duplex")

    reader = property(lambda self: self.queue._reader if self.queue else self.ends[0])
    writer = property(lambda self: self.queue._writer if self.queue else self.ends[1])
    send = property(lambda self: self.queue.put if self.queue else self.writer.send)
    recv = property(lambda self: self.queue.get if self.queue else self.reader.recv)

    def carry(self, item):
        self.send(item)
        return self.recv()


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def test_item_of_any_size_goes_through_with_no_reader_waiting(kind):
    line = Line(kind)
    for size in [0, *range(4060, 4100), *range(16350, 16390), 64 * KIB, MIB, 2 * UNREAD_BYTES]:
        item = os.urandom(min(size, MIB)) * max(size // MIB, 1)
        line.send(item)
        assert mp.stats().live_bytes >= size or size < 17 * KIB
        assert line.recv() == item
    assert (mp.stats().live_bytes, mp.stats().fallbacks) == (0, 0)


def test_array_is_a_copy_that_neither_the_sender_nor_a_fork_can_change(kind, fork):
    line, sent = Line(kind), np.ones(MIB)
    line.send(sent)
    sent += 5
    received = line.recv()
    finish(start(fork, received.fill, 9))
    assert (received.min(), received.max(), mp.stats().live_bytes) == (1, 1, 0)


def test_arrays_arrive_as_through_the_standard_pickler(kind):
    line, square = Line(kind), np.arange(65536.0).reshape(256, -1)
    frozen = square.copy()
    frozen.flags.writeable = False
    arrays = [np.asfortranarray(square), square[::-3, ::2], square.astype(">i4"), square.view("i4,f4"), frozen]
    arrays += [square.astype("M8[s]"), np.ma.masked_less(square, 9), np.array([{"a": 1}, None] * 9000), np.ones(3)]

    def traits(array):
        return type(array), array.dtype, array.strides, array.flags.writeable, array.tolist()

    for array in arrays:
        assert traits(line.carry(array)) == traits(ForkingPickler.loads(ForkingPickler.dumps(array)))


def send_and_die(line):
    line.send(torch.ones(3))
    line.send((np.ones(MIB), torch.full((3,), 2)))
    die()


def test_items_outlast_a_killed_sender_and_the_grace_time(kind, quick_ctx):
    mp.configure(grace=0)
    line = Line(kind, quick_ctx)
    finish(start(quick_ctx, send_and_die, line), exitcode=-signal.SIGKILL)
    line.writer.close()
    mp.empty_cache()
    first, (array, second) = line.recv(), line.recv()
    assert (values_in(first), array.sum(), values_in(second)) == ([1], MIB, [2])
    with pytest.raises(EOFError):
        line.recv()


def expect_items(line):
    assert (line.recv().sum(), values_in(line.recv())) == (MIB, [1])


def test_items_wait_for_a_starting_child_whose_parent_has_closed_everything(kind, quick_ctx):
    line = Line(kind, quick_ctx)
    line.send(np.ones(MIB))
    line.send(torch.ones(3))
    child = start(quick_ctx, expect_items, line)
    line.reader.close()
    line.writer.close()
    mp.empty_cache()
    finish(child)


def flood(line, sent, size):
    line.reader.close()
    with pytest.raises((BrokenPipeError, ConnectionResetError) if size < MIB else BrokenPipeError):
        while True:
            line.send(bytes(size))
            sent[0] += 1


def counter():
    return memoryview(mmap.mmap(-1, 8)).cast("q")


def test_writer_is_held_back_until_something_is_read(kind, fork):
    line, sent, most = Line(kind), counter(), UNREAD_BYTES // MIB
    writer = start(fork, flood, line, sent, MIB)
    wait_until(lambda: sent[0] >= most)
    asleep(writer.pid)
    assert sent[0] == most
    line.recv()
    wait_until(lambda: sent[0] == most + 1)
    kill(writer)
    line.writer.close()
    assert [line.recv() == bytes(MIB) for _ in range(most)] == [True] * most
    with pytest.raises(EOFError):
        line.recv()


def flood_with_tensors(line, sent, count):
    while True:
        line.send([torch.ones(1) for _ in range(count)])
        sent[0] += count


@pytest.mark.parametrize("count", [1, 200])
def test_writer_of_tensors_is_held_back_about_as_under_torch(kind, fork, count):
    """Torch's pipe takes some 1,000 tensors in lists, and its socket 3,300."""
    line, sent = Line(kind), counter()
    writer = start(fork, flood_with_tensors, line, sent, count)
    wait_until(lambda: sent[0] >= 200)
    asleep(writer.pid)
    kill(writer)
    assert sent[0] < (1000 if count == 1 else 8500 if kind == "duplex" else 2500)


def test_as_many_lists_of_views_fit_unread_as_under_torch(kind):
    """Torch pickles each of these as 1,830 bytes, and a pipe's page holds two."""
    line, views = Line(kind), list(torch.arange(40))
    for _ in range(32):
        line.send(views)
    assert all(line.recv() == views for _ in range(32))


@pytest.mark.parametrize("size", [1, MIB])
def test_death_of_the_last_reader_breaks_a_blocked_writer_and_frees_the_items(kind, fork, size):
    line, sent = Line(kind), counter()
    reader, writer = start(fork, stay), start(fork, flood, line, sent, size)
    line.reader.close()
    wait_until(lambda: sent[0])
    asleep(writer.pid)
    kill(reader)
    finish(writer)
    if kind == "SimpleQueue":  # its items are the queue's, and not its reader's
        line.writer.close()
    wait_for_live_bytes(0)


def test_send_with_no_reader_raises_and_keeps_nothing(kind):
    line = Line(kind)
    line.reader.close()
    for item in 1, torch.ones(3), [torch.ones(3), bytes(MIB)]:
        with pytest.raises(BrokenPipeError):
            line.send(item)
    del item
    wait_for_live_bytes(0)


def test_ctrl_c_ends_a_blocked_send_and_a_blocked_receive_and_harms_nothing(kind):
    line = Line(kind)

    def interrupted(call):
        def interrupt():
            wait_until(lambda: started)
            asleep(os.getpid())
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        started = False
        (thread := threading.Thread(target=interrupt)).start()
        with pytest.raises(KeyboardInterrupt):
            started = True
            call()
        thread.join()

    interrupted(line.recv)
    line.send(bytes(UNREAD_BYTES))
    interrupted(lambda: line.send([torch.ones(3), bytes(MIB)]))
    assert (len(line.recv()), line.carry("next")) == (UNREAD_BYTES, "next")
    wait_for_live_bytes(0)


def test_bytearray_arrives_as_it_was_pickled_although_another_thread_resizes_it(kind):
    line, buffer = Line(kind), bytearray(MIB)

    line.send(bytes(UNREAD_BYTES))
    (sender := threading.Thread(target=line.send, args=[buffer])).start()
    asleep(sender.native_id)
    buffer[:] = b"\1" * 2 * MIB
    assert len(line.recv()) == UNREAD_BYTES and line.recv() == bytes(MIB)
    sender.join()


def test_item_that_the_pool_has_no_room_for_still_arrives_and_is_counted(kind):
    mp.configure(limit=4 * MIB)
    line, array, tensor = Line(kind), np.asfortranarray(np.arange(1.0 * MIB).reshape(512, -1)), torch.ones(3)
    with ThreadPoolExecutor(1) as reader:
        arrived = reader.submit(line.recv)
        line.send((array, tensor))
        copy, shared = arrived.result(PATIENCE_S)
    assert np.array_equal(copy, array) and shared.is_set_to(tensor)
    assert mp.stats().fallback_reasons == {"item_not_pooled": 1}


def test_pickler_that_a_library_has_replaced_is_used(kind, monkeypatch):
    line, dumps = Line(kind), ForkingPickler.dumps
    monkeypatch.setattr(ForkingPickler, "dumps", lambda obj: dumps(obj()))
    for size in 1, MIB:
        assert line.carry(lambda size=size: bytes(size)) == bytes(size)


def test_hook_that_a_library_has_added_to_the_pickler_is_used(kind, monkeypatch):
    def reducer_override(pickler, obj):
        return (str, (obj(),)) if getattr(obj, "__name__", None) == "<lambda>" else NotImplemented

    monkeypatch.setattr(ForkingPickler, "reducer_override", reducer_override, raising=False)
    assert Line(kind).carry(lambda: "called") == "called"


def test_class_that_a_library_has_put_in_the_picklers_place_is_used(kind, monkeypatch):
    class Replacement:
        dumps = staticmethod(lambda obj: pickle.dumps(obj())[::-1])
        loads = staticmethod(lambda data: pickle.loads(bytes(data)[::-1]))

    monkeypatch.setattr(multiprocessing.queues if kind == "SimpleQueue" else connection, "_ForkingPickler", Replacement)
    for size in 1, MIB:
        assert Line(kind).carry(lambda size=size: bytes(size)) == bytes(size)


def test_reader_can_be_waited_for(kind):
    line = Line(kind)
    assert (connection.wait([line.reader], 0), line.reader.poll()) == ([], False)
    line.send(bytes(MIB))
    assert (connection.wait([line.reader], 0), line.reader.poll()) == ([line.reader], True)
    line.recv()
    assert connection.wait([line.reader], 0) == []


def test_no_named_semaphore_is_needed(kind, fork, monkeypatch):
    monkeypatch.delattr("_multiprocessing.SemLock")
    line = Line(kind, fork)
    finish(start(fork, line.send, torch.ones(3)))
    assert values_in(line.recv()) == [1]
