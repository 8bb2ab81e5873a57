import asyncio
import json
import multiprocessing
import pickle
import queue
import random
import signal
import threading
import time
import tracemalloc
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import KIB, MIB, Peer, send_to_self, wait_until_asleep
from torch.utils.data import DataLoader

import zerolink_mp as mp
from zerolink_mp._base import tracing
from zerolink_mp._codec import parts, standard
from zerolink_mp._timings import Timings
from zerolink_mp.profiler import profile, span

pytestmark = pytest.mark.isolated


def counts(p):
    return {name: timing.count for name, timing in p.report().items()}


def channel(kind):
    if kind == "Pipe":
        ours, theirs = mp.Pipe()
        return ours.send, theirs.recv
    made = multiprocessing.get_context("fork").Queue() if kind == "standard" else getattr(mp, kind)()
    return made.put, made.get


ITEMS = {
    "tensor": lambda: torch.ones(KIB),
    "dict": lambda: {"x": torch.ones(KIB)},
    "parameter": lambda: torch.nn.Parameter(torch.ones(KIB)),
}


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue", "Pipe", "standard"])
def test_each_message_is_one_pickle_and_one_rebuild_on_every_channel(kind):
    put, get = channel(kind)
    for name, make in ITEMS.items():
        with profile() as p:
            for _ in range(3):
                put(make())
                get()
        found = counts(p)
        assert (found["pickle"], found["rebuild"]) == (3, 3), name
        assert found["allocate"] >= 3 and found["copy"] >= 3, name


def test_a_pooled_tensor_is_not_copied_and_a_ready_one_not_waited_for():
    tensor, channels = mp.empty(MIB), [channel("Queue"), channel("Pipe")]
    with profile() as p:
        for put, get in channels:
            put(tensor)
            get()
    assert list(p.report()) == ["pickle", "rebuild"]


def test_a_long_wait_is_one_span():
    with profile() as p, pytest.raises(queue.Empty):
        mp.Queue().get(timeout=0.2)
    wait = p.report()["wait"]
    assert wait.count == 1
    assert wait.total_seconds == wait.max_seconds >= 0.15


def test_a_wait_on_a_pipe_is_seen_on_another_thread():
    put, get = channel("Pipe")
    with profile() as p:
        receiver = threading.Thread(target=get)
        receiver.start()
        wait_until_asleep(receiver.native_id)
        put(1)
        receiver.join()
    assert counts(p)["wait"] == 1


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.full((KIB,), index)


def test_a_slow_loader_shows_as_waiting(fork):
    with profile() as p:
        assert [batch[0, 0] for batch in DataLoader(Slow(), num_workers=1, multiprocessing_context=fork)] == [
            0,
            1,
            2,
            3,
        ]
    assert counts(p)["rebuild"] >= 4
    assert counts(p)["wait"] >= 1


def test_self_time_leaves_out_the_spans_within():
    with profile() as p, span("outer"):
        with span("inner"):
            time.sleep(0.02)
        send_to_self(torch.ones(MIB))
    report = p.report()
    assert report["inner"].self_seconds == report["inner"].total_seconds >= 0.02
    assert report["pickle"].self_seconds <= report["pickle"].total_seconds - report["copy"].total_seconds
    assert sum(timing.self_seconds for timing in report.values()) == pytest.approx(report["outer"].total_seconds)


def test_percentiles_are_within_one_percent_in_bounded_memory():
    generator, timings = random.Random(0), Timings()
    durations = [int(generator.lognormvariate(10, 2)) + 1 for _ in range(50_000)]
    tracemalloc.start()
    for duration in durations:
        timings.add("x", duration, duration)
    assert tracemalloc.get_traced_memory()[0] < 512 * KIB
    tracemalloc.stop()
    timing, ordered = timings.by_name()["x"], sorted(durations)
    assert (timing.count, timing.total_seconds, timing.max_seconds) == (50_000, sum(durations) / 1e9, ordered[-1] / 1e9)
    for percent in (50, 90, 99):
        assert getattr(timing, f"p{percent}_seconds") * 1e9 == pytest.approx(ordered[500 * percent - 1], rel=0.01)


def test_a_decorator_keeps_the_function_and_times_recursion_errors_and_coroutines():
    @span("fall")
    def fall(depth):
        """Raises at the bottom."""
        return fall(depth - 1) if depth else 1 / 0

    @span("nap")
    async def nap(seconds):
        await asyncio.sleep(seconds)
        return seconds

    async def naps():
        return await asyncio.gather(nap(0.03), nap(0.01))

    assert (fall.__name__, fall.__doc__) == ("fall", "Raises at the bottom.")
    with profile() as p:
        with pytest.raises(ZeroDivisionError):
            fall(2)
        assert asyncio.run(naps()) == [0.03, 0.01]
    assert counts(p) == {"fall": 3, "nap": 2}
    assert p.report()["nap"].max_seconds >= 0.025


def test_one_span_object_serves_many_threads_and_loses_no_count():
    shared = span("work")

    def work():
        for _ in range(2000):
            with shared, shared:
                pass

    with profile() as p:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            p.report()
    assert counts(p) == {"work": 16_000}


def test_each_profile_has_only_what_happened_while_it_ran():
    with span("before"), profile() as outer:
        with span("first"), profile() as inner, span("both"):
            pass
        with span("last"):
            pass
    with span("after"):
        pass
    assert (set(counts(outer)), set(counts(inner))) == ({"first", "both", "last"}, {"both"})


def wrapped_functions():
    return [dict(vars(owner)) for owner in (ForkingPickler, Connection, parts._Pickler)], standard.dumps


def test_nothing_is_left_on_the_path_afterwards(monkeypatch):
    put, get = channel("Queue")
    before = wrapped_functions()
    with pytest.raises(KeyError), profile():
        assert wrapped_functions() != before
        raise KeyError
    assert wrapped_functions() == before
    begun = []
    monkeypatch.setattr(tracing, "Span", lambda *names: begun.append(names))
    put(torch.ones(KIB))
    get()
    assert begun == []


def test_a_failed_transfer_does_not_hide_later_ones():
    put, get = channel("Queue")
    with profile() as p:
        with pytest.raises((AttributeError, pickle.PicklingError)):
            put(lambda: None)
        put(1)
        get()
    assert counts(p)["pickle"] == 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, TimeoutError])
def test_what_a_signal_handler_raises_inside_the_profiler_is_not_lost(error):
    def handler(number, frame):
        fired.append(number)
        raise error

    put, get = channel("Queue")
    signal.signal(signal.SIGPROF, handler)
    with profile():
        for _ in range(10):
            fired = []
            with pytest.raises(error):
                signal.setitimer(signal.ITIMER_PROF, 0.002)
                while not fired:
                    put(1)
                    get()
                get(timeout=0.01)


def test_an_error_that_was_put_off_ends_a_wait():
    def interrupted(phase):
        raise SystemExit

    _, get = channel("Queue")
    mp._memory.native.bind(tracer=interrupted)
    with pytest.raises(SystemExit):
        get()
    mp._memory.native.bind(tracer=None)


def profile_in_child():
    assert not tracing._undo
    with profile() as p:
        send_to_self(torch.ones(KIB))
    return p.report()


def test_a_forked_child_starts_unprofiled_and_can_send_its_own_report(fork):
    with profile(), Peer(fork) as child:
        report = child.call(profile_in_child)
    assert (report["copy"].count, report["rebuild"].count) == (1, 1)


def test_the_report_prints_as_a_table_of_80_columns():
    with profile() as p, span("[red]" + "long" * 30):
        send_to_self(torch.ones(KIB))
    lines = str(p.report()).splitlines()
    assert lines[0].split() == ["span", "count", "total", "self", "p50", "p90", "p99", "max"]
    assert [line.split()[:2] for line in lines[1:3]] == [["allocate", "1"], ["copy", "1"]]
    assert lines[5].startswith("[red]long")
    assert max(map(len, lines)) <= 80


def test_torchs_profiler_alone_shows_the_same_spans(tmp_path):
    before, (put, get) = wrapped_functions(), channel("Queue")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as theirs, span("mine"):
        put(torch.ones(KIB))
        get()
        with pytest.raises(queue.Empty):
            get(timeout=0.05)
    theirs.export_chrome_trace(str(tmp_path / "trace.json"))
    names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert names >= {"mine", *(f"zerolink_mp::{name}" for name in ("allocate", "copy", "pickle", "wait", "rebuild"))}
    assert wrapped_functions() == before


def test_misuse_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r'@span\("load"\)'):
        span(lambda: None)
    with pytest.raises(ValueError, match="printable"):
        span("\x1b[2J")
    with pytest.raises(TypeError, match="generator"):
        span("batches")(lambda: (yield))
    with profile() as p, pytest.raises(RuntimeError, match="running already"), p:
        pass
