"""SimpleQueue has no lock for a killed process to keep, and still serves the standard library's pools."""

import multiprocessing.pool
import os
import pickle
import random
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from support import KIB, MIB, PATIENCE_S, die, echo, finish, kill, start, wait_until, wait_until_asleep

import zerolink_mp as mp


def test_killed_reader_blocks_nobody(fork):
    queue = fork.SimpleQueue()
    wait_until_asleep((reader := start(fork, queue.get)).pid)
    kill(reader)
    queue.put(1)
    assert queue.get() == 1


def test_item_that_went_around_the_pool_is_absent_if_its_sender_is_killed(fork):
    mp.configure(limit=4 * MIB)
    queue = fork.SimpleQueue()
    writer = start(fork, queue.put, bytes(8 * MIB))
    wait_until(lambda: not queue.empty())
    kill(writer)
    queue.put("next")
    assert (queue.get(), queue.empty()) == ("next", True)


class KillsItsReader:
    def __reduce__(self):
        return die, ()


def test_sender_of_such_an_item_goes_on_if_its_reader_is_killed(fork):
    mp.configure(limit=4 * MIB)
    queue = fork.SimpleQueue()
    reader = start(fork, queue.get)
    queue.put([KillsItsReader(), bytes(8 * MIB)])
    finish(reader, exitcode=-9)


class FailsToLoad:
    def __reduce__(self):
        return int, ("no number",)


def test_sender_of_such_an_item_goes_on_while_its_reader_keeps_the_error(fork):
    mp.configure(limit=4 * MIB)
    queue = fork.SimpleQueue()
    writer = start(fork, queue.put, [FailsToLoad(), bytes(8 * MIB)])
    with pytest.raises(ValueError, match="no number") as caught:
        queue.get()
    finish(writer)
    assert caught.tb is not None


def test_raw_bytes_and_items_can_be_received_as_each_other():
    queue = mp.SimpleQueue()
    for raw in b"", b"no pickle", pickle.dumps("item"):
        queue._writer.send_bytes(raw)
    queue.put([1])
    assert [queue._reader.recv_bytes(), queue._reader.recv_bytes(), queue.get()] == [b"", b"no pickle", "item"]
    assert pickle.loads(queue._reader.recv_bytes()) == [1]


def get_under_interrupts():
    rng, queue, armed, interrupts = random.Random(1), mp.SimpleQueue(), False, 0

    def interrupt(*_):
        if armed:
            raise TimeoutError

    signal.signal(signal.SIGALRM, interrupt)
    while interrupts < 2000:
        queue.put("item")
        got = None
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 2e-5))
            got = queue.get()
            armed = False
        except TimeoutError:
            armed, interrupts = False, interrupts + 1
        assert (got is None) != queue.empty()
        if got is None:
            queue.get()


def test_signal_anywhere_in_get_loses_no_item(fork):
    finish(start(fork, get_under_interrupts))


def test_full_pool_holds_the_writer_of_small_items_back(fork):
    mp.configure(limit=2 * MIB)
    queue, count = fork.SimpleQueue(), 3000
    writer = start(fork, lambda: [queue.put((number, bytes(6 * KIB))) for number in range(count)])
    wait_until(lambda: mp.stats().live_bytes > 6 * MIB)
    wait_until_asleep(writer.pid)
    assert [queue.get()[0] for _ in range(count)] == list(range(count))
    finish(writer)


def test_close_gives_up_the_descriptors_and_the_items():
    before = len(os.listdir("/proc/self/fd"))
    queue = mp.SimpleQueue()
    queue.put(bytes(MIB))
    for _ in range(2):
        queue.close()
    assert (len(os.listdir("/proc/self/fd")), mp.stats().live_bytes) == (before, 0)
    for call in queue.get, queue.empty, lambda: queue.put(1), lambda: queue.put(print):
        with pytest.raises(OSError, match="handle is closed"):
            call()


def test_standard_executor_works_on_our_context(quick_ctx):
    with ProcessPoolExecutor(2, quick_ctx) as executor:
        assert [array.sum() for array in executor.map(np.ones, [1, MIB] * 3, timeout=PATIENCE_S)] == [1, MIB] * 3
        with pytest.raises(BrokenProcessPool):
            executor.submit(die).result(PATIENCE_S)


def test_standard_pool_works_on_our_context(quick_ctx):
    with multiprocessing.pool.Pool(2, context=quick_ctx, maxtasksperchild=3) as pool:
        assert [array.sum() for array in pool.imap(echo, [np.ones(MIB)] * 8)] == [MIB] * 8
        pool.close()
        pool.join()


@pytest.mark.parametrize("size", [1, MIB])
def test_standard_pool_can_be_terminated_while_its_tasks_back_up(fork, size):
    def tasks():
        while True:
            yield bytes(size)

    for _ in range(3):
        with multiprocessing.pool.Pool(2, context=fork) as pool:
            assert next(pool.imap(len, tasks())) == size
            time.sleep(0.02)
