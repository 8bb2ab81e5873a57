"""Beside a library that has streams of its own, as NCCL has, or that captures graphs without torch."""

import contextlib
import multiprocessing
import pickle
import threading
import warnings
from types import SimpleNamespace

import buffers
import pytest
import standins
import torch
from buffers import Stream, new, values, wait_for_live_bytes
from cuda_support import on_standins
from support import MIB, PATIENCE_S, dumps, keep, kept, mp, wait_until

from zerolink_mp.cuda import _driver, _fences, _reaper, _streams

on_sim = pytest.mark.tiers("sim")
pytestmark = pytest.mark.filterwarnings("ignore:zerolink_mp (leaves a|sent a) CUDA tensor")


@contextlib.contextmanager
def posted_receive():
    """Yields a stream that stays blocked until the end of the with statement, whatever waits for it.

    A call that does wait is set free after a while, and then fails the test.
    """
    stream, word = Stream(), _driver.call_in(0, "cuMemHostAlloc", 8, 0)
    address, free = int(word), Stream()

    def arrive():
        _streams.call_on((0, free.cuda_stream), "cuStreamWriteValue32", address, 1, 0)

    _streams.call_on((0, stream.cuda_stream), "cuStreamWaitValue32", address, 1, 0)
    (rescue := threading.Timer(PATIENCE_S / 2, arrive)).start()
    try:
        yield stream
        assert standins.pending(stream), "something waited for the receive"
    finally:
        rescue.cancel()
        arrive()
        _streams.synchronise([(0, stream.cuda_stream)])


def ones(count=4):
    return torch.ones(count).cuda()


def listed():
    return kept["x"].tolist()


@on_sim
def test_a_first_send_does_not_wait_for_a_posted_receive(mode, start_peer):
    peer, tensor = start_peer(), ones()
    with posted_receive():
        peer.call(keep, x=tensor)
        assert peer.call(listed) == [1] * 4
    assert mp.stats().fallback_reasons == ({"cuda_busy": 1} if mode == "sync" else {})


@on_sim
def test_a_receive_into_a_tensor_that_is_sent_meanwhile_is_not_lost(pool, start_peer):
    peer, tensor, arriving = start_peer(), torch.zeros(4).cuda(), ones()
    with posted_receive() as stream:
        with stream:
            tensor.copy_(arriving)
        with pytest.warns(RuntimeWarning, match="needs its sender.*zerolink_mp.share"):
            peer.call(keep, x=tensor)
    assert tensor.tolist() == peer.call(listed) == [1] * 4


@on_sim
def test_a_first_send_takes_in_the_writes_of_a_stream_that_finishes_soon(pool, monkeypatch):
    def release_and_wait(fences):
        assert not fences[0].has_passed()
        standins.release(side)
        return passes_soon(fences)

    tensor, arriving, side, passes_soon = torch.zeros(4).cuda(), ones(), Stream(), _fences.passes_soon
    monkeypatch.setattr(_fences, "passes_soon", release_and_wait)
    standins.hold(side)
    with side:
        tensor.copy_(arriving)
    assert (pickle.loads(dumps(tensor)).tolist(), mp.is_pooled(tensor)) == ([1] * 4, True)


@on_standins
def test_a_feeder_thread_does_not_wait_for_a_posted_receive(mode):
    queue, storage = multiprocessing.Queue(), new(MIB, 1)
    with posted_receive():
        queue.put(storage)
        assert values(queue.get()) == [1]


@on_standins
def test_a_send_does_not_wait_for_a_stream_that_only_made_the_storage(mode):
    with posted_receive() as stream:
        with stream:
            storage = new(MIB)
        buffers.fill(storage, 1)
        assert values(pickle.loads(dumps(storage))) == [1]


@on_sim
def test_torchs_record_stream_does_not_make_a_send_wait(mode):
    tensor = mp.share(ones())
    with posted_receive() as stream:
        tensor.record_stream(stream.torch)
        assert pickle.loads(dumps(tensor)).tolist() == [1] * 4


@on_sim
def test_a_send_into_a_full_pool_does_not_wait_for_dropped_blocks(mode):
    mp.configure(limit="2M", device=0)
    filling, tensor = new(2 * MIB), ones()
    with posted_receive():
        del filling
        dumps(tensor)
    assert not mp.is_pooled(tensor)


@on_standins
@pytest.mark.parametrize("call", ["empty_cache", "allocation", "reserve"])
def test_a_thread_that_waits_for_memory_holds_up_no_send(pool, call):
    mp.configure(limit="64M", device=0)
    sent, dropped = new(MIB, 1), new(40 * MIB)

    def reserve():
        with contextlib.suppress(mp.PoolExhaustedError):
            mp.reserve("2M", device=0).result()

    calls = {"empty_cache": lambda: mp.empty_cache(0), "allocation": lambda: new(40 * MIB), "reserve": reserve}
    with posted_receive():
        del dropped
        (waiting := threading.Thread(target=calls[call])).start()
        wait_until(lambda: standins.calls()["cuEventSynchronize"])
        assert values(pickle.loads(dumps(sent))) == [1]
    waiting.join()


@contextlib.contextmanager
def foreign_capture(blocking=False):
    """On a stream that torch never hears of. The end raises if the capture has been invalidated."""
    stream = 0, int(_driver.call_in(0, "cuStreamCreate", int(not blocking)))
    _streams.call_on(stream, "cuStreamBeginCapture", _driver.api().CUstreamCaptureMode(0))
    yield
    _streams.call_on(stream, "cuStreamEndCapture")


def let_the_background_thread_run():
    rounds = []
    _reaper.chores.append(lambda: rounds.append(None))
    wait_until(lambda: len(rounds) >= 2)


def test_a_capture_on_a_blocking_stream_is_seen_and_left_valid(pool):
    storage = new(MIB)
    with foreign_capture(blocking=True):
        del storage
        let_the_background_thread_run()
    wait_for_live_bytes(0)


@pytest.mark.parametrize(("typed", "device"), [("calls", "cpu"), (" Calls ", 0)])
def test_the_setting_leaves_any_capture_valid_and_the_block_held(pool, monkeypatch, typed, device):
    monkeypatch.setenv("ZEROLINK_CUDA_RELEASE", typed)
    dropped = mp.empty(MIB, pin_memory=True) if device == "cpu" else new(MIB)
    with foreign_capture():
        del dropped
        let_the_background_thread_run()
        held = len(_reaper._jobs)
    assert held == 1
    wait_for_live_bytes(0, device)


def test_an_invalidated_capture_is_explained_and_the_next_is_spared(pool):
    first, second = new(MIB), new(MIB)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(_driver.DriverError, match="CAPTURE_INVALIDATED"), foreign_capture():
            del first
            wait_until(lambda: caught)
    assert "ZEROLINK_CUDA_RELEASE=calls" in str(caught[0].message)
    with foreign_capture():
        del second
        let_the_background_thread_run()
    wait_for_live_bytes(0)


def test_a_bad_setting_names_the_good_ones(pool, monkeypatch):
    monkeypatch.setenv("ZEROLINK_CUDA_RELEASE", "never")
    with pytest.raises(ValueError, match="ZEROLINK_CUDA_RELEASE must be one of background, calls, not 'never'"):
        new(MIB)


@on_sim
def test_a_read_that_another_thread_queues_during_a_move_still_finds_the_old_memory(pool, monkeypatch):
    def wait_and_queue_a_read(streams):
        synchronise(streams)
        with side:
            seen.copy_(tensor)

    mp.share(ones())
    tensor, seen, side, synchronise = ones(), torch.zeros(4).cuda(), Stream(), _streams.synchronise
    monkeypatch.setattr(_streams, "synchronise", wait_and_queue_a_read)
    with standins.held(side):
        dumps(tensor)
        refills = [torch.zeros(4).cuda() for _ in range(4)]
    assert (seen.tolist(), refills[0].tolist(), mp.is_pooled(tensor)) == ([1] * 4, [0] * 4, True)


def test_a_feeder_thread_obeys_the_setting(pool, monkeypatch):
    monkeypatch.setenv("ZEROLINK_CUDA_RELEASE", "calls")
    queue, sent, dropped = multiprocessing.Queue(), [new(MIB)], new(MIB)
    if buffers.REAL_TORCH:
        with mp.cuda.use_pool():
            sent.append(ones())
    with foreign_capture():
        del dropped
        queue.put(sent)
        wait_until(lambda: not queue.empty())
    assert len(queue.get()) == len(sent)


@on_sim
@pytest.mark.parametrize("use", ["drop", "capture"])
def test_another_librarys_stream_is_left_alone_once_it_may_be_destroyed(pool, monkeypatch, use):
    """The real driver does not check a handle, and can crash on such a one."""
    monkeypatch.setenv("ZEROLINK_CUDA_RELEASE", "calls")
    tensor, other, asked, call_on = mp.share(ones()), ones(), [], _streams.call_on
    with torch.cuda.stream(torch.cuda.ExternalStream(handle := int(_driver.call_in(0, "cuStreamCreate", 1)))):
        if use == "capture":
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            other.copy_(tensor)
            graph.capture_end()
        del tensor, other
    _driver.call_in(0, "cuStreamDestroy", handle)
    monkeypatch.setattr(_streams, "call_on", lambda stream, *rest: asked.append(stream) or call_on(stream, *rest))
    wait_for_live_bytes(0)
    assert (0, handle) not in asked


def test_a_fence_that_passes_while_its_thread_is_kept_waiting_counts(monkeypatch):
    def ask_and_lose_a_second():
        asked.append(None)
        return len(asked) > 1

    asked = []
    monkeypatch.setattr(_fences, "time", SimpleNamespace(monotonic=lambda: len(asked)))
    assert _fences._pass_within([SimpleNamespace(has_passed=ask_and_lose_a_second)], 0.002)
