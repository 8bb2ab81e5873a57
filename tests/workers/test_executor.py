"""Our ProcessPoolExecutor."""

import asyncio
import concurrent.futures
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch
from support import PATIENCE_S, die, echo, is_running, run_script, stay, wait_until

import zerolink_mp as mp


def test_it_serves_futures_map_and_asyncio(quick_ctx):
    async def negate(executor):
        return await asyncio.get_running_loop().run_in_executor(executor, torch.neg, torch.ones(1))

    with mp.ProcessPoolExecutor(2, quick_ctx) as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        executor.submit(torch.Tensor.add_, shared := torch.zeros(1), 2).result(PATIENCE_S)
        assert shared == 2
        for chunksize in (1, 7):
            assert list(executor.map(pow, range(50), [2] * 50, chunksize=chunksize)) == [n * n for n in range(50)]
        assert asyncio.run(negate(executor)) == -1
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


def test_a_death_fails_one_task_with_an_error_that_old_handlers_catch(fork):
    with mp.ProcessPoolExecutor(1, fork) as executor:
        pid = executor.submit(os.getpid).result()
        doomed, after = executor.submit(die), executor.submit(abs, -1)
        assert after.result(PATIENCE_S) == 1
    error = pickle.loads(pickle.dumps(doomed.exception()))
    assert isinstance(error, mp.WorkerDiedError)
    assert isinstance(error, BrokenProcessPool)
    assert (error.pid, error.exitcode) == (pid, -signal.SIGKILL)


def count_and_stay(tries):
    tries += 1
    stay()


def test_a_task_past_its_timeout_fails_and_is_not_retried(fork):
    with mp.ProcessPoolExecutor(1, fork, retries=1, task_timeout=1) as executor:
        pid = executor.submit(os.getpid).result()
        stuck, after = executor.submit(count_and_stay, tries := torch.tensor(0)), executor.submit(os.getpid)
        assert type(stuck.exception(PATIENCE_S)) is TimeoutError
        assert after.result(PATIENCE_S) != pid
        assert (is_running(pid), tries) == (False, 1)


def unpicklable():
    return threading.Lock()


def test_errors_reach_their_own_future_and_spare_the_worker(fork):
    with mp.ProcessPoolExecutor(1, fork) as executor:
        pid = executor.submit(os.getpid).result()
        assert type(executor.submit(sys.exit, 3).exception()) is SystemExit
        assert "invalid literal" in str(executor.submit(int, "x").exception().__cause__)
        for call in ((unpicklable,), (echo, threading.Lock()), (lambda: 0,)):
            assert "local object" in (text := str(executor.submit(*call).exception())) or "cannot pickle" in text
        assert executor.submit(os.getpid).result() == pid


def wait_for(flag):
    wait_until(flag.item)


def test_waiting_tasks_can_be_cancelled_and_never_run(fork):
    flag, runs = mp.share(torch.tensor(0)), mp.share(torch.tensor(0))
    executor = mp.ProcessPoolExecutor(1, fork)
    first = executor.submit(wait_for, flag)
    rest = [executor.submit(torch.Tensor.add_, runs, 1) for _ in range(10)]
    wait_until(rest[1].running)
    assert (first.running(), first.cancel(), rest[2].running(), rest[2].cancel()) == (True, False, False, True)
    executor.shutdown(wait=False, cancel_futures=True)
    flag += 1
    executor.shutdown()
    assert ([future.cancelled() for future in rest], runs) == ([False] * 2 + [True] * 8, 2)
    assert not concurrent.futures.wait(rest, 0).not_done


def test_an_initializer_that_keeps_failing_breaks_it(fork):
    with mp.ProcessPoolExecutor(2, fork, int, ("no checkpoint",)) as executor:
        with pytest.raises(BrokenProcessPool, match="no checkpoint"):
            executor.submit(abs, 1).result(PATIENCE_S)
        with pytest.raises(BrokenProcessPool):
            executor.submit(abs, 1)


def test_workers_retire_and_start_only_when_needed():
    with mp.ProcessPoolExecutor(4, mp.get_context("forkserver"), max_tasks_per_child=2) as executor:
        assert not executor._processes
        pids = [executor.submit(os.getpid).result() for _ in range(4)]
    assert pids[0] == pids[1] != pids[2] == pids[3]


def test_a_dropped_executor_finishes_its_tasks_and_ends_its_workers(fork):
    future = mp.ProcessPoolExecutor(1, fork).submit(os.getpid)
    wait_until(lambda: not is_running(future.result()))


@pytest.mark.parametrize("method", ["terminate_workers", "kill_workers"])
def test_workers_can_be_stopped_in_mid_task(fork, method):
    with mp.ProcessPoolExecutor(1, fork) as executor:
        futures = [executor.submit(time.sleep, 1000) for _ in range(5)]
        getattr(executor, method)()
    assert all(isinstance(future.exception(), BrokenProcessPool) for future in futures[:3])
    assert all(future.cancelled() for future in futures[3:])


@pytest.mark.parametrize("keyword", ["max_workers", "max_tasks_per_child", "retries", "task_timeout"])
def test_bad_arguments_are_named(keyword):
    with pytest.raises(ValueError, match=keyword):
        mp.ProcessPoolExecutor(**{keyword: -1})


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_an_exit_waits_for_the_tasks_with_the_pool_on_or_off(disabled):
    source = """
        import time, zerolink_mp as mp
        try:
            mp.ProcessPoolExecutor(retries=1)
        except RuntimeError as error:
            print("ZEROLINK_DISABLE" in str(error))
        executor = mp.ProcessPoolExecutor(1, mp.get_context("fork"), retries=0)
        for _ in range(5):
            executor.submit(time.sleep, 0.02)
        executor.submit(print, "done")
    """
    assert run_script(source, env={"ZEROLINK_DISABLE": disabled}).split() == ["True"] * int(disabled) + ["done"]


def test_a_callback_may_shut_it_down(fork):
    flag = mp.share(torch.tensor(0))
    with mp.ProcessPoolExecutor(1, fork) as executor:
        executor.submit(wait_for, flag).add_done_callback(lambda _: executor.shutdown())
        second = executor.submit(time.sleep, 0.1)
        flag += 1
        wait_until(lambda: executor._is_shut_down)
    assert second.result(0) is None


def test_it_works_under_gevent():
    pytest.importorskip("gevent")
    source = """
        import gevent.monkey
        gevent.monkey.patch_all()
        import os, time, zerolink_mp as mp

        def nap(number):
            time.sleep(0.01)  # a forked worker runs its copies of the parent's green threads meanwhile
            return number

        with mp.ProcessPoolExecutor(2, mp.get_context("fork")) as executor:
            print(executor.submit(os._exit, 3).exception().exitcode, sum(executor.map(nap, range(20))))
    """
    assert run_script(source, env={"PYTHONWARNINGS": "ignore"}) == "3 190"


def interrupt(*_):
    raise KeyboardInterrupt


def test_ctrl_c_in_a_put_leaves_no_task_to_wait_for(fork, monkeypatch):
    with mp.ProcessPoolExecutor(1, fork) as executor:
        assert executor.submit(abs, -1).result() == 1
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("zerolink_mp._native.put_numbered", interrupt)
            executor.submit(abs, -2)
        assert executor.submit(abs, -3).result() == 3
