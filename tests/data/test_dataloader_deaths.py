"""An epoch in which workers die, or Ctrl-C is caught, is bit for bit the one that torch gives undisturbed."""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import itertools
import multiprocessing
import os
import random
import signal
import statistics
import sys
import threading
import time
import warnings
import zlib

import numpy as np
import psutil
import pytest
import torch
from support import MIB, PATIENCE_S, die, finish, is_running, kill, receive, start, stay, wait_until, wait_until_asleep
from torch.utils.data import Subset

import zerolink_mp as mp
from zerolink_mp._data.loading import team

from .loader_support import QUIET, Counting, Noisy, Poisoned, assert_same_as_torch, epochs, kill_worker, plain, restarts

pytestmark = QUIET
TORCHS = torch.utils.data.DataLoader


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"persistent_workers": True},
        {"persistent_workers": True, "stop_after": 6, "count": 3},
        pytest.param({"batch_size": None, "num_workers": 1}, marks=pytest.mark.slow),
    ],
    ids=["fresh", "persistent", "persistent and left early", "unbatched"],
)
def test_killed_workers_are_replaced(options):
    assert_same_as_torch(Noisy, (1, 6, 12, 15), shuffle=True, **options)


def draw(worker_id):
    torch.rand(worker_id + 1)
    Noisy.initialised = True


class NeedsInit(Noisy):
    def __getitem__(self, i):
        return super().__getitem__(i) * self.initialised


@pytest.mark.parametrize("method", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def test_under_each_start_method_a_successor_runs_the_worker_init_fn(method):
    assert_same_as_torch(NeedsInit, (2,), count=1, num_workers=1, worker_init_fn=draw, multiprocessing_context=method)


def die_the_first_time(starts):
    starts.value += 1
    if starts.value == 1:
        die()


class Fuse:
    def __init__(self):
        self.starts = mp.RawValue("i")

    def __reduce__(self):
        return die_the_first_time, (self.starts,)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_worker_that_dies_while_it_is_sent_a_large_dataset_is_replaced(method):
    dataset = Noisy(8)
    vars(dataset).update(fuse=Fuse(), table=torch.ones(4), more_than_a_pipe_holds=bytes(4 * MIB))
    found = epochs(mp.DataLoader, dataset, count=1, num_workers=1, multiprocessing_context=method)
    assert (found, restarts()) == (epochs(TORCHS, Noisy(8), count=1, num_workers=1), 1)


def test_out_of_order_gives_the_same_batches():
    expected = epochs(TORCHS, range(96), shuffle=True)
    found = epochs(mp.DataLoader, range(96), (1, 6, 26), shuffle=True, in_order=False)
    assert (sorted(found[:24]), sorted(found[24:48])) == (sorted(expected[:24]), sorted(expected[24:48]))
    assert restarts() == 3


def is_process(obj):
    return isinstance(obj, multiprocessing.process.BaseProcess)


@pytest.fixture
def pinning(monkeypatch):
    """Torch's own pin thread runs, over an accelerator that only notes which thread pins."""
    threads = set()
    answers = {"is_available": True, "current_accelerator": torch.device("cpu"), "current_device_index": 0}
    for name, answer in (answers | {"set_device_index": None}).items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, answer=answer: answer, raising=False)
    if torch.__version__ < "2.7":  # it asks CUDA instead
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x, *_: threads.add(threading.get_ident()) or x.clone())
    # Older releases keep their own persistent workers' descriptors until the program ends.
    keep = atexit.register
    monkeypatch.setattr(atexit, "register", lambda f, *args: any(map(is_process, args)) or keep(f, *args))
    yield
    assert threads
    assert threading.get_ident() not in threads


@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.slow), {"persistent_workers": True, "stop_after": 8}],
    ids=["fresh", "persistent"],
)
def test_with_a_pin_thread(pinning, options):
    assert_same_as_torch(Noisy, (1, 6, 8, 14), pin_memory=True, shuffle=True, **options)


class Scaled(Noisy):
    scale, shift = 1, 0

    def __getitem__(self, i):
        return super().__getitem__(i) * self.scale + self.shift


def test_a_successor_does_not_see_what_was_assigned_since_the_workers_began(quick_ctx):
    def run(kind, kills):
        inner = Scaled()
        inner.scale = 2
        options = {"persistent_workers": True, "multiprocessing_context": quick_ctx, "num_workers": 1}
        assign = lambda epoch: epoch and vars(inner).update(scale=3, shift=1)  # noqa: E731
        return epochs(kind, Subset(inner, range(24)), kills, each_epoch=assign, **options)

    assert run(mp.DataLoader, (7,)) == run(TORCHS, ())
    assert restarts() == 1


class ClosesItsFile(Noisy):
    def __init__(self):
        super().__init__()
        self.file = threading.Lock()  # which cannot be pickled either

    def __getstate__(self):
        self.file = None
        return vars(self)


def test_a_dataset_that_changes_as_it_is_pickled_reaches_a_successor():
    assert_same_as_torch(ClosesItsFile, (2,), count=1, num_workers=1, multiprocessing_context="forkserver")


def crash():
    faulthandler.disable()
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("act", "words"),
    [(crash, "killed by SIGSEGV"), (lambda: os._exit(3), "exited with code 3"), (sys.exit, "exited with code 0")],
    ids=["crash", "_exit", "exit"],
)
def test_a_batch_may_kill_its_worker_as_often_as_retries_says(act, words):
    with pytest.warns(RuntimeWarning, match=f"DataLoader worker 1 .* {words}"):
        assert epochs(mp.DataLoader, Poisoned(13, 2, act)) == epochs(TORCHS, Noisy())
    assert restarts() == 2


def test_the_warning_names_sigterm():
    batches = iter(mp.DataLoader(Noisy(), num_workers=1))
    next(batches)
    batches._workers[0].terminate()
    with pytest.warns(RuntimeWarning, match="SIGTERM") as caught:
        assert len(list(batches)) == 47
    assert caught.pop(RuntimeWarning).filename == __file__


@pytest.mark.parametrize("retries", [0, 2])
def test_a_batch_that_kills_more_often_raises_in_its_place(retries):
    dataset = Poisoned(13)
    batches = iter(mp.DataLoader(dataset, 4, num_workers=2, retries=retries))
    assert len(list(itertools.islice(batches, 3))) == 3
    with pytest.raises(mp.WorkerDiedError, match=r"SIGKILL.*indices \[12, 13, 14, 15\]") as caught:
        next(batches)
    assert (caught.value.exitcode, dataset.tries.value) == (-signal.SIGKILL, retries + 1)
    assert len(list(batches)) == 8


def test_workers_that_cannot_start_end_the_epoch_and_the_next_has_new_ones():
    starts = mp.RawValue("i")

    def die_three_times(_):
        starts.value += 1
        if starts.value <= 3:
            die()

    loader = mp.DataLoader(range(8), num_workers=1, worker_init_fn=die_three_times, persistent_workers=True)
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(mp.WorkerDiedError, match="still starting"):
            next(batches)
    assert mp.active_children() == []
    assert list(loader) == list(range(8))


def test_a_warning_that_is_an_error_loses_nothing():
    warnings.simplefilter("error", RuntimeWarning)
    batches, found = iter(mp.DataLoader(range(8), num_workers=1)), []
    kill_worker(batches, 0)
    with pytest.raises(RuntimeWarning):
        found.extend(batches)
    assert [*found, *batches] == list(range(8))


def in_torchs_shared_memory(numbers):
    storage = torch.UntypedStorage._new_using_fd_cpu(8)
    return torch.empty(0, dtype=torch.int64).set_(storage).fill_(numbers[0])


def test_a_batch_that_needed_its_dead_sender_is_made_again(tmp_path):
    multiprocessing.current_process()._config["tempdir"] = str(tmp_path)
    batches = iter(mp.DataLoader(range(4), num_workers=1, collate_fn=in_torchs_shared_memory))
    wait_until(lambda: batches._context.team._seats[0].replies.qsize() == 3)
    kill_worker(batches, 0)
    assert list(batches) == [0, 1, 2, 3]


def test_a_reply_that_its_workers_death_took_back_is_not_waited_for():
    batches = iter(mp.DataLoader(Poisoned(0, times=1), num_workers=1))
    replies = batches._context.team._seats[0].replies
    lengths = itertools.chain([1], iter(replies._channel.length, None))  # as in the middle of a put
    replies.qsize = lengths.__next__
    assert len(list(batches)) == 48


def test_a_spare_normal_value_is_restored_only_until_it_is_used():
    def draws(kind, kills):
        return epochs(kind, range(8), kills, 1, batch_size=1, num_workers=1, prefetch_factor=1, collate_fn=draw_if_odd)

    def draw_if_odd(numbers):
        return numbers[0] % 2 and np.random.normal()

    assert draws(mp.DataLoader, (2, 4, 6)) == draws(TORCHS, ())


def load_and_stay(method, connection):
    loader = mp.DataLoader([0], num_workers=1, collate_fn=hang, multiprocessing_context=method)
    connection.send((batches := iter(loader))._workers[0].pid)
    next(batches)


def hang(_):
    stay()


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_even_a_stuck_worker_ends_with_its_parent(fork, method):
    here, there = fork.Pipe()
    parent = start(fork, load_and_stay, method, there)
    worker = receive(here)
    kill(parent)
    wait_until(lambda: not is_running(worker))


class Interrupting(torch.utils.data.Sampler):
    """Ctrl-C comes inside a generator, which an exception would end."""

    def __iter__(self):
        for i in range(48):
            if i == 30 and self.is_armed:
                os.killpg(0, signal.SIGINT)
            yield i


def epochs_that_catch_ctrl_c(kind, is_armed):
    torch.manual_seed(0)
    (sampler := Interrupting()).is_armed = is_armed
    loader, seen, caught = kind(Noisy(), 4, sampler=sampler, num_workers=2, persistent_workers=True), [], 0
    for _ in range(2):
        batches = iter(loader)
        while len(seen) % 13 != 12:
            try:
                seen.append(plain(next(batches)))
            except KeyboardInterrupt:
                caught += 1
        seen.append(list(batches))
    return seen, caught


def test_the_loop_goes_on_after_ctrl_c():
    os.setpgid(0, 0)
    expected, _ = epochs_that_catch_ctrl_c(TORCHS, False)
    assert epochs_that_catch_ctrl_c(mp.DataLoader, True) == (expected, 2)
    assert (restarts(), signal.getsignal(signal.SIGINT)) == (0, signal.default_int_handler)


def test_ctrl_c_ends_the_wait_for_a_batch_and_for_a_new_epoch():
    release = mp.Event()

    def interrupt_until_released(numbers):
        while numbers == [2] and not release.wait(0.05):
            os.kill(os.getppid(), signal.SIGINT)
        return numbers[0]

    def interrupted_once(number, frame):
        if waiting:
            waiting.clear()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupted_once)
    loader = mp.DataLoader(range(8), num_workers=2, collate_fn=interrupt_until_released, persistent_workers=True)
    batches, waiting = iter(loader), []
    assert [next(batches), next(batches)] == [0, 1]
    for wait in (batches.__next__, loader.__iter__, loader.__iter__):
        with pytest.raises(KeyboardInterrupt):
            waiting.append(True), wait()
    release.set()
    assert list(loader) == list(range(8))


def test_ctrl_c_does_not_wait_for_all_workers_to_start(fork):
    started = []

    class Context(type(fork)):
        def Process(self, **keywords):
            signal.raise_signal(signal.SIGINT)
            started.append(process := fork.Process(**keywords))
            return process

    with pytest.raises(KeyboardInterrupt):
        iter(mp.DataLoader(range(8), num_workers=4, multiprocessing_context=Context()))
    assert [process.is_alive() for process in started] == [False]


def stay_until_interrupted(begun, unwound, _):
    try:
        begun.release()
        stay()
    finally:
        unwound.release()


def test_a_loop_that_ends_at_ctrl_c_does_not_wait_for_slow_batches(quick_ctx, monkeypatch, capfd):
    monkeypatch.setattr(team, "_EXIT_SECONDS", PATIENCE_S)
    begun, unwound = quick_ctx.Semaphore(0), quick_ctx.Semaphore(0)
    collate_fn = functools.partial(stay_until_interrupted, begun, unwound)
    batches = iter(mp.DataLoader(range(8), num_workers=2, collate_fn=collate_fn, multiprocessing_context=quick_ctx))
    workers = list(batches._workers)
    assert all(begun.acquire(timeout=PATIENCE_S) for _ in workers)
    for worker in workers:
        wait_until_asleep(worker.pid)
        os.kill(worker.pid, signal.SIGINT)
        wait_until_asleep(worker.pid)
    assert unwound.get_value() == 0
    del batches
    assert ([worker.exitcode for worker in workers], unwound.get_value(), capfd.readouterr().err) == ([0, 0], 2, "")


def test_a_second_ctrl_c_ends_a_sampler_that_hangs():
    def indices():
        while True:
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.05)
        yield

    with pytest.raises(KeyboardInterrupt):
        iter(mp.DataLoader(range(8), sampler=indices(), num_workers=1))


def kill_at_random(victims_of, seed, longest_pause_s, kills, stop):
    chance, parent = random.Random(seed), psutil.Process(victims_of)
    while not stop.wait(chance.uniform(0, longest_pause_s)):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            others = [child for child in parent.children() if child.pid != os.getpid()]
            if (victim := chance.choice(others)).status() != psutil.STATUS_ZOMBIE:
                victim.kill()
                kills.value += 1


def collate_three_ways(samples):
    batch = torch.stack(samples)
    return {"small": batch, "born": batch.repeat(1, 512), "given": batch.numpy().repeat(16384, 1)}


def fingerprints(kind, dataset, seed, **options):
    torch.manual_seed(seed)
    loader = kind(dataset, 4, num_workers=2, collate_fn=collate_three_ways, timeout=PATIENCE_S, **options)
    return [[zlib.crc32(np.asarray(value)) for value in batch.values()] for _ in range(2) for batch in loader]


WAYS = list(itertools.product((True, False), repeat=3))


@pytest.mark.parametrize(("ways", "wanted"), [(WAYS[::7], 12), pytest.param(WAYS, 1000, marks=pytest.mark.slow)])
def test_storm_of_kills(fork, pinning, ways, wanted):
    """Workers die at random instants: starting, collating, sending, idle, catching up and exiting."""
    cases = []
    for seed, (pin, persistent, is_stream) in enumerate(ways):
        options = {"pin_memory": pin, "persistent_workers": persistent, "shuffle": not is_stream}
        run = functools.partial(fingerprints, dataset=Counting(61) if is_stream else Noisy(64), seed=seed, **options)
        began = time.monotonic()
        cases.append((run, run(TORCHS), time.monotonic() - began))
    longest_pause_s = statistics.median(seconds for *_, seconds in cases) / 3
    kills, stop = mp.RawValue("i"), mp.Event()
    for number, (run, expected, _) in enumerate(itertools.cycle(cases), 1):
        stop.clear()
        killer = start(fork, kill_at_random, os.getpid(), number, longest_pause_s, kills, stop)
        found = run(mp.DataLoader, retries=1000)
        stop.set()
        finish(killer)
        assert found == expected, run
        if restarts() >= wanted and number >= len(cases):
            break
    print(f"{kills.value} kills, {restarts()} restarts, {2 * number} epochs")
