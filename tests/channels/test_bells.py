"""`fileno()` and `get_many()`, on a queue that relatives share and on one that is known only by its block."""

import os
import random
import resource
import selectors
import signal
import time
from multiprocessing import connection
from queue import Empty

import psutil
import pytest
import torch
from support import PATIENCE_S, finish, kill, mp, start, values_in, wait_until

from zerolink_mp._base.extension import lib, native
from zerolink_mp._channels.queues import Queue

KILLS = int(os.environ.get("ZEROLINK_TEST_KILLS", "20"))


@pytest.fixture(params=["pipe", "fifo"])
def make_queue(request):
    return mp.Queue if request.param == "pipe" else lambda: Queue._over(native.new_queue(None))


def is_ready(queue, timeout=0):
    return connection.wait([queue], timeout) == [queue]


def put_by_block(handle, item):
    before = psutil.Process().num_fds()
    Queue._over(native.claim(handle, lib.ZL_QUEUE)).put(item)
    return psutil.Process().num_fds() - before


def test_descriptor_is_readable_exactly_while_there_are_items(fork, make_queue):
    queue = make_queue()
    queue.put("early")
    assert is_ready(queue)
    assert (queue.get(), is_ready(queue)) == ("early", False)
    finish(start(fork, lambda: [queue.put(number) for number in range(2)]))
    assert (is_ready(queue), queue.get(), is_ready(queue)) == (True, 0, True)
    finish(start(fork, queue.get))
    assert not is_ready(queue)


def test_closed_queue_has_no_descriptor(make_queue):
    queue = make_queue()
    queue.close()
    for call in (queue.fileno, lambda: queue.get_many(1)):
        with pytest.raises(ValueError, match="closed"):
            call()


@pytest.mark.parametrize("sender", ["this process", "a relative"])
def test_selector_from_before_a_queue_was_sent_hears_a_stranger(stranger, fork, sender):
    queue = mp.Queue()
    with selectors.DefaultSelector() as selector:
        selector.register(queue, selectors.EVENT_READ)
        if sender == "a relative":
            finish(start(fork, queue._note_sent))
            assert selector.select(0)
            with pytest.raises(Empty):
                queue.get_nowait()
        else:
            queue._note_sent()
        for number in range(2):
            assert not selector.select(0)
            gained = stranger.call(put_by_block, queue._channel.lease.name(b""), number)
            assert selector.select(0)
            assert queue.get_nowait() == number
    assert gained == 0


def put_without_descriptors(queue):
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    with pytest.raises(OSError, match="open files"):
        queue.put("unheard")


def test_put_that_cannot_ring_fails_and_sends_nothing(fork):
    watched = Queue._over(lease := native.new_queue(None))
    assert not is_ready(watched)
    finish(start(fork, put_without_descriptors, Queue._over(lease)))
    assert (watched.qsize(), is_ready(watched)) == (0, False)


def put_whenever_empty(queue):
    while True:
        if not queue.qsize():
            queue.put(0)


def take_all_the_time(queue):
    while True:
        queue.get()


@pytest.mark.watchdog(90 + KILLS)
def test_storm_of_killed_senders_never_leaves_the_descriptor_silent(fork, make_queue):
    """A second process takes each item, so that nearly every put has to ring. Either may be killed first."""
    queue = make_queue()
    with selectors.DefaultSelector() as selector:
        selector.register(queue, selectors.EVENT_READ)
        for _ in range(KILLS):
            children = [start(fork, work, queue) for work in (put_whenever_empty, take_all_the_time)]
            assert selector.select(PATIENCE_S)
            time.sleep(random.uniform(0, 0.002))
            kill(*random.sample(children, 2))
            rang = bool(selector.select(0))
            try:
                queue.get_nowait()
            except Empty:
                assert not selector.select(0)
            else:
                assert rang


def test_get_many_takes_what_is_there_up_to_its_limit(make_queue):
    queue = make_queue()
    for number in range(5):
        queue.put(torch.full((3,), number))
    assert [values_in(each) for each in queue.get_many(3)] == [[0], [1], [2]]
    assert [values_in(each) for each in queue.get_many(10**30, timeout=0)] == [[3], [4]]
    with pytest.raises(Empty):
        queue.get_many(3, timeout=0.01)


def test_get_many_waits_for_the_first_item_only(fork, make_queue):
    queue = make_queue()
    answers = mp.Queue()
    child = start(fork, lambda: answers.put(queue.get_many(8)))
    wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
    queue.put("one")
    assert answers.get(timeout=PATIENCE_S) == ["one"]
    finish(child)


@pytest.mark.parametrize(("most", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), (None, TypeError)])
def test_get_many_refuses_a_bad_limit_and_takes_nothing(make_queue, most, error):
    queue = make_queue()
    queue.put("kept")
    with pytest.raises(error):
        queue.get_many(most)
    assert queue.get_nowait() == "kept"


class Loads:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


def test_item_that_cannot_be_loaded_ends_a_batch_and_loses_no_other(make_queue):
    queue = make_queue()
    for item in (1, 2, Loads(int, "x"), 3):
        queue.put(item)
    assert queue.get_many(9) == [1, 2]
    with pytest.raises(ValueError, match="invalid literal"):
        queue.get_many(9)
    assert queue.get_many(9) == [3]


def test_handler_that_raises_in_a_batch_puts_all_of_it_back(make_queue):
    queue = make_queue()

    def handler(number, frame):
        signal.signal(number, signal.SIG_IGN)
        raise TimeoutError

    signal.signal(signal.SIGUSR1, handler)
    for item in (1, 2, Loads(signal.raise_signal, signal.SIGUSR1), 3):
        queue.put(item)
    with pytest.raises(TimeoutError):
        queue.get_many(9)
    assert queue.get_many(9) == [1, 2, None, 3]
