"""Kernels racing on streams. Each that matters is queued behind one that only spins.

These are meant for hardware. They run on the stand-ins too, with `kernels` supplying copies and waits in their place.
"""

import multiprocessing
import pickle
import time
import warnings

import kernels
import pytest
import torch
import torch.distributed as dist
from buffers import wait_for_live_bytes
from kernels import ON_HARDWARE, extremes, fill, spin, stalled
from support import MIB, PATIENCE_S, dumps, finish, keep, kept, kill, mp, send_to_self, start, wait_until

from zerolink_mp.cuda import _driver

pytestmark = pytest.mark.tiers("sim", "gpu")

NON_BLOCKING = 1
ROUNDS = 60 if ON_HARDWARE else 10
EXPECTED = [[number, number] for number in range(ROUNDS)]
HOWS = pytest.mark.parametrize("how", ["moved", "born in the pool", "use_pool"])


def make(number, how="born in the pool"):
    if how == "born in the pool":
        tensor = mp.empty(MIB, dtype=torch.int32, device="cuda")
    elif how == "use_pool":
        with mp.cuda.use_pool():
            tensor = torch.empty(MIB, dtype=torch.int32, device="cuda")
    else:
        tensor = torch.empty(MIB, dtype=torch.int32, device="cuda")
    return fill(tensor, number)


def look(tensor):
    return extremes(tensor).tolist()


def test_a_stream_that_does_not_wait_overtakes_a_busy_one():
    """Otherwise the other tests here could not fail."""
    kernels.load()
    tensor, side = make(1, "moved"), torch.cuda.Stream()
    assert look(tensor) == [1, 1]
    with stalled(side):
        with torch.cuda.stream(side):
            fill(tensor, 2)
        assert look(tensor) == [1, 1]
    side.synchronize()
    assert look(tensor) == [2, 2]


def produce(queue, how, slowly):
    with torch.cuda.stream(torch.cuda.Stream()):
        for number in range(ROUNDS):
            tensor = make(-1 if slowly else number, how)
            if slowly:
                spin()
                fill(tensor, number)
            queue.put(tensor)


@HOWS
def test_a_quick_receiver_never_overtakes_a_slow_sender(mode, how):
    queue = mp.Queue(4)
    producer = start(mp.get_context("fork"), produce, queue, how, True)
    with torch.cuda.stream(torch.cuda.Stream()):
        seen = [extremes(queue.get(timeout=PATIENCE_S)) for _ in range(ROUNDS)]
        seen = [pair.tolist() for pair in seen]
    finish(producer)
    assert (seen, mp.stats().fallback_reasons) == (EXPECTED, {})


@HOWS
def test_a_quick_sender_never_overwrites_what_a_slow_receiver_dropped(mode, how):
    """The receiver does not declare its side stream, just as NCCL does not."""
    queue, seen = mp.Queue(2), []
    producer = start(mp.get_context("fork"), produce, queue, how, False)
    side = torch.cuda.Stream()
    for _ in range(ROUNDS):
        tensor = queue.get(timeout=PATIENCE_S)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            spin(0.03)
            seen.append(extremes(tensor))
    side.synchronize()
    finish(producer)
    assert ([pair.tolist() for pair in seen], mp.stats().fallback_reasons) == (EXPECTED, {})


def test_a_process_never_overwrites_what_it_dropped_under_its_own_side_stream(mode):
    side, seen = torch.cuda.Stream(), []
    for number in range(ROUNDS):
        tensor = make(number)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            spin(0.03)
            seen.append(extremes(tensor))
        del tensor
    side.synchronize()
    assert [pair.tolist() for pair in seen] == EXPECTED


def look_into(message):
    return look(pickle.loads(message))


def test_a_first_send_loses_no_write_of_a_side_stream(pool, start_peer):
    peer, side, seen = start_peer(), torch.cuda.Stream(), []
    for number in range(ROUNDS):
        tensor = make(-1, "moved")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            spin()
            fill(tensor, number)
        message = dumps(tensor)
        side.synchronize()
        seen.append(peer.call(look_into, message))
    assert seen == EXPECTED


@pytest.fixture
def pass_to_self(monkeypatch):
    """Sends one tensor into another through NCCL, which on one GPU allows only a rank that sends to itself."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    if not ON_HARDWARE:
        import torch.testing._internal.distributed.fake_pg  # noqa: F401  # a backend that takes the calls and is idle
    dist.init_process_group("nccl" if ON_HARDWARE else "fake", store=dist.HashStore(), rank=0, world_size=1)

    def exchange(target, source):
        requests = dist.batch_isend_irecv([dist.P2POp(dist.isend, source, 0), dist.P2POp(dist.irecv, target, 0)])
        for request in requests:
            request.wait()  # makes the current stream wait, and not the host
        if not ON_HARDWARE:
            target.copy_(source)

    yield exchange
    dist.destroy_process_group()


def test_a_tensor_that_is_dropped_is_not_reused_before_nccl_has_sent_it(mode, pass_to_self):
    kernels.load()
    arrived, side = make(0, "moved"), torch.cuda.Stream()
    pass_to_self(arrived, make(0, "moved"))
    tensor = make(1)
    torch.cuda.synchronize()
    with stalled(side):
        with torch.cuda.stream(side):
            pass_to_self(arrived, tensor)
        del tensor
        for _ in range(4):
            time.sleep(0.02)
            kept.setdefault("refills", []).append(look(make(2)))
    side.synchronize()
    assert (look(arrived), kept["refills"]) == ([1, 1], [[2, 2]] * 4)


def look_at_the_next():
    return look(kept["queue"].get(timeout=PATIENCE_S))


@pytest.mark.parametrize("case", ["with a slab", "first use", "new slab", "standard queue"])
def test_a_send_does_not_wait_for_another_streams_kernel(mode, start_peer, case):
    """That kernel stands for a posted irecv, whose peer waits for this very message.

    CUDA allows the calls that map memory to wait for the GPU. The cases show whether a driver's do.
    """
    keep(queue=multiprocessing.Queue() if case == "standard queue" else mp.Queue())
    peer = start_peer()
    peer.call(kernels.load)
    kernels.load()
    if case != "first use":
        keep(earlier=send_to_self(make(0, "moved")))
    tensor = make(1, "moved")
    with stalled(torch.cuda.Stream()):
        if case == "new slab":
            tensor = fill(mp.empty(20 * MIB, dtype=torch.int32, device="cuda")[:MIB], 1)
        kept["queue"].put(tensor)
        assert peer.call(look_at_the_next) == [1, 1]


@pytest.mark.parametrize("release", ["background", "calls"])
def test_a_drop_leaves_another_librarys_capture_valid_or_names_the_setting_that_would(pool, monkeypatch, release):
    """The other library is the driver itself here, so torch knows nothing of the capture."""
    monkeypatch.setenv("ZEROLINK_CUDA_RELEASE", release)
    tensor, stream = make(1), _driver.call_in(0, "cuStreamCreate", NON_BLOCKING)
    torch.cuda.synchronize()
    with warnings.catch_warnings(record=True) as caught, _driver.context(0):
        warnings.simplefilter("always")
        _driver.call("cuStreamBeginCapture", stream, _driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        del tensor
        time.sleep(0.5)  # the background thread has several turns
        if status := _driver.api().cuStreamEndCapture(stream)[0]:
            assert (release, status.name) == ("background", "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
            wait_until(lambda: any("ZEROLINK_CUDA_RELEASE=calls" in str(each.message) for each in caught), 15)
    wait_for_live_bytes(0)
    assert look(make(2)) == [2, 2]


def dump_behind_a_kernel(stall):
    kernels.load()
    send_to_self(tensor := make(1))
    torch.cuda.synchronize()
    kernels.stall() if stall else spin(0.3)
    return dumps(fill(tensor, 2))


def test_a_tensor_is_complete_although_its_sender_is_killed_at_once(pool, start_peer):
    peer = start_peer()
    message = peer.call(dump_behind_a_kernel, False)
    kill(peer.process)
    assert look(pickle.loads(message)) == [2, 2]
    wait_for_live_bytes(0)


def test_a_stream_that_waits_for_a_sender_killed_in_mid_kernel_is_freed(asynchronous, start_peer):
    peer = start_peer()
    kernels.load()
    keep(earlier=peer.call(make, 0))
    tensor = pickle.loads(peer.call(dump_behind_a_kernel, True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kill(peer.process)
        assert look(tensor) == [1, 1]
        wait_until(lambda: any("contents are incomplete" in str(each.message) for each in caught))


def write_late(tensor):
    kernels.load()
    spin(0.5)
    fill(tensor, 9)


def test_a_killed_receivers_kernel_never_writes_to_the_next_tensor(mode, start_peer):
    peer = start_peer()
    peer.call(write_late, make(1))
    kill(peer.process)
    wait_for_live_bytes(0)
    refills = [make(2) for _ in range(16)]  # a whole slab
    time.sleep(0.6)
    assert [look(tensor) for tensor in refills] == [[2, 2]] * 16


def test_workers_never_overwrite_a_batch_that_a_prefetcher_is_copying(pool):
    mp.configure(pin=True)
    data = [torch.full((MIB // 4,), number, dtype=torch.int32) for number in range(ROUNDS)]
    side, seen = torch.cuda.Stream(), []
    for batch in torch.utils.data.DataLoader(data, num_workers=2, pin_memory=True, multiprocessing_context="fork"):
        assert mp.is_pooled(batch) and batch.is_pinned()
        with torch.cuda.stream(side):
            spin()
            seen.append(extremes(batch.cuda(non_blocking=True)))
    side.synchronize()
    assert [pair.tolist() for pair in seen] == EXPECTED


def test_a_graph_of_kernels_writes_a_shared_output(mode, start_peer):
    peer, graph = start_peer(), torch.cuda.CUDAGraph()
    kernels.load()
    source, target = make(0), make(0)
    with torch.cuda.graph(graph):
        spin()
        kernels.copy(target, source)
    for number in range(5):
        fill(source, number)
        graph.replay()
        assert peer.call(look, target) == [number, number]


def apply(model, batch):
    """On the stand-ins the weights come back to the host for the arithmetic."""
    where = "cuda" if ON_HARDWARE else "cpu"
    return model.to(where)(batch.to(where)).detach().cpu()


def test_a_receiver_computes_with_a_model_whose_sender_was_killed(pool, start_peer):
    torch.set_num_threads(1)
    peer, batch = start_peer(), torch.randn(8, 256)
    original = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 16))
    expected = original(batch).detach()
    model = peer.call(torch.nn.Module.cuda, original)
    kill(peer.process)
    assert all(weight.is_cuda and mp.is_pooled(weight) for weight in model.parameters())
    assert torch.allclose(apply(model, batch), expected, atol=1e-3)
