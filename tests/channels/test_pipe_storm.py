"""SIGKILL at random moments, for the writers and the readers of a Pipe and of a SimpleQueue.

ZEROLINK_TEST_KILLS sets the number of kills for each channel, and ZEROLINK_TEST_SEED the choices.
"""

import mmap
import os
import random
import time

import numpy as np
import pytest
import torch
from support import finish, kill, start, values_in, wait_for_live_bytes, wait_until

import zerolink_mp as mp
from zerolink_mp import _memory

KILLS = int(os.environ.get("ZEROLINK_TEST_KILLS", "40"))
SEED = int(os.environ.get("ZEROLINK_TEST_SEED", "1"))
WRITERS, ITEMS_PER_WRITER = 2, 1 << 26
LENGTHS = (1, 3, 200, 1000, 5, 3000, 30_000)


def shared_array(*shape, dtype=np.uint8):
    """Plain shared memory, so that the record of the storm does not depend on the code under test."""
    return np.frombuffer(mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape)


class Ledger:
    def __init__(self):
        self.begun, self.read = shared_array(WRITERS, dtype=np.int64), shared_array(2, dtype=np.int64)
        self.sent, self.arrivals = shared_array(WRITERS, ITEMS_PER_WRITER), shared_array(WRITERS, ITEMS_PER_WRITER)


def array_of(writer, number):
    return np.full(LENGTHS[number % len(LENGTHS)], number * WRITERS + writer)


def write(send, ledger, writer):
    while True:
        number = int(ledger.begun[writer])
        ledger.begun[writer] = number + 1
        send((writer, number, array_of(writer, number), None if number % 3 else torch.full((9,), number)))
        ledger.sent[writer, number] = 1


def read(receive, ledger, reader):
    while (item := receive()) is not None:
        writer, number, array, tensor = item
        ledger.arrivals[writer, number] += 1
        assert np.array_equal(array, array_of(writer, number))
        assert tensor is None if number % 3 else values_in(tensor) == [number]
        ledger.read[reader] += 1


@pytest.mark.watchdog(90 + KILLS)
@pytest.mark.parametrize("kind", ["duplex", "one-way", "SimpleQueue"])
def test_storm_of_kills_gives_no_wrong_byte_no_hang_and_no_leak(fork, kind):
    rng, ledger = random.Random(SEED), Ledger()
    if kind == "SimpleQueue":
        channel = fork.SimpleQueue()
        send, receive, readers = channel.put, channel.get, 2
    else:
        channel, far = fork.Pipe(kind == "duplex")
        send, receive, readers = far.send, channel.recv, 1  # as with the standard one, two would garble each other
    roles = [(write, send, ledger, i) for i in range(WRITERS)] + [(read, receive, ledger, i) for i in range(readers)]
    workers = [start(fork, *role) for role in roles]
    readers_killed = 0
    for count in range(KILLS):
        victim = rng.randrange(len(roles))
        time.sleep(rng.uniform(0, 0.004))
        kill(workers[victim])  # this fails if it has seen a wrong byte, and so has ended by itself
        readers_killed += victim >= WRITERS
        before = ledger.read.sum()
        workers[victim] = start(fork, *roles[victim])
        wait_until(lambda before=before: ledger.read.sum() > before, describe=lambda: workers)
        if count % 25 == 0:
            _memory.check()

    kill(*workers[:WRITERS])
    for _ in range(readers):
        send(None)
    finish(*workers[WRITERS:])

    sent, arrivals = ledger.sent[:, : ledger.begun.max()], ledger.arrivals[:, : ledger.begun.max()]
    lost = np.count_nonzero(sent > arrivals)
    print(f"{KILLS} kills, {np.count_nonzero(arrivals)} items, {lost} lost with {readers_killed} killed readers")
    assert arrivals.max() == 1, "an item arrived twice"
    assert lost <= readers_killed, "a killed reader can take at most one item with it"
    if kind != "SimpleQueue":
        # A kill between the pool and the descriptor leaves one item's blocks, until the readers' ends are closed.
        assert mp.stats().live_blocks <= 2 * KILLS
        channel.close()
    wait_for_live_bytes(0)
