"""Pool, ProcessPoolExecutor and Manager."""

import io
import itertools
import multiprocessing.connection
import multiprocessing.queues
import os
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.pool import MaybeEncodingError
from multiprocessing.reduction import ForkingPickler
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch
from support import PATIENCE_S, die, finish, give, is_running, mp, start, stay, values_in, wait_until
from support import kept as worker_state


def double(tensor):
    return tensor * 2


def add_in_place(tensor, amount):
    tensor.add_(amount)


def remember(tensor):
    worker_state["initial"] = tensor


def non_leaf():
    return torch.ones(2, requires_grad=True) * 2


def numbered(count):
    return [torch.full((50,), float(i)) for i in range(count)]


def test_pool_carries_tensors_through_every_call(ctx):
    initial, target, doubled = torch.full((4,), 9.0), torch.zeros(4), [[2 * i] for i in range(6)]
    with ctx.Pool(1, initializer=remember, initargs=(initial,)) as pool:
        assert [values_in(t) for t in pool.map(double, numbered(6))] == doubled
        assert [values_in(t) for t in pool.imap(double, numbered(6), chunksize=2)] == doubled
        assert sorted(values_in(t) for t in pool.imap_unordered(double, numbered(6))) == doubled
        assert values_in(pool.apply_async(give, ("initial",)).get(PATIENCE_S)) == [9]
        pool.starmap(add_in_place, [(target, 1), (target, 2)])
        assert values_in(target) == [3]
        pool.close()
        pool.join()


def test_results_outlive_the_pool():
    with mp.Pool(2) as pool:
        assert isinstance(pool, multiprocessing.pool.Pool)
        results = pool.map(double, numbered(20))
    assert [values_in(t) for t in results] == [[2 * i] for i in range(20)]


def test_pool_reports_errors_and_carries_on(fork):
    with fork.Pool(1) as pool:
        with pytest.raises(TypeError):
            pool.apply(double, (None,))
        with pytest.raises(MaybeEncodingError, match="non-leaf"):
            pool.apply(non_leaf)
        with pytest.raises(RuntimeError, match="non-leaf"):
            pool.apply(double, (non_leaf(),))
        assert values_in(pool.apply(double, (torch.ones(2),))) == [2]


def test_pool_can_be_terminated_in_the_middle_of_a_task(fork):
    with fork.Pool(1) as pool, pytest.raises(mp.TimeoutError):
        pool.apply_async(stay).get(0.05)
    with pytest.raises(ValueError, match="not running"):
        pool.apply(os.getpid)


def add_and_name_worker(tensor):
    tensor.add_(1)
    return os.getpid()


def test_replaced_workers_share_tensors_too(quick_ctx):
    tensor = torch.zeros(4)
    with quick_ctx.Pool(1, maxtasksperchild=1) as pool:
        pids = {pool.apply(add_and_name_worker, (tensor,)) for _ in range(3)}
    assert (len(pids), values_in(tensor)) == (3, [3])


def test_executor_shares_arguments_and_results(ctx):
    target = torch.zeros(4)
    with ProcessPoolExecutor(1, mp_context=ctx) as executor:
        results = list(executor.map(double, numbered(4), timeout=PATIENCE_S))
        executor.submit(add_in_place, target, 5).result(PATIENCE_S)
        assert "non-leaf" in str(executor.submit(double, non_leaf()).exception(PATIENCE_S))
    assert [values_in(t) for t in results] == [[0], [2], [4], [6]]
    assert values_in(target) == [5]


def test_executor_notices_a_dead_worker(fork):
    with ProcessPoolExecutor(1, mp_context=fork) as executor:
        assert isinstance(executor.submit(die).exception(PATIENCE_S), BrokenProcessPool)


def update_through_proxies(mapping, queue):
    mapping["weights"].add_(1)
    mapping["new"] = queue.get(timeout=PATIENCE_S) * 2


def test_manager_holds_tensors_for_its_clients(quick_ctx):
    weights = torch.zeros(4)
    with quick_ctx.Manager() as manager:
        mapping, queue = manager.dict(weights=weights), manager.Queue()
        queue.put(torch.ones(4))
        finish(start(quick_ctx, update_through_proxies, mapping, queue))
        assert values_in(weights) == [1]
        assert values_in(mapping["new"]) == [2]
        del mapping, queue


def test_tensor_from_a_spawned_manager_outlives_it():
    with mp.get_context("spawn").Manager() as manager:
        tensor = manager.list([torch.full((4,), 3.0)])[0]
    assert values_in(tensor) == [3]


class Guarded:
    lock = threading.Lock()

    def __reduce__(self):
        with self.lock:
            return int, (7,)


def test_arguments_are_not_pickled_under_the_callers_locks(fork):
    with fork.Pool(1) as pool:
        with Guarded.lock:
            result = pool.apply_async(abs, (Guarded(),))
        assert result.get(PATIENCE_S) == 7


def test_imap_takes_an_endless_input_and_one_that_waits_for_results(fork):
    with fork.Pool(2) as pool:
        inputs = SimpleQueue()
        results = pool.imap(abs, iter(inputs.get, None))
        for number in range(3):
            inputs.put(-number)
            assert results.next(PATIENCE_S) == number
        inputs.put(None)
        assert list(results) == []
        assert list(itertools.islice(pool.imap(abs, itertools.count()), 2000)) == list(range(2000))


def test_callbacks_share_one_thread_and_may_submit_or_terminate(fork):
    threads, ended = [], threading.Event()

    def go_on(number):
        threads.append(threading.current_thread())
        if number < 3:
            pool.apply_async(abs, (number + 1,), callback=go_on)
        else:
            pool.terminate()
            ended.set()

    pool = fork.Pool(1)
    pool.apply_async(abs, (0,), callback=go_on)
    assert ended.wait(PATIENCE_S)
    pool.join()
    assert threads == [threads[0]] * 4
    assert threads[0] is not threading.current_thread()
    assert [worker.is_alive() for worker in pool._pool] == [False]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_dropped_pool_serves_its_last_task_and_then_ends(fork):
    pid = fork.Pool(1).apply_async(os.getpid).get(PATIENCE_S)
    wait_until(lambda: not is_running(pid))


class LockPickler(pickle.Pickler):
    def reducer_override(self, obj):
        return (str, ("a lock",)) if isinstance(obj, type(Guarded.lock)) else NotImplemented


@pytest.mark.parametrize("replaced", ["method", "class"])
def test_a_library_that_replaces_the_pickler_is_obeyed(fork, monkeypatch, replaced):
    def dumps(obj, protocol=None):
        LockPickler(file := io.BytesIO()).dump(obj)
        return file.getvalue()

    if replaced == "method":
        monkeypatch.setattr(ForkingPickler, "dumps", staticmethod(dumps))
    else:
        for module in multiprocessing.queues, multiprocessing.connection:
            monkeypatch.setattr(module, "_ForkingPickler", SimpleNamespace(dumps=dumps, loads=pickle.loads))
    with fork.Pool(1) as pool:
        assert pool.apply(len, (Guarded.lock,)) == len("a lock")
        assert pool.apply(new_lock) == "a lock"


def new_lock():
    return threading.Lock()
