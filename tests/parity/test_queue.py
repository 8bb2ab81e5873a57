"""The standard library's whole behaviour of Queue, JoinableQueue and SimpleQueue."""

import collections
import importlib
import multiprocessing.queues
import os
import pickle
import signal
import threading
import time
from multiprocessing import connection
from queue import Empty, Full

import numpy as np
import pytest
import torch
from support import (
    MIB,
    MODULE_NAME,
    PATIENCE_S,
    dumps,
    finish,
    mp,
    receive,
    start,
    values_in,
    wait_until,
    wait_until_asleep,
)

Point = collections.namedtuple("Point", "x y")


@pytest.fixture(params=["Queue", "JoinableQueue"])
def make_queue(request):
    return getattr(mp, request.param)


def take(queue):
    return queue.get(timeout=PATIENCE_S)


def test_queues_are_instances_of_the_standard_classes():
    assert isinstance(mp.Queue(), multiprocessing.queues.Queue)
    assert isinstance(mp.JoinableQueue(), multiprocessing.queues.JoinableQueue)
    assert isinstance(mp.SimpleQueue(), multiprocessing.queues.SimpleQueue)


@pytest.mark.parametrize("maxsize", [0, -1])
def test_unbounded_queue_keeps_order_and_never_fills(maxsize):
    queue = mp.Queue(maxsize)
    for i in range(5000):
        queue.put_nowait(i)
    assert not queue.full()
    assert [take(queue) for _ in range(5000)] == list(range(5000))


def test_size_and_emptiness_follow_the_contents(make_queue):
    queue = make_queue(maxsize=2)
    assert (queue.qsize(), queue.empty(), queue.full()) == (0, True, False)
    queue.put("a")
    wait_until(lambda: not queue.empty())
    assert (queue.qsize(), queue.full()) == (1, False)
    queue.put("b", True, None)
    assert (queue.qsize(), queue.full()) == (2, True)
    assert [queue.get_nowait(), queue.get(True, None)] == ["a", "b"]
    assert (queue.qsize(), queue.empty(), queue.full()) == (0, True, False)


NO_WAITING = [{"block": False}, {"block": False, "timeout": 1000}, {"timeout": 0}, {"timeout": -1}]


def test_empty_queue_raises_empty(make_queue):
    queue = make_queue()
    with pytest.raises(Empty):
        queue.get_nowait()
    for how in NO_WAITING:
        with pytest.raises(Empty):
            queue.get(**how)


def test_full_queue_raises_full_and_keeps_its_contents(make_queue):
    queue = make_queue(1)
    queue.put(obj="first")
    with pytest.raises(Full):
        queue.put_nowait("refused")
    for how in NO_WAITING:
        with pytest.raises(Full):
            queue.put("refused", **how)
    assert (take(queue), queue.qsize()) == ("first", 0)


def test_timeouts_do_not_end_early():
    queue = mp.Queue(1)
    began = time.monotonic()
    with pytest.raises(Empty):
        queue.get(timeout=0.15)
    queue.put(1)
    with pytest.raises(Full):
        queue.put(2, timeout=0.15)
    assert time.monotonic() - began >= 0.29


def test_zero_timeout_still_accepts_a_put_when_there_is_room():
    queue = mp.Queue(1)
    queue.put("fits", timeout=0)
    assert take(queue) == "fits"


def put_all(queue, items):
    for item in items:
        queue.put(item)


def test_get_makes_room_for_a_blocked_put(quick_ctx):
    queue = quick_ctx.Queue(1)
    child = start(quick_ctx, put_all, queue, "abc")
    wait_until(queue.full)
    wait_until_asleep(child.pid)
    assert queue.qsize() == 1
    assert [take(queue) for _ in range(3)] == ["a", "b", "c"]
    finish(child)


def test_closed_queue_refuses_put_and_get(make_queue):
    queue = make_queue()
    queue.close()
    queue.close()
    queue.join_thread()
    for operation in (lambda: queue.put(1), lambda: queue.put_nowait(1), queue.get, queue.get_nowait):
        with pytest.raises(ValueError, match="is closed"):
            operation()


def test_join_thread_needs_a_closed_queue():
    with pytest.raises(AssertionError, match="not closed"):
        mp.Queue().join_thread()


def put_and_close(queue):
    put_all(queue, range(100))
    queue.close()
    queue.join_thread()


def test_closing_in_one_process_loses_nothing_and_leaves_the_others_open(quick_ctx):
    queue = quick_ctx.Queue()
    finish(start(quick_ctx, put_and_close, queue))
    queue.put(100)
    assert [take(queue) for _ in range(101)] == list(range(101))


def put_and_abandon(queue):
    queue.put(bytes(MIB))
    queue.cancel_join_thread()


def test_cancel_join_thread_lets_a_producer_exit_unread(fork):
    queue = fork.Queue()
    finish(start(fork, put_and_abandon, queue))
    assert queue.qsize() == 1


def test_queue_can_only_be_shared_by_inheritance(make_queue):
    for serialize in (pickle.dumps, dumps):
        with pytest.raises(RuntimeError, match="through inheritance"):
            serialize(make_queue())


def test_any_picklable_object_arrives_equal():
    queue = mp.Queue()
    small = [None, False, 0, -(1 << 80), 1.5, 2j, "", "naïve", b"", bytearray(b"ab"), (), {1: {2}}, Point(1, [2]), len]
    large = [os.urandom(3 * MIB + 1), bytearray(os.urandom(MIB)), "é" * MIB, list(range(100_000))]
    for sent in (*small, *large, [*small, *large]):
        queue.put(sent)
        got = take(queue)
        assert type(got) is type(sent)
        assert got == sent


def test_messages_of_every_length_arrive_whole():
    queue, noise = mp.Queue(), os.urandom(MIB + 64)
    for length in (*range(300), *((1 << bits) + step for bits in range(9, 21) for step in range(-48, 49, 8))):
        queue.put(noise[:length])
        assert take(queue) == noise[:length]


def test_references_within_a_message_are_kept():
    queue, tensor, blob, array = mp.Queue(), torch.ones(2), bytearray(MIB), np.zeros(MIB)
    message = [tensor, tensor, blob, blob, array, array]
    message.append(message)
    queue.put(message)
    got = take(queue)
    assert [got[0] is got[1], got[2] is got[3], got[4] is got[5], got[6] is got] == [True] * 4


def test_numpy_arrays_arrive_as_writable_copies():
    queue, grid = mp.Queue(), np.arange(512 * 512.0).reshape(512, 512)
    frozen = grid.copy()
    frozen.flags.writeable = False
    arrays = {
        "small": np.arange(3),
        "no dimensions": np.array(2.5),
        "empty": np.zeros((0, 3)),
        "large": grid,
        "column-major": np.asfortranarray(grid),
        "strided": grid[::2, ::-3],
        "read-only": frozen,
        "records": np.ones(100_000, dtype=[("a", "i2"), ("b", "f8")]),
        "dates": np.arange(100_000).astype("datetime64[s]"),
        "objects": np.array([{"a": 1}, None]),
        "masked": np.ma.masked_less(grid, 5),
    }
    for name, sent in arrays.items():
        queue.put(sent)
        got = take(queue)
        assert (type(got), got.dtype, got.shape) == (type(sent), sent.dtype, sent.shape), name
        assert np.array_equal(got, sent), name
        assert got.flags.writeable == pickle.loads(pickle.dumps(sent)).flags.writeable, name
        assert got.flags.aligned, name
        assert got.flags.f_contiguous == sent.flags.f_contiguous, name
        assert not np.shares_memory(got, sent), name


def reply_through_connection(queue):
    take(queue).send("heard")


def test_connection_can_travel_in_a_message(fork):
    queue = fork.Queue()
    child = start(fork, reply_through_connection, queue)
    here, there = fork.Pipe()
    queue.put(there)
    assert receive(here) == "heard"
    finish(child)


class Registered:
    pass


def test_reducers_registered_later_are_used():
    queue = mp.Queue()
    queue.put("first")
    assert take(queue) == "first"
    multiprocessing.reduction.register(Registered, lambda _: (str, ("reduced",)))
    queue.put(Registered())
    assert take(queue) == "reduced"


class FailsOnArrival:
    def __reduce__(self):
        return int, ("not a number",)


def test_message_that_fails_to_unpickle_is_consumed():
    queue = mp.Queue(2)
    put_all(queue, [FailsOnArrival(), "next"])
    with pytest.raises(ValueError, match="not a number"):
        take(queue)
    assert (take(queue), queue.qsize()) == ("next", 0)


def produce(queue, producer):
    put_all(queue, [(producer, i) for i in range(400)])


def consume(queue, results):
    results.put(list(iter(lambda: take(queue), None)))


@pytest.mark.parametrize("maxsize", [0, 2])
def test_many_producers_and_consumers_see_each_message_once_and_in_order(quick_ctx, maxsize):
    queue, results = quick_ctx.Queue(maxsize), quick_ctx.Queue()
    consumers = [start(quick_ctx, consume, queue, results) for _ in range(3)]
    finish(*[start(quick_ctx, produce, queue, producer) for producer in range(3)])
    put_all(queue, [None] * 3)
    shares = [take(results) for _ in consumers]
    finish(*consumers)
    assert sorted(m for share in shares for m in share) == [(p, i) for p in range(3) for i in range(400)]
    for share in shares:
        assert sorted(share, key=lambda message: message[0]) == sorted(share)


def test_blocked_get_lets_other_threads_run():
    queue, got = mp.Queue(), []
    thread = threading.Thread(target=lambda: got.append(queue.get()), daemon=True)
    thread.start()
    wait_until_asleep(thread.native_id)
    queue.put("wake up")
    thread.join(PATIENCE_S)
    assert got == ["wake up"]


def test_reader_is_ready_exactly_while_a_message_waits(make_queue):
    queue = make_queue()
    for _ in range(3):
        assert connection.wait([queue._reader], 0) == []
        put_all(queue, "ab")
        for expected in "ab":
            assert connection.wait([queue._reader], PATIENCE_S) == [queue._reader]
            assert queue._reader.poll()
            assert queue.get_nowait() == expected
        assert not queue._reader.poll(0.01)


def test_reader_is_ready_for_a_message_sent_before_anyone_looked(fork):
    queue = fork.Queue()
    finish(start(fork, queue.put, "early"))
    assert connection.wait([queue._reader], PATIENCE_S) == [queue._reader]
    assert queue.get_nowait() == "early"


def put_once_parent_waits(queue):
    wait_until_asleep(mp.parent_process().pid)
    queue.put("late")


def test_waiting_on_several_readers_wakes_for_the_right_one(quick_ctx):
    idle, busy = quick_ctx.Queue(), quick_ctx.Queue()
    child = start(quick_ctx, put_once_parent_waits, busy)
    assert connection.wait([idle._reader, busy._reader], PATIENCE_S) == [busy._reader]
    assert busy.get_nowait() == "late"
    finish(child)


def test_reader_is_not_ready_after_another_process_took_the_message(quick_ctx):
    queue = quick_ctx.Queue()
    queue.put("taken")
    assert connection.wait([queue._reader], PATIENCE_S) == [queue._reader]
    finish(start(quick_ctx, take, queue))
    assert connection.wait([queue._reader], 0) == []


def test_join_waits_for_every_task_done():
    queue = mp.JoinableQueue()
    queue.join()
    put_all(queue, "ab")
    joiners = [threading.Thread(target=queue.join, daemon=True) for _ in range(2)]
    for joiner in joiners:
        joiner.start()
    for _ in range(2):
        take(queue)
        for joiner in joiners:
            wait_until_asleep(joiner.native_id)
            assert joiner.is_alive()
        queue.task_done()
    wait_until(lambda: not any(joiner.is_alive() for joiner in joiners))


def test_only_accepted_puts_count_as_tasks():
    queue = mp.JoinableQueue(1)
    queue.put("accepted")
    with pytest.raises(Full):
        queue.put_nowait("refused")
    take(queue)
    queue.task_done()
    with pytest.raises(ValueError, match="too many times"):
        queue.task_done()
    queue.join()


def test_tasks_can_be_finished_after_the_queue_is_closed():
    queue = mp.JoinableQueue()
    queue.put("task")
    take(queue)
    queue.close()
    assert (queue.qsize(), queue.full()) == (0, False)
    queue.task_done()
    queue.join()


def block_in(operation, pipe):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        pipe.send("blocking")
        operation()
    except KeyboardInterrupt:
        pipe.send("interrupted")


@pytest.mark.parametrize("operation", ["get", "timed get", "put", "join"])
def test_ctrl_c_interrupts_a_wait_and_the_queue_still_works(fork, operation):
    empty, full, (here, there) = fork.JoinableQueue(1), fork.JoinableQueue(1), fork.Pipe()
    full.put("waiting")
    calls = {"get": empty.get, "timed get": lambda: empty.get(timeout=1000), "put": lambda: full.put(0)}
    child = start(fork, block_in, calls.get(operation, full.join), there)
    assert receive(here) == "blocking"
    wait_until_asleep(child.pid)
    os.kill(child.pid, signal.SIGINT)
    assert receive(here) == "interrupted"
    finish(child)
    empty.put(take(full), timeout=PATIENCE_S)
    assert (take(empty), full.qsize()) == ("waiting", 0)


def signal_parent_in_its_wait():
    wait_until_asleep(os.getppid())
    os.kill(os.getppid(), signal.SIGUSR1)


def test_signal_handler_runs_during_a_wait_which_then_goes_on(fork):
    queue = fork.Queue()
    signal.signal(signal.SIGUSR1, lambda *_: queue.put("from the handler"))
    child = start(fork, signal_parent_in_its_wait)
    assert take(queue) == "from the handler"
    finish(child)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def test_simple_queue_has_its_small_interface():
    queue = mp.SimpleQueue()
    assert queue.empty()
    queue.put(torch.ones(3))
    assert not queue.empty()
    assert connection.wait([queue._reader], 0) == [queue._reader]
    assert values_in(queue.get()) == [1]
    queue.close()
    with pytest.raises(OSError, match="closed"):
        queue.get()


@pytest.mark.parametrize("name", ["Queue", "SimpleQueue"])
def test_queue_classes_of_the_submodule_share_tensors(fork, name):
    queue, tensor = getattr(importlib.import_module(f"{MODULE_NAME}.queue"), name)(ctx=fork), torch.zeros(3)
    child = start(fork, lambda: queue.get().add_(1))
    queue.put(tensor)
    finish(child)
    assert values_in(tensor) == [1]


def test_one_way_pipe_delivers_and_then_reports_its_end():
    reader, writer = mp.Pipe(duplex=False)
    writer.send(torch.ones(3))
    writer.send_bytes(b"raw")
    writer.close()
    assert (values_in(reader.recv()), reader.recv_bytes()) == ([1], b"raw")
    with pytest.raises(EOFError):
        reader.recv()


def test_join_returns_when_the_count_touches_zero_and_rises_again(fork):
    queue = fork.JoinableQueue()
    queue.put(1)
    waiter = start(fork, queue.join)
    wait_until_asleep(waiter.pid)
    queue.get()
    queue.task_done()
    queue.put(2)
    finish(waiter)
    assert queue.get() == 2
    queue.close()
    queue.join_thread()


def test_a_refused_put_does_not_pickle_its_item(fork):
    class Counted:
        times = 0

        def __reduce__(self):
            Counted.times += 1
            return int, ()

    queue = fork.Queue(1)
    queue.put(1)
    with pytest.raises(Full):
        queue.put_nowait(Counted())
    assert (Counted.times, queue.get()) == (0, 1)
    queue.close()
    queue.join_thread()


@pytest.mark.skipif(pickle.DEFAULT_PROTOCOL >= 5, reason="under this protocol it is a view of the pickle")
def test_a_small_array_arrives_owning_its_data(fork):
    queue = fork.Queue()
    queue.put(np.arange(4))
    assert queue.get().flags.owndata
    queue.close()
    queue.join_thread()
