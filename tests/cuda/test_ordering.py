"""Stream order, over a driver that holds work back. With the waits taken out, the same scenarios must go wrong."""

import multiprocessing
import os
import pickle
import threading
import warnings
import weakref

import buffers
import pytest
import standins
from buffers import Stream, new, read, values, wait_for_live_bytes
from cuda_support import on_standins
from support import MIB, PATIENCE_S, dumps, finish, give, keep, kept, kill, mp, start, wait_until

from zerolink_mp.cuda import _fences, _progress, _reaper, _streams, _transfer, vmm

OLD, NEW = 1, 2


def unfinished():
    """A storage whose new contents are still queued, on a held stream."""
    storage = new(MIB, OLD)
    standins.hold()
    buffers.fill(storage, NEW)
    return storage


def start_reading(storage):
    kept.update(source=storage, seen=new(MIB))
    buffers.copy(kept["seen"], storage)


def what_a_receiver_reads(peer):
    peer.call(start_reading, storage := unfinished())
    standins.release()
    assert values(storage) == [NEW]
    return peer.call(read, "seen")


@on_standins
def test_a_receiver_reads_after_the_senders_work(mode, start_peer):
    assert what_a_receiver_reads(start_peer()) == [NEW]


@on_standins
def test_without_the_wait_a_receiver_reads_too_early(mode, start_peer, monkeypatch):
    if mode == "vmm":
        monkeypatch.setattr(_progress, "wait", lambda *_: None)
    else:
        monkeypatch.setattr(_transfer, "_order_before_receipt", lambda *_, **__: None)
    assert what_a_receiver_reads(start_peer()) == [OLD]


@on_standins
def test_the_asynchronous_path_leaves_both_hosts_running(asynchronous, start_peer):
    peer = start_peer()
    peer.call(keep, x=unfinished())
    assert standins.pending(0) >= 2
    assert peer.call(standins.pending, 0) >= 1
    standins.release()
    assert peer.call(read, "x") == [NEW]


@on_standins
@pytest.mark.parametrize(("declared", "expected"), [(True, NEW), (False, OLD)])
def test_a_send_comes_after_a_declared_side_stream(mode, start_peer, declared, expected):
    peer, storage, side = start_peer(), new(MIB, OLD), Stream()
    standins.hold(side)
    with side:
        buffers.fill(storage, NEW)
    if declared:
        side.declare(storage)
    peer.call(start_reading, storage)
    standins.release(side)
    assert peer.call(read, "seen") == [expected]


def pass_on_from_a_side_stream(name):
    with Stream():
        return dumps(kept[name])


def load_and_start_reading(message):
    start_reading(pickle.loads(message))


@on_standins
def test_order_holds_through_a_process_that_only_passes_it_on(asynchronous, start_peer):
    middle, last = start_peer(), start_peer()
    middle.call(keep, x=unfinished())
    threading.Timer(0.3, standins.release).start()
    last.call(load_and_start_reading, middle.call(pass_on_from_a_side_stream, "x"))
    assert last.call(read, "seen") == [NEW]


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(_fences, "_PATIENCE_SECONDS", PATIENCE_S)


def release_once_the_feeder_has_asked(side):
    asked = standins.calls()["cuEventQuery"]
    wait_until(lambda: standins.calls()["cuEventQuery"] > asked + 10)
    standins.release(side)


@on_standins
def test_a_feeder_thread_waits_for_the_callers_stream(mode, patient):
    queue, storage, side = multiprocessing.Queue(), new(MIB, OLD), Stream()
    standins.hold(side)
    with side:
        buffers.fill(storage, NEW)
        queue.put(storage)
    release_once_the_feeder_has_asked(side)
    assert values(queue.get()) == [NEW]


def put_and_see_it_held_back(queue, storage, monkeypatch):
    """Call it during a capture. It returns once the feeder thread is polling for the capture's end."""
    is_capturing, polls = _streams.is_capturing, []

    def counting_polls(stream):
        if (capturing := is_capturing(stream)) and threading.current_thread().name == "QueueFeederThread":
            polls.append(stream)
        return capturing

    monkeypatch.setattr(_streams, "is_capturing", counting_polls)
    queue.put(storage)
    wait_until(lambda: len(polls) >= 10 or not queue.empty())
    assert queue.empty(), "the storage was sent during the capture"


@pytest.mark.tiers("sim")
def test_a_feeder_thread_waits_for_the_callers_stream_after_a_capture(mode, patient, monkeypatch):
    queue, storage, other, side = multiprocessing.Queue(), new(MIB, OLD), new(MIB), Stream()
    standins.hold(side)
    with side:
        buffers.fill(storage, NEW)
    with Stream().capturing():
        buffers.fill(other, NEW)
        put_and_see_it_held_back(queue, storage, monkeypatch)
        assert standins.pending(side)
    release_once_the_feeder_has_asked(side)
    assert values(queue.get(timeout=10)) == [NEW]


def test_a_feeder_thread_outwaits_a_capture_on_the_storages_stream(mode, tier, monkeypatch):
    """The receiver must see the fill that was queued before the capture. The captured one never runs."""
    queue, storage, side = multiprocessing.Queue(), new(MIB, OLD), Stream()
    assert values(storage) == [OLD]
    side.declare(storage)
    if tier != "gpu":
        standins.hold(side)
    with side:
        buffers.fill(storage, NEW)
    with side.capturing():
        buffers.fill(storage, OLD)
        put_and_see_it_held_back(queue, storage, monkeypatch)
    assert values(queue.get(timeout=10)) == [NEW]


@on_standins
@pytest.mark.filterwarnings("ignore:a CUDA tensor's sender")
def test_a_feeder_thread_sends_the_error_in_place_of_an_incomplete_storage(asynchronous, start_peer):
    queue, peer = multiprocessing.Queue(), start_peer()
    storage = peer.call(unfinished)
    kill(peer.process)
    queue.put(storage)
    with pytest.raises(mp.HandleError, match=r"cannot send: .*died before"):
        queue.get(timeout=10)


def queue_a_read_and_drop(message, where):
    kept["seen"], side = new(MIB), Stream()
    if where == "received on":
        with side:
            storage = pickle.loads(message)
    else:
        storage = pickle.loads(message)
    if where == "declared":
        side.declare(storage)
    standins.hold(side)
    with side:
        buffers.copy(kept["seen"], storage)
        if where == "dropped on":
            del storage
    storage = None
    mp.stats(0)
    kept["side"] = side


def finish_the_read():
    standins.release(kept["side"])
    return read("seen")


def what_a_slow_reader_sees(peer, where):
    """The sender refills every block that it can get while the reader's copy is still queued."""
    peer.call(queue_a_read_and_drop, dumps(new(MIB, OLD)), where)
    mp.stats(0)
    refills = [new(MIB, NEW) for _ in range(4)]
    assert values(refills[-1]) == [NEW]
    return peer.call(finish_the_read)


@on_standins
@pytest.mark.parametrize("where", ["received on", "dropped on", "declared", "unknown, as NCCL's"])
def test_a_block_is_not_reused_under_queued_work(mode, start_peer, where):
    assert what_a_slow_reader_sees(start_peer(), where) == [OLD]
    wait_for_live_bytes(MIB)


@on_standins
def test_without_the_wait_a_block_is_reused_under_queued_work(mode, start_peer, monkeypatch):
    monkeypatch.setattr(_streams.Mark, "has_passed", lambda _: True)
    assert what_a_slow_reader_sees(start_peer(), "dropped on") == [NEW]


@on_standins
def test_work_that_comes_after_a_drop_does_not_hold_the_block_back(pool):
    early, late, before, after = new(MIB), new(2 * MIB), Stream(), Stream()
    with standins.held(before), before:
        buffers.fill(early, NEW)
        del early
        assert mp.stats(0).live_bytes == 3 * MIB
        standins.hold(after)
        with after:
            buffers.fill(late, NEW)
    wait_for_live_bytes(2 * MIB)


@on_standins
def test_a_block_waits_for_the_streams_of_another_gpu(pool):
    source, seen, side = new(MIB, OLD), new(MIB, device=1), Stream(1)
    with standins.held(side):
        with side:
            buffers.copy(seen, source)
        del source
        mp.stats(0)
        assert values(new(MIB, NEW)) == [NEW]
    assert values(seen) == [OLD]


class Buffer:
    pass


def is_alive(name):
    return kept[name]() is not None


@on_standins
def test_a_forked_child_lets_go_of_dropped_blocks_and_frees_no_buffer_of_torchs(pool, start_peer):
    storage, buffer = new(MIB), Buffer()
    with standins.held():
        buffers.fill(storage, NEW)
        _reaper.keep(buffer)
        keep(buffer=weakref.ref(buffer))
        del storage, buffer
        assert mp.stats(0).live_bytes == MIB
        child = start_peer()
    assert child.call(is_alive, "buffer")
    wait_for_live_bytes(0)


@on_standins
def test_a_failing_driver_delays_reuse(pool):
    storage = new(MIB, OLD)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        standins.fail("cuEventQuery", 719, times=None)
        del storage
        wait_until(lambda: caught)
    assert "cannot release GPU memory" in str(caught[0].message)
    assert len(_reaper._jobs) == 1
    standins.fail("cuEventQuery", 0, times=0)
    wait_for_live_bytes(0)


def send_unfinished(queue):
    queue.put(unfinished())


@on_standins
def test_a_sender_finishes_its_work_before_it_exits(mode):
    queue = mp.Queue()
    finish(start(mp.get_context("fork"), send_unfinished, queue))
    assert values(queue.get()) == [NEW]


def dump_unfinished():
    return dumps(unfinished())


@on_standins
def test_a_sender_killed_with_work_queued(mode, start_peer):
    peer = start_peer()
    message = peer.call(dump_unfinished)
    kill(peer.process)
    if mode == "sync":
        assert values(pickle.loads(message)) == [NEW]
    else:
        with pytest.raises(mp.HandleError, match="died before its GPU work"):
            pickle.loads(message)
    wait_for_live_bytes(0)


@on_standins
def test_a_stream_that_waits_for_a_killed_sender_is_freed_and_the_loss_reported(asynchronous, start_peer):
    peer = start_peer()
    storage = peer.call(unfinished)
    pinned = standins.resources()["registrations"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kill(peer.process)
        assert values(storage) == [OLD]
        wait_until(lambda: caught)
    assert "contents are incomplete" in str(caught[0].message)
    wait_until(lambda: standins.resources()["registrations"] == pinned - 1)
    with pytest.raises(mp.HandleError, match=r"earlier, .*died before"):
        dumps(new(MIB, NEW))
    with pytest.raises(mp.HandleError, match=r"cannot send: .*died before"):
        dumps(storage)
    assert values(pickle.loads(dumps(new(MIB, NEW)))) == [NEW]


@on_standins
@pytest.mark.filterwarnings("ignore:a CUDA tensor's sender")
def test_a_storage_is_not_passed_on_while_its_sender_may_yet_leave_it_incomplete(asynchronous, start_peer):
    peer = start_peer()
    storage = peer.call(unfinished)
    (killer := threading.Timer(0.3, kill, [peer.process])).start()
    with pytest.raises(mp.HandleError, match=r"cannot send: .*died before"):
        dumps(storage)
    killer.join()
    assert mp.stats().fallback_reasons == {"cuda_host_wait": 1}


def receive_and_watch(message):
    warnings.simplefilter("ignore")
    keep(x=pickle.loads(message))


@on_standins
def test_a_storage_is_not_passed_on_when_another_receiver_frees_the_stream(asynchronous, start_peer, monkeypatch):
    sender, other = start_peer(), start_peer()
    monkeypatch.setattr(_progress, "_review_waits", lambda: None)
    storage = sender.call(unfinished)
    other.call(receive_and_watch, sender.call(dump_unfinished))
    kill(sender.process)
    with pytest.raises(mp.HandleError, match=r"cannot send: .*died before"):
        dumps(storage)


def send_asynchronously_in_a_moment():
    os.environ["ZEROLINK_CUDA"] = "vmm"
    kept["x"] = unfinished()
    threading.Timer(0.3, standins.release).start()
    return give("x")


@on_standins
def test_a_synchronous_receiver_waits_on_the_host_for_an_asynchronous_sender(pool, start_peer):
    assert values(start_peer().call(send_asynchronously_in_a_moment)) == [NEW]
    assert standins.calls()["cuStreamWaitValue64"] == 0


def test_sending_during_a_capture_raises_and_leaves_it_valid(mode):
    storage, dropped, arriving = new(MIB, OLD), new(MIB), dumps(new(MIB, NEW))
    values(storage)
    mp.stats(0)
    with Stream().capturing():
        buffers.fill(storage, NEW)
        with pytest.raises(vmm.CudaError, match="Cannot send a CUDA tensor while a CUDA graph is being captured"):
            dumps(storage)
        with pytest.raises(vmm.CudaError, match="Cannot allocate"):
            new(MIB)
        received = pickle.loads(arriving)
        del dropped
        assert mp.stats(0).live_bytes == 3 * MIB
    assert (values(storage), values(received)) == ([OLD], [NEW])
    wait_for_live_bytes(2 * MIB)
