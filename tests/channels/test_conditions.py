"""Condition and Barrier: who is woken, and what a death does to the others."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from multiprocessing import synchronize
from threading import BrokenBarrierError

import pytest
from memory.test_stopped_owner import stopped_owner
from support import PATIENCE_S, die, finish, kill, start, wait_until, wait_until_asleep

import zerolink_mp as mp

STANDARD = multiprocessing.get_context("fork")
BROKEN = 7


def wait_once(condition, entered):
    with condition:
        entered.release()
        assert condition.wait(PATIENCE_S)


def line_up(ctx, condition, count):
    """Starts waiters, each once the last has let go of the lock in its wait."""
    entered, waiters = ctx.Semaphore(0), []
    for _ in range(count):
        waiters.append(start(ctx, wait_once, condition, entered))
        assert entered.acquire(timeout=PATIENCE_S)
        with condition:
            pass
    return waiters


def waiting_on(condition):
    return int(repr(condition).rpartition(" ")[2].removesuffix(")>"))


@pytest.mark.parametrize(
    "make",
    [mp.Condition, lambda: mp.Condition(mp.Lock()), lambda: mp.Condition(STANDARD.RLock())],
    ids=["own lock", "our Lock", "standard RLock"],
)
def test_notify_wakes_just_so_many_and_passes_over_the_dead(fork, make):
    condition = make()
    dead, first, second, third = line_up(fork, condition, 4)
    kill(dead)
    with condition:
        condition.notify(0)
        assert waiting_on(condition) == 3
        condition.notify(2)
    finish(first, second)
    assert waiting_on(condition) == 1
    with condition:
        condition.notify_all()
        assert not condition.wait(0.03)
    finish(third)


@pytest.mark.parametrize("name", ["Lock", "RLock"])
def test_the_standard_condition_works_over_our_locks(fork, name):
    condition = STANDARD.Condition(getattr(fork, name)())
    assert type(condition) is synchronize.Condition
    waiters = line_up(fork, condition, 2)
    with condition:
        condition.notify_all()
    finish(*waiters)


def test_a_waiter_that_dies_with_a_notification_passes_it_on(fork):
    condition = fork.Condition()
    first, second = line_up(fork, condition, 2)
    with condition:
        condition.notify()
        assert waiting_on(condition) == 1
        kill(first)
    finish(second)


def test_it_does_not_pass_to_one_who_came_after_it(fork):
    condition = fork.Condition()
    (first,) = line_up(fork, condition, 1)
    with condition:
        condition.notify()
        kill(first)
        assert not condition.wait(0.05)


def test_a_wait_gives_back_every_level_of_an_rlock_and_needs_the_lock():
    condition = mp.Condition()
    for call in (condition.wait, condition.notify):
        with pytest.raises(AssertionError):
            call()

    def notify():
        with condition:
            condition.notify()

    with condition, condition:
        threading.Thread(target=notify).start()
        assert condition.wait(PATIENCE_S)
        assert condition._lock._semlock._count() == 2


def test_hundreds_can_wait_at_once():
    condition, entered = mp.Condition(), mp.Semaphore(0)
    threads = [threading.Thread(target=wait_once, args=(condition, entered)) for _ in range(200)]
    for thread in threads:
        thread.start()
    wait_until(lambda: waiting_on(condition) == 200)
    with condition:
        condition.notify(150)
        assert waiting_on(condition) == 50
        condition.notify_all()
    for thread in threads:
        thread.join()


def arrive(barrier):
    try:
        barrier.wait()
    except BrokenBarrierError:
        sys.exit(BROKEN)


def gather(ctx, barrier, count):
    parties = [start(ctx, arrive, barrier) for _ in range(count)]
    wait_until(lambda: barrier.n_waiting == count)
    return parties


def test_each_round_runs_the_action_once_and_gives_each_index_once(fork):
    rounds, seen = fork.RawValue("i"), fork.Array("i", 50)

    def count_round():
        rounds.value += 1

    def take_part():
        for number in range(50):
            index = barrier.wait()
            assert rounds.value == number + 1
            with seen:
                seen[number] += 1 << 4 * index

    barrier = fork.Barrier(3, count_round, PATIENCE_S)
    finish(*[start(fork, take_part) for _ in range(3)])
    assert seen[:] == [0x111] * 50


def test_a_party_that_dies_waiting_breaks_the_barrier_until_it_is_reset(quick_ctx):
    barrier = quick_ctx.Barrier(3)
    victim, survivor = gather(quick_ctx, barrier, 2)
    kill(victim)
    assert barrier.broken
    finish(survivor, exitcode=BROKEN)
    with pytest.raises(BrokenBarrierError):
        barrier.wait()
    barrier.reset()
    parties = gather(quick_ctx, barrier, 2)
    assert barrier.wait() == 2
    finish(*parties)


def test_the_last_to_come_does_not_count_a_dead_party(fork):
    barrier = fork.Barrier(2, action=pytest.fail)
    kill(*gather(fork, barrier, 1))
    with pytest.raises(BrokenBarrierError, match="a party died"):
        barrier.wait()


@pytest.mark.parametrize(("end", "exitcode"), [(die, -signal.SIGKILL), (lambda: os._exit(0), 0)], ids=["kill", "exit"])
def test_a_party_that_ends_in_the_action_breaks_the_barrier(fork, end, exitcode):
    barrier = fork.Barrier(2, end)
    (waiter,) = gather(fork, barrier, 1)
    finish(start(fork, arrive, barrier), exitcode=exitcode)
    finish(waiter, exitcode=BROKEN)
    assert barrier.broken


@pytest.mark.parametrize("cause", ["abort", "reset", "timeout", "action"])
def test_waiters_are_refused(fork, cause):
    barrier = fork.Barrier(2 if cause == "action" else 3, lambda: 1 / 0)
    (waiter,) = gather(fork, barrier, 1)
    if cause in ("abort", "reset"):
        getattr(barrier, cause)()
    else:
        with pytest.raises(ZeroDivisionError if cause == "action" else BrokenBarrierError):
            barrier.wait(0.01)
    finish(waiter, exitcode=BROKEN)
    assert (barrier.broken, barrier.n_waiting) == (cause != "reset", 0)


def test_an_interrupted_party_only_leaves(fork):
    barrier = fork.Barrier(2)

    def be_interrupted():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        barrier.wait()

    party = start(fork, be_interrupted)
    wait_until(lambda: barrier.n_waiting == 1)
    party.terminate()
    finish(party)
    assert (barrier.broken, barrier.n_waiting) == (False, 0)


@pytest.mark.parametrize("call", ["abort", "reset"])
def test_what_the_action_does_to_its_own_barrier_has_the_standard_result(fork, call):
    def outcome(ctx):
        def action():
            seen.append(barrier.n_waiting)
            getattr(barrier, call)()

        seen, barrier = [], ctx.Barrier(2, action)
        (waiter,) = gather(fork, barrier, 1)
        seen.append(barrier.wait())
        finish(waiter)
        return seen, barrier.broken

    assert outcome(fork) == outcome(STANDARD)


@pytest.mark.parametrize("cause", ["timeout", "abort"])
def test_a_barrier_breaks_while_a_stopped_process_has_the_pools_lock(fork, cause):
    barrier, go = fork.Barrier(4), fork.Event()
    (early,) = gather(fork, barrier, 1)
    late = start(fork, lambda: (go.wait(), arrive(barrier)))
    with stopped_owner():
        go.set()
        wait_until_asleep(late.pid)
        if cause == "abort":
            barrier.abort()
        else:
            with pytest.raises(BrokenBarrierError):
                barrier.wait(0.01)
        finish(early, late, exitcode=BROKEN)
    assert (barrier.broken, barrier.n_waiting) == (True, 0)


def test_parties_with_no_timeout_outwait_a_stopped_process_that_has_the_pools_lock(fork):
    barrier, go = fork.Barrier(2), fork.Event()
    (early,) = gather(fork, barrier, 1)
    late = start(fork, lambda: (go.wait(), arrive(barrier)))
    with stopped_owner():
        go.set()
        time.sleep(0.3)  # long enough for each to give up on the pool's lock, and try again
    finish(early, late)


def test_a_process_that_the_action_started_can_abort_the_barrier(fork):
    children = []
    barrier = fork.Barrier(1, lambda: children.append(start(fork, barrier.abort)))
    barrier.wait()
    finish(*children)
    assert barrier.broken
