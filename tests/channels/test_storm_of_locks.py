"""SIGKILL at random moments, and at each step, for the users of every lock, semaphore, event, condition and barrier.

ZEROLINK_TEST_KILLS sets the number of kills, a fifth for each test, and ZEROLINK_TEST_SEED the choices.
"""

import contextlib
import gc
import itertools
import mmap
import os
import random
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import BrokenBarrierError

import pytest
from support import PATIENCE_S, die, kill, start, wait_until

import zerolink_mp as mp
from zerolink_mp import _memory

KILLS = int(os.environ.get("ZEROLINK_TEST_KILLS", "150"))
SEED = int(os.environ.get("ZEROLINK_TEST_SEED", "1"))
WORKERS = 3


def shared_integers(count):
    """Plain shared memory, so that the record of the storm does not depend on the code under test."""
    return memoryview(mmap.mmap(-1, 8 * count)).cast("q")


class Locks:
    """Only one is ever inside, and whoever finds the work of another half done has been warned."""

    def __init__(self):
        self.value = mp.Value("q")
        self.locks, self.inside = [mp.Lock(), mp.RLock(), self.value.get_lock()], shared_integers(3)

    def step(self, worker):
        for place, lock in enumerate(self.locks):
            with warnings.catch_warnings(record=True, action="always") as said, lock:
                if said:
                    # A kill before this store leaves the lock held, so the next is warned too.
                    self.inside[place] = 0
                assert not self.inside[place]
                self.inside[place] = os.getpid()
                if place == 2:
                    self.value.value += 1
                os.sched_yield()
                assert self.inside[place] == os.getpid()
                self.inside[place] = 0


class Semaphores:
    """A killed worker may take a permit with it, so each kill is made up for."""

    def __init__(self):
        self.semaphores = mp.Semaphore(1), mp.BoundedSemaphore(1)

    def step(self, worker):
        for semaphore in self.semaphores:
            semaphore.acquire()
            os.sched_yield()
            with contextlib.suppress(ValueError):
                semaphore.release()
        assert self.semaphores[1].get_value() <= 1

    def make_up_for_kill(self):
        self.semaphores[0].acquire(False)
        for semaphore in self.semaphores:
            with contextlib.suppress(ValueError):
                semaphore.release()


class Events:
    """The first worker drives, and waits for nobody."""

    def __init__(self):
        self.event = mp.Event()

    def step(self, worker):
        if worker:
            assert self.event.wait()
        else:
            self.event.set()
            self.event.clear()
            time.sleep(0.0001)


class Conditions:
    """The first worker notifies once for each item, and makes the next only when that one has been taken."""

    def __init__(self):
        self.condition, self.items = mp.Condition(), shared_integers(1)

    def step(self, worker):
        with warnings.catch_warnings(record=True, action="always") as said, self.condition:
            while True:
                if said:  # the dead holder may have had a notification to give, or have used one up
                    self.condition.notify_all()
                    said.clear()
                if not worker or self.items[0]:
                    break
                self.condition.wait()
            if worker:
                self.items[0] = 0
            elif not self.items[0]:
                self.items[0] = 1
                self.condition.notify()
        os.sched_yield()


class Barriers:
    """Each round needs all the workers. Whoever is refused mends the barrier."""

    def __init__(self):
        self.barrier = mp.Barrier(WORKERS, os.sched_yield)

    def step(self, worker):
        while True:
            try:
                assert 0 <= self.barrier.wait() < WORKERS
                return
            except BrokenBarrierError:
                if self.barrier.broken:
                    self.barrier.reset()


def work(subject, steps, worker):
    while True:
        subject.step(worker)
        steps[worker] += 1


def storm(fork, subject):
    rng, steps = random.Random(SEED), shared_integers(WORKERS)
    workers = [start(fork, work, subject, steps, worker) for worker in range(WORKERS)]
    for count in range(KILLS // 5):
        victim = rng.randrange(WORKERS)
        time.sleep(rng.uniform(0, 0.002))
        # A worker that saw something wrong has exited by itself, which fails here.
        kill(workers[victim])
        if isinstance(subject, Semaphores):
            subject.make_up_for_kill()
        workers[victim] = start(fork, work, subject, steps, victim)
        before = steps.tolist()
        wait_until(lambda before=before: all(map(int.__gt__, steps, before)), describe=lambda: workers)
        if count % 25 == 0:
            _memory.check()
    kill(*workers)


@pytest.mark.watchdog(90 + KILLS)
@pytest.mark.parametrize("kind", [Locks, Semaphores, Events, Conditions, Barriers])
def test_storm_of_kills_hangs_nobody_and_leaks_nothing(fork, kind):
    storm(fork, kind())
    gc.collect()
    mp.empty_cache()
    assert _memory.home().figures().used_bytes == 0


def dies_at(step, act):
    """Runs `act` in a child that is killed at that call or return. False if it has fewer."""
    if not (pid := os.fork()):
        steps, exit_code = itertools.count(), 1
        try:
            sys.setprofile(lambda *_: next(steps) == step and die())
            act()
            sys.setprofile(None)
            exit_code = 0
        finally:
            os._exit(exit_code)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    return bool(exit_code)


def passes(barrier, timeout=PATIENCE_S):
    try:
        barrier.wait(timeout)
    except BrokenBarrierError:
        return False
    return True


def last_party(step, threads):
    barrier = mp.Barrier(2, os.sched_yield)
    first = threads.submit(passes, barrier, None)
    wait_until(lambda: barrier.n_waiting)
    died = dies_at(step, barrier.wait)
    # If it died before it had arrived, this takes its place.
    passes(barrier, 0)
    assert first.result(PATIENCE_S) or died
    expect_a_round_after_reset(barrier, threads)
    return died


def party_that_times_out(step, threads):
    barrier = mp.Barrier(2)
    died = dies_at(step, lambda: passes(barrier, 0))
    assert barrier.n_waiting == 0 and not passes(barrier, 0)
    expect_a_round_after_reset(barrier, threads)
    return died


def expect_a_round_after_reset(barrier, threads):
    barrier.reset()
    other = threads.submit(passes, barrier)
    assert passes(barrier) and other.result(PATIENCE_S)


def waiter_and_notifier(step, threads):
    condition, entered = mp.Condition(), mp.Event()

    def act():
        with condition:
            condition.wait(0)
            condition.notify()

    def wait():
        with condition:
            entered.set()
            return condition.wait(PATIENCE_S)

    survivor = threads.submit(wait)
    assert entered.wait(PATIENCE_S)
    if died := dies_at(step, act):
        with condition:
            condition.notify()
    assert survivor.result(PATIENCE_S)
    return died


def writer(step, threads):
    value, array = mp.Value("i"), mp.Array("i", 1)

    def act():
        with value:
            value.value = array[0] = 1

    died = dies_at(step, act)
    assert value.value >= array[0] >= (not died)
    return died


@pytest.mark.filterwarnings("ignore:.*was killed", "ignore:.*use of fork")
@pytest.mark.parametrize("trial", [last_party, party_that_times_out, waiter_and_notifier, writer])
def test_a_kill_at_each_step_of_the_python_code_hangs_nobody(trial):
    """tests/native does the same for the steps of the C code."""
    with ThreadPoolExecutor(1) as threads:
        deaths = next(step for step in itertools.count() if not trial(step, threads))
    assert deaths > 10
    gc.collect()
    mp.empty_cache()
    assert _memory.home().figures().used_bytes == 0
