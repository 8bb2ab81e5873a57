"""Ctrl-C, threads, forks, the garbage collector and interpreter shutdown, all in the middle of our own calls."""

import collections
import contextlib
import gc
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Empty

import numpy as np
import pytest
import torch
from support import MIB, PATIENCE_S, address, finish, kept, receive, run_script, send_to_self, start, values_in

import zerolink_mp as mp

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def drain(queue):
    with contextlib.suppress(Empty):
        while True:
            yield queue.get_nowait()


def pass_messages_under_interrupts(interrupts, error):
    """Returns how many interrupts fell in each call, and the bytes that are still leased at the end."""
    rng, queue, armed, caught = random.Random(1), mp.Queue(4), False, collections.Counter()

    def interrupt(*_):
        if armed:
            raise error

    signal.signal(signal.SIGALRM, interrupt)
    # Python reports and drops an exception that is raised inside a finaliser.
    sys.unraisablehook = lambda _: None
    number = 0
    while caught.total() < interrupts or len(caught) < 2:
        number += 1
        message, got, call = (number, torch.full((100,), number), torch.full((5000,), -number)), [], "put"
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 2e-4))
            queue.put_nowait(message)
            call = "get"
            got = [queue.get_nowait()]
            armed = False
        except error:
            armed = False
            caught[call] += 1
        arrived = [(label, *map(values_in, tensors)) for label, *tensors in [*got, *drain(queue)]]
        # Only a put that was itself interrupted may leave nothing.
        assert arrived == [(number, [number], [-number])] or (call, arrived) == ("put", [])
    message = got = None
    gc.collect()
    return caught, mp.stats().live_bytes


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_signal_anywhere_in_put_or_get_loses_doubles_damages_and_leaks_nothing(peer, error):
    caught, live_bytes = peer.call(pass_messages_under_interrupts, 1500, error)
    assert (sorted(caught), live_bytes) == (["get", "put"], 0)


def interrupt_once():
    if kept.pop("interrupt", False):
        raise KeyboardInterrupt


class Interrupting:
    def __reduce__(self):
        return interrupt_once, ()


@pytest.mark.parametrize("tensors", [0, 1, 20, 300])
@pytest.mark.parametrize("place", [0, -1], ids=["before its tensors", "after its tensors"])
def test_interrupted_message_goes_back_to_the_front_with_its_tensors(tensors, place):
    queue, item = mp.Queue(2), [None, *(torch.full((4,), number) for number in range(tensors)), None]
    item[place] = Interrupting()
    queue.put(item)
    queue.put("next")
    del item
    kept["interrupt"] = True
    with pytest.raises(KeyboardInterrupt):
        queue.get_nowait()
    for block in [mp.empty(4, dtype=torch.int64) for _ in range(tensors)]:
        block.fill_(-1)
    assert [values_in(tensor) for tensor in queue.get_nowait()[1:-1]] == [[number] for number in range(tensors)]
    assert queue.get_nowait() == "next"


def test_interrupted_message_goes_back_although_the_pool_has_filled_up():
    program = """
        import contextlib, resource
        import torch

        resource.setrlimit(resource.RLIMIT_FSIZE, (40 << 20, 40 << 20))
        import zerolink_mp as mp

        def fill():
            with contextlib.suppress(mp.PoolExhaustedError):
                while True:
                    other.put(0)

        def fill_and_interrupt():
            fill()
            raise KeyboardInterrupt

        class Item:
            def __reduce__(self):
                return fill_and_interrupt, ()

        queue, other = mp.Queue(), mp.Queue()
        queue.put(Item())
        fill()
        with contextlib.suppress(KeyboardInterrupt):
            queue.get()
        print(queue.qsize())
    """
    assert run_script(program) == "1"


def test_many_threads_share_one_queue():
    sys.setswitchinterval(1e-5)
    queue = mp.Queue(16)

    def produce(first):
        for number in range(first, first + 300):
            queue.put((number, torch.full((1 + number * 7,), number)), timeout=PATIENCE_S)

    def consume():
        messages = (queue.get(timeout=PATIENCE_S) for _ in range(300))
        return [(number, values_in(tensor)) for number, tensor in messages]

    with ThreadPoolExecutor(8) as threads:
        consumers = [threads.submit(consume) for _ in range(4)]
        list(threads.map(produce, range(0, 1200, 300)))
    assert sorted(m for consumer in consumers for m in consumer.result()) == [(n, [n]) for n in range(1200)]


def test_threads_that_send_one_tensor_at_once_move_it_once():
    barrier = threading.Barrier(4)

    def send(tensor):
        barrier.wait(PATIENCE_S)
        return send_to_self(tensor)

    with ThreadPoolExecutor(4) as threads:
        for _ in range(30):
            tensor = torch.ones(MIB)
            assert {address(got) for got in threads.map(send, [tensor] * 4)} == {address(tensor)}
            assert values_in(tensor) == [1]


def test_threads_that_receive_one_storage_at_once_get_one_storage(fork):
    sys.setswitchinterval(1e-6)
    queue = fork.Queue()

    def produce():
        for tensor in (torch.ones(10) for _ in range(300)):
            for _ in range(4):
                queue.put(tensor)

    finish(start(fork, produce))
    with ThreadPoolExecutor(4) as threads:
        received = list(threads.map(lambda _: queue.get_nowait(), range(1200)))
    assert len({tensor.untyped_storage()._cdata for tensor in received}) == mp.stats().live_blocks == 300


@contextlib.contextmanager
def repeated_in_a_thread(step):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            step()

    step()  # A child that is forked during one of torch's one-time initialisations waits for it for good.
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()


@pytest.mark.long
def test_child_forked_while_a_thread_allocates_keeps_all_that_it_inherited(fork):
    sys.setswitchinterval(1e-5)
    queue, slots, turns = mp.Queue(), [None] * 8, [0]

    def replace_one():
        number = turns[0] = turns[0] + 1
        tensor = mp.empty(1000, dtype=torch.int64).fill_(number)
        queue.put(tensor)
        slots[number % len(slots)] = (number, queue.get_nowait())

    def check_inheritance(parent):
        receive(parent)
        assert all(values_in(tensor) == [number] for number, tensor in filter(None, slots))
        assert values_in(send_to_self(torch.ones(1000))) == [1]

    with repeated_in_a_thread(replace_one):
        for _ in range(30):
            here, there = fork.Pipe()
            child = start(fork, check_inheritance, there)
            reused = turns[0] + 3 * len(slots)
            while turns[0] < reused:
                os.sched_yield()
            here.send("the parent has reused its blocks")
            finish(child)


@pytest.mark.parametrize("channel", ["Queue", "SimpleQueue"])
def test_child_can_send_after_the_parent_used_openmp(fork, channel):
    torch.set_num_threads(2)
    assert torch.ones(2 * MIB).mul(2).sum() == 4 * MIB
    queue = getattr(fork, channel)()
    # Not through start(), which would turn OpenMP off in the child.
    child = fork.Process(target=lambda: queue.put(torch.from_numpy(np.ones(2 * MIB, np.float32))))
    child.start()
    finish(child)
    assert values_in(queue.get()) == [1]


class Garbage:
    """A cycle that releases a block, and puts a message, whenever the collector gets to it."""

    def __init__(self, queue, number):
        self.queue, self.number, self.tensor, self.cycle = queue, number, mp.empty(100), self

    def __del__(self):
        self.queue.put((self.number, torch.full((100,), self.number)))


@pytest.mark.parametrize("threshold", [3, 17])
def test_collector_may_release_and_put_in_the_middle_of_put_and_get(threshold):
    queue, got = mp.Queue(), []
    gc.set_threshold(threshold, 1, 1)
    for number in range(0, 600, 2):
        Garbage(queue, number)
        queue.put((number + 1, torch.full((100,), number + 1)))
        got.append(queue.get_nowait())
    gc.collect()
    got.extend(drain(queue))
    assert sorted((number, values_in(tensor)) for number, tensor in got) == [(n, [n]) for n in range(600)]


class PutsWhilePickled:
    def __init__(self, queue):
        self.queue = queue

    def __reduce__(self):
        self.queue.put(torch.full((10,), 2))
        return str, ("outer",)


def test_put_inside_put_keeps_the_two_messages_apart():
    queue = mp.Queue()
    queue.put([torch.full((10,), 1), PutsWhilePickled(queue), torch.full((10,), 3)])
    assert values_in(queue.get_nowait()) == [2]
    assert mp.stats().live_blocks >= 2
    before, text, after = queue.get_nowait()
    assert (values_in(before), text, values_in(after)) == ([1], "outer", [3])


def test_interpreter_shuts_down_cleanly_with_everything_in_use():
    program = """
        import atexit, os, threading

        atexit.register(lambda: (late.put(mp.empty(3).fill_(2)), print(late.get().tolist())))

        import torch
        import zerolink_mp as mp

        class ReadsAtTheVeryEnd:
            def __del__(self, write=os.write):
                write(1, b"%d" % self.array.sum())

        def chatter(queue):
            while True:
                queue.put(bytes(100_000))
                queue.get()

        late, unread = mp.Queue(), mp.Queue()
        unread.put(torch.ones(1000))
        torch.reader = ReadsAtTheVeryEnd()
        torch.reader.array = mp.empty(1000).fill_(1).numpy()
        cycle = [mp.empty(1000), mp.reserve(1 << 24)]
        cycle.append(cycle)
        threading.Thread(target=mp.Queue().get, daemon=True).start()
        threading.Thread(target=chatter, args=(mp.Queue(),), daemon=True).start()
        atexit.register(delattr, torch, "reader")
    """
    assert run_script(program) == "1000[2.0, 2.0, 2.0]"
