"""SIGKILL at random moments, for producers and consumers alike.

ZEROLINK_TEST_KILLS sets the number of kills and ZEROLINK_TEST_SEED the choices. The scheduler still varies each run.
"""

import mmap
import os
import random
import time

import numpy as np
import pytest
import torch
from support import PATIENCE_S, finish, kill, start, values_in, wait_for_live_bytes, wait_until

import zerolink_mp as mp
from zerolink_mp import _memory

KILLS = int(os.environ.get("ZEROLINK_TEST_KILLS", "150"))
SEED = int(os.environ.get("ZEROLINK_TEST_SEED", "1"))
PRODUCERS = CONSUMERS = 2
BOUND = 8
MESSAGES_PER_PRODUCER = 1 << 26
LENGTHS = (1, 100, 1000, 5000, 70_000, 300_001)


def shared_array(shape, dtype):
    """Plain shared memory, so that the record of the storm does not depend on the code under test."""
    return np.frombuffer(mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape)


class Ledger:
    def __init__(self):
        self.begun = shared_array(PRODUCERS, np.int64)
        self.put_returned = shared_array((PRODUCERS, MESSAGES_PER_PRODUCER), np.uint8)
        self.arrivals = shared_array((PRODUCERS, MESSAGES_PER_PRODUCER), np.uint8)
        self.consumed = shared_array(CONSUMERS, np.int64)


def contents(producer, number):
    """The length and value of a message's tensor, and the bytes that go with it."""
    padding = bytes([number % 256]) * (200_000 if number % 7 == 0 else 10)
    return LENGTHS[number % len(LENGTHS)], number * PRODUCERS + producer, padding


def produce(queue, ledger, producer):
    while True:
        number = int(ledger.begun[producer])
        ledger.begun[producer] = number + 1
        length, value, padding = contents(producer, number)
        tensor = (mp.empty if number % 5 < 2 else torch.empty)(length, dtype=torch.int32).fill_(value)
        queue.put((producer, number, tensor, padding))
        ledger.put_returned[producer, number] = 1


def consume(queue, ledger, consumer):
    recent = []
    while (message := queue.get()) is not None:
        ledger.arrivals[message[:2]] += 1
        # Checking each tensor again later catches a block that was reused while it was still held.
        recent = [*recent[-2:], message]
        for producer, number, tensor, padding in (recent[0], message):
            assert (len(tensor), *values_in(tensor), padding) == contents(producer, number)
        ledger.consumed[consumer] += 1


@pytest.mark.watchdog(90 + KILLS)
def test_storm_of_kills_gives_no_wrong_byte_no_hang_and_no_leak(fork):
    rng, queue, ledger = random.Random(SEED), fork.Queue(BOUND), Ledger()
    roles = [(produce, i) for i in range(PRODUCERS)] + [(consume, i) for i in range(CONSUMERS)]
    workers = [start(fork, role, queue, ledger, i) for role, i in roles]
    consumers_killed = 0
    for count in range(KILLS):
        victim = rng.randrange(len(roles))
        role, i = roles[victim]
        time.sleep(rng.uniform(0, 0.004))
        # A worker that saw a wrong byte has exited by itself, which fails here.
        kill(workers[victim])
        consumers_killed += role is consume
        before = ledger.consumed.sum()
        wait_until(lambda before=before: ledger.consumed.sum() > before, describe=lambda: workers)
        workers[victim] = start(fork, role, queue, ledger, i)
        if count % 25 == 0:
            _memory.check()

    kill(*workers[:PRODUCERS])
    for _ in range(CONSUMERS):
        queue.put(None, timeout=PATIENCE_S)
    finish(*workers[PRODUCERS:])

    sent, arrivals = ledger.put_returned[:, : ledger.begun.max()], ledger.arrivals[:, : ledger.begun.max()]
    lost = np.count_nonzero(sent > arrivals)
    print(f"{KILLS} kills, {np.count_nonzero(arrivals)} messages, {lost} lost with {consumers_killed} killed consumers")
    assert arrivals.max() == 1, "a message arrived twice"
    assert lost <= consumers_killed, "a killed consumer can take at most one message with it"
    wait_for_live_bytes(0)
    for i in range(BOUND):
        queue.put_nowait(i)
    assert (queue.full(), queue.qsize()) == (True, BOUND)
