"""install(), in this process and in its children. tests/cli/test_run.py has what needs a new interpreter."""

import concurrent.futures
import logging
import logging.handlers
import multiprocessing.context
import multiprocessing.pool
import operator
import os
import threading

import pytest
import torch.multiprocessing
from support import die, finish, receive, start
from torch.utils.data import DataLoader

import zerolink_mp as mp
from zerolink_mp._channels import locks

ARGUMENTS = {
    **dict.fromkeys(("Queue", "JoinableQueue", "SimpleQueue", "Lock", "RLock", "Semaphore", "BoundedSemaphore"), ()),
    "Event": (),
    "Condition": (),
    "Barrier": (2,),
    "Pipe": (),
    "Value": ("i",),
    "Array": ("i", 2),
    "RawValue": ("i",),
    "RawArray": ("i", 2),
}


def class_behind(made):
    made = made[0] if isinstance(made, tuple) else made
    return type(getattr(getattr(made, "_obj", made), "_wrapper", made))


def standard_makers(*makers):
    """The names of those that do not give one of ours."""
    return [
        name
        for maker in makers or (multiprocessing, torch.multiprocessing, multiprocessing.get_context("spawn"))
        for name, arguments in ARGUMENTS.items()
        if not class_behind(getattr(maker, name)(*arguments)).__module__.startswith("zerolink_mp")
    ]


def test_every_context_hands_out_ours_also_one_that_was_fetched_before():
    contexts = [multiprocessing.get_context(method) for method in (None, "fork", "spawn", "forkserver")]
    assert standard_makers(contexts[1]) == list(ARGUMENTS)
    mp.install()
    path = os.environ["PYTHONPATH"]
    mp.install()
    assert standard_makers(multiprocessing, torch.multiprocessing, *contexts) == []
    assert os.environ["PYTHONPATH"] == path
    with torch.multiprocessing.Pool(1) as pool, pytest.raises(mp.WorkerDiedError):
        pool.apply(die)


def test_it_leaves_the_start_method_open_and_another_librarys_maker_in_place(monkeypatch):
    multiprocessing.set_start_method(None, force=True)
    monkeypatch.setattr(multiprocessing, "Lock", threading.Lock)
    mp.install()
    assert multiprocessing.get_start_method(allow_none=True) is None and multiprocessing.Lock is threading.Lock


class DiesOnce:
    def __init__(self):
        self.lives = mp.share(torch.ones(()))

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5 and self.lives:
            self.lives.zero_()
            die()
        return torch.rand(3)


def epoch_is_torchs():
    dataset = DiesOnce()
    torch.manual_seed(0)
    with pytest.warns(RuntimeWarning, match="SIGKILL"):
        survived = list(DataLoader(dataset, 2, num_workers=2, multiprocessing_context="fork"))
    torch.manual_seed(0)
    calm = list(DataLoader(dataset, 2, num_workers=2, multiprocessing_context="fork"))
    return torch.equal(torch.cat(survived), torch.cat(calm))


def report(connection):
    connection.send((standard_makers(), epoch_is_torchs()))


@pytest.mark.parametrize("method", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_child_has_it_too(method):
    """The fork server has been running since before install(), so it has none of its environment."""
    mp.install()
    ours, theirs = multiprocessing.Pipe()
    child = start(multiprocessing.get_context(method), report, theirs)
    assert receive(ours) == ([], True)
    finish(child)


class LastingProcess(multiprocessing.context.ForkProcess):
    daemon = property(lambda self: False, lambda self, value: None)


class LastingContext(multiprocessing.context.ForkContext):
    Process = LastingProcess


def own_class():
    return type(multiprocessing.current_process()).__name__


def test_a_context_of_the_programs_own_keeps_its_process_class():
    mp.install()
    for pool in (LastingContext().Pool(1), multiprocessing.pool.Pool(1, context=LastingContext())):
        with pool:
            assert pool.apply(own_class) == "LastingProcess"


def test_a_full_pool_gives_standard_primitives(monkeypatch):
    def refuse(value):
        raise mp.PoolExhaustedError

    mp.install()
    monkeypatch.setattr(locks.native, "new_sync", refuse)
    (event := multiprocessing.Event()).set()
    assert event.wait() and type(event) is multiprocessing.synchronize.Event
    assert mp.stats().fallback_reasons["standard_primitive"]


def use_manager(table, lock, queue):
    with lock:
        table["sum"] = queue.get().sum().item()


def log_to(queue):
    logger = logging.getLogger("worker")
    logger.addHandler(logging.handlers.QueueHandler(queue))
    logger.warning("step %d", 7)


def test_the_standard_librarys_own_users_keep_working():
    mp.install()
    fork = multiprocessing.get_context("fork")
    with fork.Manager() as manager:
        table, lock, queue = manager.dict(), manager.Lock(), manager.Queue()
        queue.put(torch.ones(5))
        finish(start(fork, use_manager, table, lock, queue))
        assert table["sum"] == 5

    with concurrent.futures.ProcessPoolExecutor(2, fork) as executor:
        assert list(executor.map(operator.neg, range(3000))) == list(range(0, -3000, -1))
        assert executor.submit(torch.neg, torch.ones(2)).result().tolist() == [-1, -1]
        assert isinstance(executor.submit(operator.neg, threading.Lock()).exception(), TypeError)
        assert isinstance(executor.submit(die).exception(), concurrent.futures.BrokenExecutor)

    with multiprocessing.pool.ThreadPool(2) as threads:
        assert threads.map(operator.neg, [1, 2]) == [-1, -2]

    records, handler = multiprocessing.Queue(-1), logging.handlers.BufferingHandler(10)
    (listener := logging.handlers.QueueListener(records, handler)).start()
    finish(start(fork, log_to, records))
    listener.stop()
    assert [record.getMessage() for record in handler.buffer] == ["step 7"]
