"""Locks, semaphores and events: what they share with the standard ones, and what a death does to them."""

import _thread
import concurrent.futures
import contextlib
import copy
import functools
import gc
import inspect
import io
import multiprocessing
import operator
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from multiprocessing import context, sharedctypes, synchronize

import psutil
import pytest
import torch
from memory.test_stopped_owner import stopped_owner
from support import MIB, PATIENCE_S, die, finish, kill, run_script, start, stay, wait_until, wait_until_asleep

import zerolink_mp as mp

MAKERS = {
    "Lock": ((), synchronize.Lock),
    "RLock": ((), synchronize.RLock),
    "Semaphore": ((), synchronize.Semaphore),
    "BoundedSemaphore": ((), synchronize.BoundedSemaphore),
    "Event": ((), synchronize.Event),
    "Condition": ((), synchronize.Condition),
    "Barrier": ((2,), synchronize.Barrier),
    "Value": (("i",), sharedctypes.Synchronized),
    "Array": (("c", 3), sharedctypes.SynchronizedString),
}


def make_all(ctx):
    return {name: getattr(ctx, name)(*arguments) for name, (arguments, _) in MAKERS.items()}


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def hold(lock, holding):
    with lock:
        holding.set()
        stay()


def holder_of(ctx, lock):
    holding = ctx.Event()
    holder = start(ctx, hold, lock, holding)
    assert holding.wait(PATIENCE_S)
    return holder


def test_each_is_an_instance_of_the_standard_class_and_takes_no_descriptor_file_or_mapping():
    def resources():
        return os.listdir("/proc/self/fd"), os.listdir("/dev/shm"), len(psutil.Process().memory_maps())

    ctx = mp.get_context("spawn")
    make_all(ctx)
    before = resources()
    made = [make_all(maker) for maker in (mp, ctx) for _ in range(500)]
    assert resources() == before
    for name, (_, standard) in MAKERS.items():
        assert isinstance(made[0][name], standard) and isinstance(made[-1][name], standard)
    assert mp.stats().live_blocks == 0


def outcomes(lock):
    def attempt(call, *arguments, **keywords):
        try:
            return call(*arguments, **keywords)
        except Exception as error:
            return type(error)

    def in_thread(call, *arguments):
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            return threads.submit(attempt, call, *arguments).result()

    inner = lock._semlock
    steps = [
        lambda: attempt(lock.acquire, True, 1, 2),
        lambda: attempt(lock.acquire, True, block=True),
        lambda: attempt(lock.acquire, blocking=False),
        lambda: attempt(lock.acquire, timeout="1"),
        lambda: attempt(lock.acquire),
        lambda: attempt(lock.acquire, False, 1000),
        lambda: attempt(lock.acquire, timeout=-1),
        lambda: attempt(lock.acquire, timeout=0.01, block=True),
        lambda: in_thread(lock.acquire, False),
        lambda: in_thread(lock.release),
        *[lambda: attempt(lock.release)] * 6,
    ]
    seen = [(inner.kind, inner.maxvalue)]
    for step in steps:
        seen.append((step(), inner._get_value(), inner._is_zero(), inner._is_mine(), inner._count(), repr(lock)))
    return seen


@pytest.mark.parametrize("name", ["Lock", "RLock", "Semaphore", "BoundedSemaphore"])
def test_results_errors_and_reprs_are_the_standard_ones(name):
    arguments = (2,) if "Semaphore" in name else ()
    standard = getattr(multiprocessing.get_context("fork"), name)(*arguments)
    assert outcomes(getattr(mp, name)(*arguments)) == outcomes(standard)


@pytest.mark.parametrize("value", [-1, 2**31])
def test_an_impossible_count_is_refused(value):
    with pytest.raises(ValueError, match=f"must be from 0 to 2147483647, not {value}"):
        mp.Semaphore(value)


@pytest.mark.parametrize("name", MAKERS)
def test_only_a_starting_process_can_be_given_one(name):
    with pytest.raises(RuntimeError, match="through inheritance"):
        pickle.dumps(make_all(mp)[name])


def use_all(made):
    assert not made["Lock"].acquire(False) and not made["RLock"].acquire(False)
    made["Lock"].release()
    made["Semaphore"].release()
    with pytest.raises(ValueError, match="too many times"):
        made["BoundedSemaphore"].release()
    made["Value"].value, made["Array"].value = 7, b"abc"
    with made["Condition"]:
        made["Condition"].notify()
    made["Event"].set()
    made["Barrier"].wait(PATIENCE_S)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_all_reach_a_process_of_any_standard_context(fork, method):
    made = make_all(fork)
    made["Lock"].acquire()
    with made["RLock"], made["Condition"]:
        child = start(multiprocessing.get_context(method), use_all, made)
        assert made["Condition"].wait(PATIENCE_S)
        assert made["Event"].wait(PATIENCE_S)
    made["Barrier"].wait(PATIENCE_S)
    finish(child)
    assert made["Lock"].acquire(False)
    assert (made["Semaphore"].get_value(), made["Value"].value, made["Array"].value) == (2, 7, b"abc")


def expect_names(*made):
    assert [each.name for each in made] == ["stop", "go"]


def test_an_events_attributes_reach_a_child_as_the_standard_ones_do():
    ctx = mp.get_context("forkserver")
    stop, go = ctx.Event(), ctx.Event()
    stop.name, go.name = "stop", "go"
    finish(start(ctx, expect_names, stop, go))


def test_a_shallow_copy_is_the_same_event_or_barrier():
    event, barrier = mp.Event(), mp.Barrier(2)
    event.name = "stop"
    twin = copy.copy(event)
    twin.set()
    copy.copy(barrier).abort()
    assert event.is_set() and barrier.broken and twin is not event and twin.name == "stop"


@pytest.mark.parametrize("method", ["is_set", "set", "clear", "wait"])
def test_an_events_methods_have_the_standard_signatures(method):
    """Schedulers and signal libraries ask a callback for its signature."""
    standard = multiprocessing.get_context("fork").Event()
    assert inspect.signature(getattr(mp.Event(), method)) == inspect.signature(getattr(standard, method))


def test_a_pickler_of_another_library_can_start_a_process_with_one():
    event, file = mp.Event(), io.BytesIO()
    popen = threading.Thread()  # anything that can be weakly referred to
    context.set_spawning_popen(popen)
    try:
        pickle.Pickler(file).dump(event)
    finally:
        context.set_spawning_popen(None)
    pickle.loads(file.getvalue()).set()
    assert event.is_set()


class Gate:
    """Unpickling this waits until a file exists."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return wait_until, (self.path.exists,)


def expect_untouched(_, semaphore, value):
    assert (semaphore.get_value(), value.value) == (5, 6)


def test_a_child_gets_what_its_parent_dropped_before_it_was_loaded(tmp_path):
    ctx = mp.get_context("forkserver")
    child = start(ctx, expect_untouched, Gate(tmp_path / "go"), ctx.Semaphore(5), ctx.Value("i", 6))
    gc.collect()
    successors = [(ctx.Semaphore(0), ctx.Value("i", 0)) for _ in range(10)]
    (tmp_path / "go").touch()
    finish(child)
    del successors


@pytest.mark.parametrize("make", [mp.Lock, mp.RLock, lambda: mp.Value("i").get_lock()], ids=["Lock", "RLock", "Value"])
def test_a_killed_holders_lock_passes_on_with_one_warning_that_names_it(quick_ctx, make):
    lock = make()
    holder = holder_of(quick_ctx, lock)
    assert not lock.acquire(timeout=0.03)
    kill(holder)
    with pytest.warns(RuntimeWarning, match=f"process {holder.pid} was killed while it held the R?Lock") as said:
        assert lock.acquire(False)
    assert [warning.filename for warning in said] == [__file__]
    lock.release()
    with no_warning():
        assert lock.acquire(False)


def test_those_who_already_wait_get_a_killed_holders_lock_in_turn(fork):
    lock, warned = fork.Lock(), fork.RawValue("i")

    def wait():
        with warnings.catch_warnings(record=True, action="always") as said, lock:
            warned.value += len(said)

    holder = holder_of(fork, lock)
    waiters = [start(fork, wait) for _ in range(3)]
    wait_until_asleep(waiters[-1].pid)
    kill(waiters.pop(0), holder)
    finish(*waiters)
    assert warned.value == 1


@pytest.mark.filterwarnings("ignore:.*was killed")
@pytest.mark.parametrize("heir", ["still inside", "gone", "none"])
def test_releasing_for_a_killed_holder_as_the_standard_lock_needs_takes_it_from_nobody(fork, heir):
    lock = fork.Lock()
    kill(holder_of(fork, lock))
    if heir == "still inside":
        inside = holder_of(fork, lock)
    elif heir == "gone":
        finish(start(fork, lambda: (lock.acquire(), lock.release())))
    lock.release()
    if heir == "still inside":
        assert not lock.acquire(False)
        lock.release()  # only one release was owed
        kill(inside)
    with pytest.raises(ValueError, match="too many times"):
        lock.release()


@pytest.mark.filterwarnings("ignore:.*was killed")
def test_a_release_that_was_never_made_up_for_does_not_keep_an_ended_holders_lock(fork):
    lock = fork.Lock()
    kill(holder_of(fork, lock))
    for end in (lambda: finish(start(fork, lock.acquire)), lambda: kill(holder_of(fork, lock))):
        end()
        lock.release()
        assert lock._semlock._get_value() == 1


def test_polling_gets_a_killed_holders_lock(fork):
    lock = fork.Lock()
    holder = holder_of(fork, lock)
    assert not lock.acquire(False)
    holder.kill()
    with pytest.warns(RuntimeWarning, match="was killed"):
        while not lock.acquire(False):
            pass
    kill(holder)


def test_a_new_process_in_the_holders_place_is_not_taken_for_it(fork):
    lock = fork.Lock()
    kill(holder_of(fork, lock))
    mp.stats()
    successor = holder_of(fork, fork.Lock())
    with pytest.warns(RuntimeWarning, match="was killed"):
        assert lock.acquire(False)
    kill(successor)


def test_a_warning_that_is_an_error_leaves_the_lock_free(fork):
    lock = fork.RLock()
    kill(holder_of(fork, lock))
    with no_warning(), pytest.raises(RuntimeWarning, match="was killed"):
        lock.acquire()
    assert (lock._semlock._count(), lock._semlock._get_value()) == (0, 1)


def test_a_stopped_holder_keeps_its_lock(fork):
    lock = fork.Lock()
    holder = holder_of(fork, lock)
    os.kill(holder.pid, signal.SIGSTOP)
    assert not lock.acquire(timeout=0.1)
    kill(holder)


def take_and_end(lock, how):
    lock.acquire()
    if how == "sys.exit":
        sys.exit(3)
    if how == "os._exit":
        os._exit(3)
    if how == "execv":
        os.execlp("sh", "sh", "-c", "exit 3")
    if how == "execve":
        assert os.execve in os.supports_fd
        os.execlpe("sh", "sh", "-c", "exit $CODE", {"CODE": "3"})


@pytest.mark.parametrize("how", ["return", "sys.exit", "os._exit", "execv", "execve"])
def test_a_holder_that_exits_leaves_the_lock_for_another_to_release(quick_ctx, how):
    lock = quick_ctx.Lock()
    finish(start(quick_ctx, take_and_end, lock, how), exitcode=0 if how == "return" else 3)
    with no_warning():
        assert not lock.acquire(timeout=0.03)
        lock.release()
        assert lock.acquire(False)


def test_exit_can_still_be_sent_to_a_worker():
    mp.Lock()
    for end in (os._exit, os.execv, os.execve):
        assert pickle.loads(pickle.dumps(end)) is end


def test_exit_is_still_a_builtin_that_does_not_bind_and_that_no_signal_handler_can_cut_short(fork):
    mp.Lock()

    class Worker:
        exit = os._exit

    def exit_with_ctrl_c_pending():
        # Python runs no handler between two calls that `map` makes, unless one of them runs Python code.
        list(map(operator.call, [_thread.interrupt_main, functools.partial(os._exit, 4)]))

    finish(start(fork, lambda: Worker().exit(status=3)), exitcode=3)
    finish(start(fork, exit_with_ctrl_c_pending), exitcode=4)


def test_they_work_while_the_interpreter_exits_which_is_no_kill():
    program = """
        import atexit, ctypes, os, threading
        import zerolink_mp as mp

        lock, event, condition, value = mp.Lock(), mp.Event(), mp.Condition(), mp.Value("i")
        if pid := os.fork():
            print(os.wait()[1], lock.acquire(False), event.is_set(), value.value)
        else:
            class Last:
                def __del__(self, lock=lock, event=event, condition=condition):
                    with condition:
                        condition.notify_all()
                    lock.acquire()
                    event.set()

            last = Last()
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(lock))  # so that it is never freed
            threading.Thread(target=mp.Event().wait, daemon=True).start()
            atexit.register(setattr, value, "value", 4)
    """
    assert run_script(program) == "0 False True 4"


def test_a_child_that_is_forked_under_a_lock_does_not_hold_it(fork):
    lock = fork.RLock()

    def look_and_die():
        assert not lock.acquire(False)
        die()

    with lock:
        finish(start(fork, look_and_die), exitcode=-signal.SIGKILL)
        finish(start(fork, look_and_die), exitcode=-signal.SIGKILL)


def test_a_killed_holders_lock_passes_on_while_its_child_lives(fork):
    lock, stop, orphan = fork.Lock(), fork.Event(), fork.RawValue("i")

    def fork_and_die():
        lock.acquire()
        if not os.fork():
            orphan.value = os.getpid()
            stop.wait(PATIENCE_S)
            os._exit(0)
        die()

    finish(start(fork, fork_and_die), exitcode=-signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="was killed"):
        assert lock.acquire(timeout=PATIENCE_S / 2)
    stop.set()
    os.waitpid(wait_until(lambda: orphan.value), 0)


@pytest.mark.parametrize("name", ["Semaphore", "BoundedSemaphore"])
def test_a_semaphore_has_no_holder(fork, name):
    semaphore = getattr(fork, name)()
    kill(holder_of(fork, semaphore))
    assert not semaphore.acquire(timeout=0.03)


def test_a_dead_waiter_takes_no_permit_and_blocks_no_event(fork):
    semaphore, event = fork.Semaphore(0), fork.Event()
    waiters = [start(fork, wait) for wait in (semaphore.acquire, event.wait) * 2]
    for waiter in waiters:
        wait_until_asleep(waiter.pid)
    kill(*waiters[:2])
    semaphore.release()
    event.set()
    finish(*waiters[2:])
    assert semaphore.get_value() == 0


def test_a_signal_handler_can_set_the_event_that_its_process_waits_on(fork):
    stop, ready = fork.Event(), fork.Event()

    def serve():
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        ready.set()
        assert stop.wait()

    server = start(fork, serve)
    assert ready.wait(PATIENCE_S)
    wait_until_asleep(server.pid)
    server.terminate()
    finish(server)


def test_a_waiter_sees_an_event_that_was_cleared_again_before_it_ran(fork):
    event = fork.Event()
    waiter = start(fork, lambda: sys.exit(not event.wait(PATIENCE_S)))
    wait_until_asleep(waiter.pid)
    os.kill(waiter.pid, signal.SIGSTOP)
    event.set()
    event.clear()
    os.kill(waiter.pid, signal.SIGCONT)
    finish(waiter)
    assert not event.wait(0)


@pytest.mark.parametrize("name", ["Lock", "Semaphore", "Event", "Condition", "Barrier"])
def test_a_wait_lets_threads_run_and_ends_at_ctrl_c(name):
    made, main = make_all(mp)[name], threading.current_thread()

    def interrupt():
        wait_until_asleep(main.native_id)
        signal.pthread_kill(main.ident, signal.SIGINT)

    with made if hasattr(made, "acquire") else contextlib.nullcontext(), pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        made.wait() if hasattr(made, "wait") else made.acquire()


def test_a_timeout_never_ends_early_under_signals():
    signal.signal(signal.SIGVTALRM, lambda *_: None)
    stop, main = threading.Event(), threading.get_ident()

    def pester():
        while not stop.wait(0.002):
            signal.pthread_kill(main, signal.SIGVTALRM)

    (thread := threading.Thread(target=pester)).start()
    began = time.monotonic()
    acquired = mp.Semaphore(0).acquire(timeout=0.1)
    waited = time.monotonic() - began
    stop.set()
    thread.join()
    assert not acquired and waited >= 0.1


def test_a_process_that_is_stopped_with_the_pools_lock_delays_no_lock_event_or_timeout():
    made = make_all(mp)
    with stopped_owner(), made["Lock"], made["Value"], made["Condition"]:
        made["Event"].set()
        assert made["Event"].wait()
        assert not made["Condition"].wait(0.01)


def test_a_child_whose_pool_is_off_says_so():
    program = """
        import pickle
        import zerolink_mp as mp

        with mp.Lock():
            try:
                pickle.loads(b"czerolink_mp._channels.locks\\nLock\\n.")
            except mp.HandleError as error:
                print(error)
    """
    assert "Set ZEROLINK_DISABLE for all or for none" in run_script(program, env={"ZEROLINK_DISABLE": "1"})


def test_a_full_pool_gives_standard_ones_and_counts_them(fork):
    condition = fork.Condition()
    mp.configure(limit=MIB)
    array = fork.Array("b", 2 * MIB)
    assert mp.stats().fallback_reasons["standard_primitive"] == 1
    finish(start(fork, array.__setitem__, -1, 5))
    assert array[-1] == 5

    locks = []
    while type(lock := fork.Lock()) is not synchronize.Lock:
        locks.append(lock)
    made = make_all(fork)
    assert all(type(made[name]) is standard for name, (_, standard) in MAKERS.items())
    with condition:
        assert not condition.wait(0)


def test_the_standard_executor_and_dataloader_run_on_our_contexts(quick_ctx):
    with concurrent.futures.ProcessPoolExecutor(2, quick_ctx) as executor:
        assert list(executor.map(abs, range(-50, 0))) == list(range(50, 0, -1))
    data = torch.arange(12.0)
    loader = torch.utils.data.DataLoader(data, 4, num_workers=1, multiprocessing_context=quick_ctx)
    assert torch.equal(torch.cat(list(loader)), data)
