"""What our process pool does beyond the standard one. tests/parity has what they have in common."""

import functools
import itertools
import multiprocessing.pool
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from support import (
    MIB,
    PATIENCE_S,
    die,
    echo,
    is_running,
    script,
    stay,
    wait_for_live_bytes,
    wait_until,
    wait_until_asleep,
)

import zerolink_mp as mp
from zerolink_mp._memory import machine
from zerolink_mp._workers import endings, messages, supervisor


def hold_for_ever(_):
    stay()


def test_terminated_pool_returns_its_waiting_tasks(quick_ctx):
    pool = quick_ctx.Pool(1)
    pool.map_async(hold_for_ever, [torch.ones(MIB // 4) for _ in range(8)], chunksize=1)
    wait_until(lambda: mp.stats().live_bytes >= 8 * MIB)
    pool.terminate()
    pool.join()
    pool._cache.clear()  # an unfinished result and its pool keep each other
    wait_for_live_bytes(0)


def square_unless_13(number):
    if number == 13:
        die()
    return torch.tensor(number * number)


def test_only_the_dead_workers_task_fails(quick_ctx):
    with quick_ctx.Pool(2) as pool:
        first_pids = [worker.pid for worker in pool._pool]
        results = [pool.apply_async(square_unless_13, (number,)) for number in range(30)]
        with pytest.raises(mp.WorkerDiedError, match="killed by SIGKILL") as caught:
            results.pop(13).get(PATIENCE_S)
        assert [int(result.get(PATIENCE_S)) for result in results] == [n * n for n in range(30) if n != 13]
        assert caught.value.exitcode == -signal.SIGKILL
        assert caught.value.pid in first_pids
        wait_until(lambda: len(pool._pool) == 2)


def die_at_first(times, tries):
    tries += 1
    if tries <= times:
        die()
    return int(tries)


def test_a_task_is_run_again_up_to_retries_times(fork):
    with fork.Pool(1, retries=2) as pool:
        assert pool.apply(die_at_first, (2, torch.tensor(0))) == 3
        with pytest.raises(mp.WorkerDiedError, match="tried 3 times"):
            pool.apply(die_at_first, (3, tries := torch.tensor(0)))
        assert tries == 3


def test_idle_workers_that_die_cost_no_task(fork):
    with fork.Pool(2) as pool:
        assert pool.apply(abs, (-1,)) == 1
        workers = list(pool._pool)
        for worker in workers:
            worker.kill()
        wait_until(lambda: not any(is_running(worker.pid) for worker in workers))
        assert pool.map(abs, range(-9, 1)) == list(range(9, -1, -1))


def fork_and_exit():
    if not os.fork():
        time.sleep(PATIENCE_S)
    os._exit(7)


def test_a_death_is_seen_although_the_workers_child_lives(fork):
    with fork.Pool(1) as pool, pytest.raises(mp.WorkerDiedError, match="exited with code 7"):
        pool.apply_async(fork_and_exit).get(PATIENCE_S / 2)
    (orphan,) = psutil.Process().children()
    orphan.kill()


def test_the_error_mentions_the_oom_killer_only_when_the_cgroup_counts_a_kill(fork, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "_cgroups", lambda proc: [machine._Cgroup(tmp_path, "max", "current", "")])
    (tmp_path / "memory.events").write_text("oom 9\noom_kill 4\noom_group_kill 0\n")
    with fork.Pool(1) as pool:
        (tmp_path / "memory.events").write_text("oom 9\noom_kill 5\noom_group_kill 0\n")
        for is_oom in (True, False):
            with pytest.raises(mp.WorkerDiedError) as caught:
                pool.apply(die)
            assert ("OOM killer" in str(caught.value)) == is_oom


class BadSample(Exception):
    def __init__(self, index, sample):
        super().__init__(f"sample {index}")
        self.sample = sample


def throw(kind, *arguments):
    raise kind(*arguments)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_what_cannot_be_loaded_fails_its_own_task(fork):
    with fork.Pool(1) as pool:
        pid = pool.apply(os.getpid)
        with pytest.raises(ValueError, match="tensor") as caught:
            pool.apply(throw, (ValueError, torch.arange(5)))
        assert caught.value.args[0].tolist() == [0, 1, 2, 3, 4]
        with pytest.raises(TypeError, match="sample") as caught:
            pool.apply(throw, (BadSample, 7, torch.arange(5)))
        assert "BadSample: sample 7" in str(caught.value.__cause__)
        for function, arguments in ((Unloadable, ()), (echo, (Unloadable(),))):
            with pytest.raises(ValueError, match="not a number"):
                pool.apply(function, arguments)
        assert pool.apply(os.getpid) == pid


class Overwrite:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        self.tensor += 1
        return int, ()


def change_after_sending():
    return (tensor := torch.ones(100)), Overwrite(tensor)


def test_a_result_that_fails_verification_fails_its_own_task(fork):
    mp.configure(verify=True)
    with fork.Pool(1) as pool:
        with pytest.raises(mp.IntegrityError):
            pool.apply(change_after_sending)
        assert pool.apply(torch.ones, (2,)).tolist() == [1, 1]


def fail_to_load(starts, times, go_on=None):
    if go_on is not None:
        wait_for(go_on)
    starts += 1
    if starts <= times:
        raise FileNotFoundError("no checkpoint")


def test_an_initializer_that_keeps_failing_fails_the_tasks(quick_ctx):
    starts, go_on = mp.share(torch.tensor(0)), mp.share(torch.tensor(0))
    with quick_ctx.Pool(1, fail_to_load, (starts, 100, go_on)) as pool:
        pool.apply_async(abs, (1,))
        go_on += 1
        for _ in range(2):
            with pytest.raises(mp.WorkerDiedError, match=r"(?s)in fail_to_load.*FileNotFoundError: no checkpoint"):
                pool.map(abs, range(2000), chunksize=1)
        pool.close()
        pool.join()
    assert starts == 3


def test_an_initializer_that_fails_twice_costs_no_task(fork):
    with fork.Pool(1, fail_to_load, (mp.share(torch.tensor(0)), 2)) as pool:
        assert pool.apply(abs, (-1,)) == 1


def test_a_pool_that_works_in_its_initializer_keeps_its_workers(fork):
    with fork.Pool(1, fail_to_load, (starts := mp.share(torch.tensor(0)), 4)) as pool:
        wait_until(lambda: starts == 5)
        assert pool.apply(abs, (-1,)) == 1


def test_a_callback_that_raises_stops_nothing(fork, caplog):
    with fork.Pool(1) as pool:
        assert pool.apply_async(abs, (0,), callback=lambda value: 1 / value).get(PATIENCE_S) == 0
        assert pool.apply(abs, (-1,)) == 1
    assert "ZeroDivisionError" in caplog.text


def test_workers_end_with_a_killed_parent():
    source = """
        import os, signal, time, zerolink_mp as mp
        def spin(_):
            print(os.getpid())
            sum(range(10**15))
        pool = mp.get_context("fork").Pool(2)
        if not (child := os.fork()):
            signal.pause()
        print(child, *(worker.pid for worker in pool._pool))
        pool.apply(spin, (0,))
    """
    with script(source) as program:
        child, *workers = map(int, program.stdout.readline().split())
        assert int(program.stdout.readline()) in workers
        program.kill()
        wait_until(lambda: not any(map(is_running, workers)))
        os.kill(child, signal.SIGKILL)


def switches(pids):
    return sum(sum(psutil.Process(pid).num_ctx_switches()) for pid in pids)


def test_an_idle_pool_does_not_poll(fork):
    with fork.Pool(1) as pool, mp.ProcessPoolExecutor(1, fork, task_timeout=0.05) as executor:
        executor.submit(abs, 1).exception()
        pool.apply(abs, (1,))

        def is_still():
            ids = [each.native_id for each in threading.enumerate() if each.name.startswith("zerolink")]
            ids += [child.pid for child in mp.active_children()]
            before = switches(ids)
            time.sleep(0.25)
            return len(ids) == 8 and switches(ids) == before

        wait_until(is_still)


@pytest.mark.parametrize("method", ["imap", "imap_unordered"])
@pytest.mark.parametrize("chunksize", [1, 3])
def test_buffersize_bounds_the_reading_ahead_and_holds_up_no_other_task(fork, method, chunksize):
    drawn = []
    with fork.Pool(1) as pool:
        results = getattr(pool, method)(
            echo, (drawn.append(n) or n for n in itertools.count()), chunksize, buffersize=2
        )
        assert chunksize > 1 or isinstance(results, multiprocessing.pool.IMapIterator)
        for chunks in range(4):
            wait_until(lambda chunks=chunks: len(drawn) >= (chunks + 2) * chunksize)
            assert pool.apply(echo, (5,)) == 5
            assert len(drawn) == (chunks + 2) * chunksize
            assert list(itertools.islice(results, chunksize)) == drawn[chunks * chunksize :][:chunksize]
        del results
        pool.close()
        pool.join()


@pytest.mark.parametrize("joins_first", [False, True])
def test_buffered_results_can_be_read_after_close(fork, joins_first):
    pool = fork.Pool(2)
    results = pool.imap(echo, range(20), buffersize=2)
    pool.close()
    if joins_first:
        pool.join()
    assert list(results) == list(range(20))
    pool.join()


def test_buffered_results_can_be_the_input_of_another_imap(fork):
    with fork.Pool(2) as pool:
        first = pool.imap(abs, range(0, -40, -1), buffersize=2)
        assert first.next(PATIENCE_S) == 0
        last = pool.imap(echo, pool.imap(echo, first, 2, buffersize=1))
        assert [last.next(PATIENCE_S) for _ in range(39)] == list(range(1, 40))


def test_bad_arguments_are_named(fork):
    with pytest.raises(ValueError, match="retries must be >= 0"):
        fork.Pool(1, retries=-1)
    with fork.Pool(1) as pool:
        with pytest.raises(ValueError, match="buffersize must be >= 1"):
            pool.imap(echo, [], buffersize=0)
        with pytest.raises(TypeError, match="buffersize must be an integer"):
            pool.imap_unordered(echo, [], buffersize=1.5)


def wait_for(flag):
    wait_until(flag.item)


@pytest.mark.parametrize("unread", ["tasks", "results"])
def test_a_backlog_stays_out_of_the_pool(fork, unread):
    go_on, length = mp.share(torch.tensor(0)), MIB // 4
    with fork.Pool(1) as pool:
        if unread == "tasks":
            pool.apply_async(wait_for, (go_on,))
            results = pool.imap(np.sum, [np.ones(length)] * 30)
        else:
            pool.apply_async(abs, (1,), callback=lambda _: wait_for(go_on))
            results = pool.imap(np.ones, [length] * 30)
        wait_until(lambda: mp.stats().live_bytes >= messages.BACKLOG_BYTES // 2)
        time.sleep(0.2)  # for an unbounded backlog to grow
        go_on += 1
        assert [np.sum(result) for result in results] == [length] * 30
    assert mp.stats().peak_bytes <= messages.BACKLOG_BYTES + 6 * MIB


def test_a_small_memory_limit_only_slows_the_tasks(fork):
    mp.configure(limit=5 * MIB)
    with fork.Pool(2) as pool:
        assert pool.map(np.sum, [np.ones(MIB // 4)] * 12, chunksize=1) == [MIB // 4] * 12


def test_a_forked_child_is_refused_the_pool(fork):
    with fork.Pool(1) as pool:
        if not (child := os.fork()):
            try:
                pool.apply_async(abs, (1,))
            except RuntimeError:
                os._exit(0)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def test_a_standard_context_will_do_and_no_semaphore_is_made(monkeypatch):
    monkeypatch.setattr("_multiprocessing.SemLock", functools.partial(throw, OSError))
    context = multiprocessing.get_context("fork")
    with mp.pool.Pool(1, context=context) as pool, mp.ProcessPoolExecutor(1, context) as executor:
        assert pool.apply(torch.neg, (torch.ones(1),)) == executor.submit(torch.neg, torch.ones(1)).result() == -1


def test_terminate_ends_workers_that_ignore_its_signal(fork):
    with fork.Pool(2, signal.signal, (signal.SIGTERM, signal.SIG_IGN)) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    assert not any(worker.is_alive() for worker in pool._pool)


def open_log(path):
    sys.stdout = open(path, "w")  # noqa: SIM115


def test_terminate_lets_idle_workers_flush_their_output(fork, monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "_GRACE_SECONDS", PATIENCE_S, raising=False)
    with fork.Pool(1, open_log, (tmp_path / "log",)) as pool:
        pool.apply(print, ("done",))
    assert (tmp_path / "log").read_text() == "done\n"


def exit_slowly(*_):
    time.sleep(0.3)
    os._exit(0)


def test_terminate_waits_for_the_workers_after_ctrl_c_in_join(fork):
    with fork.Pool(1, signal.signal, (signal.SIGTERM, exit_slowly)) as pool:
        pid = pool.apply(os.getpid)
        pool.apply_async(time.sleep, (1000,))
        pool.close()
        main = threading.main_thread()

        def interrupt():
            wait_until_asleep(main.native_id)
            signal.pthread_kill(main.ident, signal.SIGINT)

        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            pool.join()
    assert not is_running(pid)


def test_a_pool_ends_in_a_program_that_ignores_sigchld(fork, monkeypatch):
    monkeypatch.setattr(endings, "_EXIT_SECONDS", 1000)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with fork.Pool(1, maxtasksperchild=1) as pool:
        assert pool.map_async(abs, [-1, -2]).get(PATIENCE_S) == [1, 2]
    multiprocessing.process._children.clear()  # with no exit code, they would stay there


class FrozenError(Exception):
    def __setattr__(self, name, value):
        raise AttributeError(name)


class RaisesFrozenError:
    def __reduce__(self):
        return throw, (FrozenError,)


def test_an_error_that_takes_no_note_fails_its_own_task(fork):
    with fork.Pool(1) as pool:
        pool.apply_async(RaisesFrozenError, error_callback=(errors := []).append).wait(PATIENCE_S)
        assert [type(error) for error in errors] == [FrozenError]
        assert pool.apply(abs, (-1,)) == 1
        errors.clear()


def test_very_large_buffers_arrive_as_private_copies_of_their_own_types(fork):
    numbers = np.arange(MIB).reshape(512, -1)
    frozen = numbers + 1
    frozen.flags.writeable = False
    raw = bytearray(os.urandom(5 * MIB + 1))
    arrays = [numbers, np.asfortranarray(numbers + 2), frozen, numbers[:, ::2], numbers[:16], np.rec.array(numbers + 3)]
    with fork.Pool(1) as pool:
        arrived, first, frozen_raw, second, tensor = pool.apply(echo, ((arrays, raw, bytes(raw), raw, torch.ones(3)),))
        assert np.array_equal(pool.apply(echo, (numbers,)), numbers)
    for got, sent in zip(arrived, arrays, strict=True):
        assert (type(got), got.flags.f_contiguous) == (type(sent), sent.flags.f_contiguous)
        assert got.flags.writeable == pickle.loads(pickle.dumps(sent)).flags.writeable
        assert np.array_equal(got, sent)
    assert (type(first), type(frozen_raw), first is second, first == raw == frozen_raw) == (
        bytearray,
        bytes,
        True,
        True,
    )
    assert tensor.tolist() == [1, 1, 1]
    del tensor
    wait_for_live_bytes(0)
