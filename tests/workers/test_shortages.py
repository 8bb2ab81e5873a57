"""A process pool that is short of the pool's memory, or of address space."""

import contextlib
import os
import resource
import time

import numpy as np
import psutil
import pytest
import torch
from support import KIB, MIB, PATIENCE_S, die, echo, kill, stay, wait_for_live_bytes, wait_until

import zerolink_mp as mp
from zerolink_mp._base.extension import native


def open_files(pid, name):
    """The size of each file with that name that the process has open."""
    sizes = []
    for fd in os.scandir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if name in os.readlink(fd.path):
                sizes.append(os.stat(fd.path).st_size)
    return sizes


def throw(*arguments):
    raise ValueError(*arguments)


def test_tasks_results_and_errors_over_the_limit_arrive(quick_ctx):
    mp.configure(limit=2 * MIB)
    array, data, shared = np.arange(MIB // 2), os.urandom(3 * MIB), torch.zeros(1)
    with quick_ctx.Pool(1) as pool, mp.ProcessPoolExecutor(1, quick_ctx) as executor:
        for arrived in (
            pool.apply(echo, ((array, data, shared),)),
            executor.submit(echo, (array, data, shared)).result(),
        ):
            assert np.array_equal(arrived[0], array)
            assert arrived[1] == data
            arrived[2].add_(1)
        assert shared == 2
        assert executor.submit(throw, data).exception().args == (data,)
        assert not open_files(os.getpid(), "zerolink-task")
    assert mp.stats().fallback_reasons["item_not_pooled"] == 7  # the error's traceback quotes it


def die_at_first(tries, data):
    tries += 1
    return die() if tries == 1 else len(data)


def test_a_task_over_the_limit_is_retried_and_then_takes_no_memory(fork):
    mp.configure(limit=2 * MIB)
    with fork.Pool(1, retries=1) as pool:
        assert pool.apply(die_at_first, (torch.tensor(0), bytes(3 * MIB))) == 3 * MIB
        assert open_files(pool.apply(os.getpid), "zerolink-task") == [0]


def meet(arrived, index, _):
    arrived[index] = 1
    wait_until(arrived.all)


def test_tasks_over_the_limit_run_side_by_side(fork):
    mp.configure(limit=2 * MIB)
    arrived = torch.zeros(2)
    with fork.Pool(2) as pool:
        assert pool.starmap(meet, [(arrived, index, bytes(3 * MIB)) for index in range(2)]) == [None, None]


def test_a_worker_that_dies_with_its_result_unread_has_its_task_retried(fork):
    mp.configure(limit=2 * MIB)
    go_on = mp.share(torch.tensor(0))
    with fork.Pool(1, retries=1) as pool:
        (worker,) = pool._pool
        pool.apply_async(abs, (1,), callback=lambda _: wait_until(go_on.item))
        result = pool.apply_async(bytes, (3 * MIB,))
        wait_until(lambda: mp.stats().fallback_reasons.get("item_not_pooled"))
        worker.kill()
        wait_until(lambda: worker not in pool._pool)
        go_on += 1
        assert result.get(PATIENCE_S) == bytes(3 * MIB)


def test_terminate_closes_the_files_of_waiting_tasks(fork):
    mp.configure(limit=2 * MIB)
    with fork.Pool(1) as pool:
        pool.apply_async(time.sleep, (1000,))
        pool.apply_async(len, (bytes(3 * MIB),))
        wait_until(lambda: open_files(os.getpid(), "zerolink-task"))
    assert not open_files(os.getpid(), "zerolink-task")


def triple(data):
    return data * 3


def test_short_tasks_leave_room_for_their_results(fork):
    mp.configure(limit=MIB)
    with fork.Pool(1) as pool:
        pool.apply_async(time.sleep, (0.3,))  # for the tasks to pile up
        assert pool.map(triple, [bytes(20 * KIB)] * 500, chunksize=1) == [bytes(60 * KIB)] * 500


def cap(room_bytes=48 * MIB):
    soft = resource.RLIM_INFINITY if room_bytes is None else psutil.Process().memory_info().vms + room_bytes
    resource.setrlimit(resource.RLIMIT_AS, (soft, resource.RLIM_INFINITY))


def make_large(kind):
    return bytes(96 * MIB) if kind == "bytes" else mp.empty(96 * MIB, dtype=torch.uint8)


@pytest.mark.parametrize("kind", ["bytes", "tensor"])
def test_a_task_that_its_worker_cannot_map_fails_alone(fork, kind):
    with fork.Pool(1, cap) as pool:
        pid = pool.apply(os.getpid)
        with pytest.raises(mp.PoolExhaustedError, match="ulimit -v"):
            pool.apply_async(len, (make_large(kind),)).get(PATIENCE_S / 4)
        assert pool.apply(os.getpid) == pid


@pytest.mark.parametrize("kind", ["bytes", "tensor"])
def test_a_result_that_the_parent_cannot_map_fails_alone(fork, kind):
    with fork.Pool(1) as pool:
        assert pool.apply(echo, (np.ones(1),)) == 1  # each thread has its memory now
        cap()
        try:
            with pytest.raises(mp.PoolExhaustedError, match="ulimit -v"):
                pool.apply_async(make_large, (kind,)).get(PATIENCE_S / 4)
            assert pool.apply(abs, (-1,)) == 1
            wait_for_live_bytes(0)
        finally:
            cap(None)


@pytest.mark.parametrize("victim", ["worker", "collector", "watcher"])
def test_a_part_that_can_map_nothing_fails_the_tasks(fork, monkeypatch, victim):
    name = "seize" if victim == "watcher" else "take_numbered"
    call = getattr(native, name)

    def refuse(channel, *arguments):
        if victim == "watcher" or arguments[0] == (victim == "worker"):
            raise mp.PoolExhaustedError("no addresses")
        return call(channel, *arguments)

    monkeypatch.setattr(native, name, refuse)
    with fork.Pool(1) as pool:
        for _ in range(2):
            with pytest.raises(mp.WorkerDiedError, match="no addresses"):
                pool.apply_async(os._exit, (1,)).get(PATIENCE_S / 4)
        pool.close()
        pool.join()


def fork_and_fail(_):
    mp.get_context("fork").Process(target=stay).start()
    raise ValueError("not loadable")


class ForksWhenLoaded:
    def __reduce__(self):
        return fork_and_fail, (bytes(3 * MIB),)


def test_a_fork_while_a_result_over_the_limit_fails_to_load_does_not_block_its_worker(fork):
    mp.configure(limit=2 * MIB)
    with fork.Pool(1) as pool:
        with pytest.raises(ValueError, match="not loadable"):
            pool.apply(ForksWhenLoaded)
        assert pool.apply_async(abs, (-1,)).get(PATIENCE_S) == 1
    kill(*mp.active_children())
