"""While a stopped process has the pool's lock, the others keep their timeouts, their signals and their threads."""

import contextlib
import logging
import os
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from report_support import start_stopped_locker
from support import MIB, PATIENCE_S, kept, kill, send_to_self, values_in, wait_until

import zerolink_mp as mp
from zerolink_mp._memory import home, lib, native, waiting


@contextlib.contextmanager
def stopped_owner():
    while True:
        owner = start_stopped_locker()
        try:
            native.within(0, TimeoutError, lambda: lib.zl_trim(home().c))
        except TimeoutError:
            break
        kill(owner)  # it was stopped between two turns of the lock
    try:
        yield owner
    finally:
        kill(owner)


@pytest.mark.parametrize(
    "make",
    [lambda: 1, lambda: torch.ones(100), lambda: torch.ones(MIB), lambda: {torch.nn.Parameter(torch.ones(2))}],
    ids=["number", "tensor", "large tensor", "pickled"],
)
@pytest.mark.parametrize("options", [{"timeout": 0.01}, {"block": False}], ids=["timeout", "no wait"])
def test_put_and_get_time_out_and_lose_nothing(make, options):
    channel = mp.Queue(5)
    channel.put(torch.full((10,), 7))
    with stopped_owner() as owner:
        with pytest.raises(queue.Full, match=f"stopped process {owner.pid} "):
            channel.put(make(), **options)
        with pytest.raises(queue.Empty, match=f"stopped process {owner.pid} "):
            channel.get(**options)
    assert (values_in(channel.get_nowait()), channel.qsize()) == ([7], 0)


def test_use_pool_gives_private_memory_and_does_not_wait_for_each_tensor():
    with mp.use_pool(), stopped_owner():
        tensors = [torch.ones(4096) for _ in range(2000)]  # with a wait for each, this would outlast the watchdog
    assert not any(map(mp.is_pooled, tensors))
    assert mp.stats().fallback_reasons == {"born_private": len(tensors)}
    wait_until(lambda: mp.is_pooled(mp.use_pool()(torch.ones)(4096)))


def test_looking_at_an_empty_queue_and_dropping_a_tensor_do_not_wait():
    channel, tensors = mp.JoinableQueue(2), [mp.empty(100) for _ in range(1000)]
    with stopped_owner():
        native.bind(lock_wait=lambda *_: pytest.fail("it waited"))
        assert (channel.empty(), channel.full(), channel.qsize(), channel._reader.poll()) == (True, False, 0, False)
        channel.join()
        with pytest.raises(queue.Empty, match=r"^$"):
            channel.get_nowait()
        tensors.clear()
        native.bind(lock_wait=waiting.between_sleeps)
    assert mp.stats().live_blocks == 0


CALLS = {
    "put": lambda channel: channel.put(torch.ones(3)),
    "put_nowait with no bound": lambda channel: channel.put_nowait(1),
    "get": lambda channel: channel.get(),
    "task_done": lambda channel: channel.task_done(),
    "pipe": lambda channel: send_to_self(torch.ones(3)),
    "empty": lambda channel: mp.empty(3),
    "share_memory_": lambda channel: torch.ones(3).share_memory_(),
    "Queue": lambda channel: mp.Queue(),
    "stats": lambda channel: mp.stats(),
    "configure": lambda channel: mp.configure(limit="1G"),
    "empty_cache": lambda channel: mp.empty_cache(),
    "SharedList": lambda channel: mp.SharedList([1]),
    "start": lambda channel: mp.get_context("fork").Process().start(),
}


@contextlib.contextmanager
def after_first_sleep(action):
    def between_sleeps(owner, waited, overdue):
        if waited > 0.01:
            action()
        waiting.between_sleeps(owner, waited, overdue)

    native.bind(lock_wait=between_sleeps)
    yield
    native.bind(lock_wait=waiting.between_sleeps)


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_ends_any_wait_and_another_thread_runs_meanwhile(call):
    channel, waits = mp.JoinableQueue(), threading.Event()
    channel.put("kept")
    with stopped_owner(), ThreadPoolExecutor(1) as thread, after_first_sleep(waits.set):
        thread.submit(lambda: waits.wait(PATIENCE_S) and os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            CALLS[call](channel)
    assert (channel.get_nowait(), channel.qsize()) == ("kept", 0)


def test_a_process_that_is_not_yet_a_member_can_be_interrupted_too():
    assert not lib.zl_is_member(home().c)
    with (
        stopped_owner(),
        after_first_sleep(lambda: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        mp.empty(3)
    assert mp.is_pooled(mp.empty(3))


def test_a_long_wait_is_logged_once_and_ends_when_the_owner_dies(monkeypatch, caplog):
    monkeypatch.setattr(waiting, "_LOG_AFTER_SECONDS", 0.05)
    sleeps = []
    with ThreadPoolExecutor(1) as thread, caplog.at_level(logging.WARNING, "zerolink_mp"):
        with stopped_owner() as owner, after_first_sleep(lambda: sleeps.append(1)):
            made = thread.submit(mp.empty, 3)
            wait_until(lambda: len(sleeps) > 10)
        assert mp.is_pooled(made.result(PATIENCE_S))
    (message,) = caplog.messages
    assert f"which stopped process {owner.pid} " in message


def test_an_owner_that_is_only_slow_does_not_fail_a_call_that_must_not_wait():
    waiting.between_sleeps(os.getpid(), 0.5, queue.Full)
    with pytest.raises(queue.Full, match=f"while process {os.getpid()} "):
        waiting.between_sleeps(os.getpid(), 1.5, queue.Full)


def test_a_handlers_own_timeout_does_not_fail_the_call_that_it_interrupted():
    channel = mp.Queue()

    def put_and_end_the_owner():
        native.bind(lock_wait=waiting.between_sleeps)
        with pytest.raises(queue.Full):
            channel.put(1, timeout=0.001)
        owner.kill()

    with stopped_owner() as owner, after_first_sleep(put_and_end_the_owner):
        assert home().figures().members > 0


def stop_the_owner_and_interrupt():
    if stack := kept.pop("stack", None):
        stack.enter_context(stopped_owner())
        stack.enter_context(after_first_sleep(lambda: signal.raise_signal(signal.SIGINT)))
        raise KeyboardInterrupt


class Interrupting:
    def __reduce__(self):
        return stop_the_owner_and_interrupt, ()


def test_a_second_ctrl_c_while_a_message_is_put_back_does_not_lose_it():
    channel = mp.Queue()
    channel.put([torch.full((10,), 7), Interrupting()])
    with contextlib.ExitStack() as kept["stack"], pytest.raises(KeyboardInterrupt):
        channel.get()
    assert (channel.qsize(), channel.empty()) == (1, False)
    assert (values_in(channel.get_nowait()[0]), channel.qsize()) == ([7], 0)
