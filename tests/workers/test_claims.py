"""``with queue.claim() as item:``"""

import os
import queue
import sys

import pytest
import torch
from support import PATIENCE_S, die, finish, kill, start, stay, values_in, wait_until, wait_until_asleep

import zerolink_mp as mp


def claim_and_stay(items):
    with items.claim():
        stay()


def test_an_item_goes_back_to_the_front_when_its_reader_is_killed(quick_ctx):
    items = quick_ctx.Queue()
    for number in range(3):
        items.put(torch.full((5000,), number))
    readers = []
    for left in (2, 1):
        readers.append(start(quick_ctx, claim_and_stay, items))
        wait_until(lambda left=left: items.qsize() == left)
    kill(*readers)
    mp.stats()  # ends the holds of the dead, which must not end their claims
    wait_until(lambda: items.qsize() == 3)
    assert [values_in(items.get_nowait()) for _ in range(3)] == [[0], [1], [2]]


def expect(items, wanted):
    assert items.get() == wanted


def test_a_reader_that_already_waits_gets_a_dead_readers_item(fork):
    items = fork.Queue()
    items.put("work")
    holder = start(fork, claim_and_stay, items)
    wait_until(items.empty)
    waiter = start(fork, expect, items, "work")
    wait_until_asleep(waiter.pid)
    kill(holder)
    finish(waiter)


def finish_and_die(items):
    with items.claim():
        pass
    die()


def test_a_finished_item_stays_gone(fork):
    items = fork.Queue()
    items.put(1)
    finish(start(fork, finish_and_die, items), exitcode=-9)
    with pytest.raises(queue.Empty):
        items.claim(timeout=0.1)


@pytest.mark.parametrize(("error", "left"), [(ValueError, 0), (KeyboardInterrupt, 1), (SystemExit, 1)])
def test_only_an_exception_that_ends_a_program_puts_the_item_back(error, left):
    items = mp.Queue()
    items.put(1)
    with pytest.raises(error), items.claim():
        raise error
    assert items.qsize() == left


def test_a_claim_that_is_dropped_unused_goes_back():
    items = mp.Queue()
    items.put(1)
    items.claim()
    assert items.get(timeout=PATIENCE_S) == 1


def test_a_forked_child_cannot_end_its_parents_claim():
    items = mp.Queue()
    items.put(1)
    with (claim := items.claim()):
        if not (child := os.fork()):
            claim.__exit__(SystemExit, SystemExit(), None)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert items.empty()
    assert items.empty()


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_an_item_that_cannot_be_loaded_is_used_up():
    items = mp.Queue()
    items.put(Unloadable())
    items.put(2)
    with pytest.raises(ValueError, match="not a number"):
        items.claim()
    with items.claim(block=False) as item:
        assert item == 2
    with pytest.raises(queue.Empty):
        items.claim(block=False)


def claim_and_exit(items):
    with items.claim():
        sys.exit(3)


def test_a_returned_item_is_still_one_unfinished_task(fork):
    items = fork.JoinableQueue()
    items.put(1)
    finish(start(fork, claim_and_exit, items), exitcode=3)
    with items.claim(timeout=PATIENCE_S):
        items.task_done()
    items.join()
    with pytest.raises(ValueError, match="too many"):
        items.task_done()


def test_a_dead_readers_item_ends_with_its_queue(fork):
    items = fork.Queue()
    items.put(torch.ones(5000))
    reader = start(fork, claim_and_stay, items)
    wait_until(items.empty)
    kill(reader)
    del items, reader
    assert mp.stats().live_bytes == 0
