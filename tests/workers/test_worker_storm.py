"""SIGKILL at random moments, for the workers of a Pool and an executor, and for readers that claim.

ZEROLINK_TEST_KILLS sets the number of kills for each, and ZEROLINK_TEST_SEED the choices.
"""

import collections
import itertools
import mmap
import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from support import finish, kill, start, values_in, wait_for_live_bytes, wait_until

import zerolink_mp as mp
from zerolink_mp import _memory

KILLS = int(os.environ.get("ZEROLINK_TEST_KILLS", "30"))
SEED = int(os.environ.get("ZEROLINK_TEST_SEED", "1"))
WORKERS, MOST_TASKS = 3, 1 << 28

pytestmark = pytest.mark.watchdog(90 + KILLS)


def counters():
    """Plain shared memory, so that the record of the storm does not depend on the code under test."""
    return np.frombuffer(mmap.mmap(-1, MOST_TASKS), np.uint8)


def payload(number):
    if number % 8 > 2:
        return number
    return (np.full(20_000, number), torch.full((100,), number), torch.full((30_000,), number))[number % 8]


def assert_whole(number, item):
    assert type(item) is type(payload(number))
    assert values_in(torch.as_tensor(item)) == [number]


def work(number, item):
    work.runs[number] += 1
    assert_whole(number, item)
    return payload(number)


@pytest.mark.parametrize(("kind", "retries"), [("pool", 0), ("pool", 200), ("executor", 0), ("executor", 200)])
def test_each_task_has_one_outcome_in_a_storm_of_kills(fork, kind, retries):
    rng, work.runs = random.Random(SEED), counters()
    outcomes, failed, wrong = collections.Counter(), set(), []
    room, is_over = threading.Semaphore(32), threading.Event()

    def note(number, outcome):
        try:
            failed.add(number) if isinstance(outcome, mp.WorkerDiedError) else assert_whole(number, outcome)
        except AssertionError:
            wrong.append((number, outcome))
        outcomes[number] += 1
        room.release()

    def submit_all():
        for submit_all.count in itertools.count():
            if is_over.is_set():
                return
            room.acquire()
            submit(submit_all.count)

    def submit(number):
        if kind == "pool":
            callback = lambda outcome: note(number, outcome)  # noqa: E731
            pool.apply_async(work, (number, payload(number)), {}, callback, callback)
        else:
            future = pool.submit(work, number, payload(number))
            future.add_done_callback(lambda done: note(number, done.exception() or done.result()))

    pool = (
        fork.Pool(WORKERS, retries=retries)
        if kind == "pool"
        else mp.ProcessPoolExecutor(WORKERS, fork, retries=retries)
    )
    with pool:
        (submitter := threading.Thread(target=submit_all, daemon=True)).start()
        wait_until(lambda: outcomes)
        for count in range(KILLS):
            time.sleep(rng.uniform(0, 0.004))
            workers = pool._pool if kind == "pool" else pool._supervisor.crew.processes
            wait_until(lambda workers=workers: len(workers) == WORKERS)
            (victim := rng.choice(workers)).kill()
            wait_until(lambda victim=victim, workers=workers: victim not in workers)
            before = len(outcomes)
            wait_until(lambda before=before: len(outcomes) > before)
            if count % 25 == 0:
                _memory.check()
        is_over.set()
        submitter.join()
        wait_until(lambda: len(outcomes) == submit_all.count, describe=lambda: (len(outcomes), submit_all.count))

    runs = work.runs[: submit_all.count]
    print(f"{KILLS} kills, {len(runs)} tasks, {len(failed)} failed, {int(runs.sum()) - len(runs)} more runs than tasks")
    assert (wrong, set(outcomes.values())) == ([], {1})
    assert set(np.flatnonzero(runs == 0)) <= failed
    assert len(failed) <= (0 if retries else KILLS)
    assert runs.max() == 1 or (retries and runs.sum() <= len(runs) + KILLS)
    wait_for_live_bytes(0)


def read(items, finished):
    while True:
        with items.claim() as (number, item):
            if number is None:
                return
            assert_whole(number, item)
            finished[number] += 1


def test_no_claimed_item_is_lost_in_a_storm_of_kills(fork):
    rng, items, finished, total = random.Random(SEED), fork.Queue(), counters(), 0
    readers = [start(fork, read, items, finished) for _ in range(WORKERS)]
    for count in range(KILLS):
        for total in range(total, total + 60):  # noqa: B020
            items.put((total, payload(total)))
        total += 1
        time.sleep(rng.uniform(0, 0.001))
        # A reader that saw a wrong byte has exited by itself, which fails here.
        kill(readers[victim := rng.randrange(WORKERS)])
        readers[victim] = start(fork, read, items, finished)
        wait_until(lambda: items.qsize() < 200)
        if count % 25 == 0:
            _memory.check()
    wait_until(lambda: finished[:total].all() and items.empty())
    for _ in readers:
        items.put((None, None))
    finish(*readers)
    again = int(finished[:total].sum()) - total
    print(f"{KILLS} kills, {total} items, {again} begun again")
    assert again <= KILLS, "only a kill inside the block may repeat an item"
    wait_for_live_bytes(0)
