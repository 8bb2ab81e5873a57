"""Real kernels racing on real streams. Each kernel that matters is queued behind one that only spins."""

import pytest
import torch
from support import MIB, finish, mp, start

pytestmark = pytest.mark.tiers("gpu")

ROUNDS = 60
SPIN_CYCLES = 20_000_000  # about 10 ms


def spin():
    torch.cuda._sleep(SPIN_CYCLES)


def make(number, how):
    if how == "born in the pool":
        tensor = mp.empty(MIB, dtype=torch.int32, device="cuda")
    elif how == "use_pool":
        with mp.cuda.use_pool():
            tensor = torch.empty(MIB, dtype=torch.int32, device="cuda")
    else:
        tensor = torch.empty(MIB, dtype=torch.int32, device="cuda")
    return tensor.fill_(number)


def produce(queue, how, slowly):
    with torch.cuda.stream(torch.cuda.Stream()):
        for number in range(ROUNDS):
            tensor = make(-1 if slowly else number, how)
            if slowly:
                spin()
                tensor.fill_(number)
            queue.put(tensor)


def extremes(tensor):
    return torch.stack(tensor.aminmax())


HOWS = pytest.mark.parametrize("how", ["moved", "born in the pool", "use_pool"])
EXPECTED = [[number, number] for number in range(ROUNDS)]


@HOWS
def test_a_quick_receiver_never_overtakes_a_slow_sender(mode, how):
    queue = mp.Queue(4)
    producer = start(mp.get_context("fork"), produce, queue, how, True)
    with torch.cuda.stream(torch.cuda.Stream()):
        seen = torch.stack([extremes(queue.get()) for _ in range(ROUNDS)]).tolist()
    finish(producer)
    assert (seen, mp.stats().fallbacks) == (EXPECTED, 0)


@HOWS
def test_a_quick_sender_never_overwrites_what_a_slow_receiver_dropped(mode, how):
    queue, seen = mp.Queue(2), []
    producer = start(mp.get_context("fork"), produce, queue, how, False)
    side = torch.cuda.Stream()
    for _ in range(ROUNDS):
        tensor = queue.get()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            spin()
            seen.append(extremes(tensor))
        mp.cuda.record_stream(tensor, side)
    side.synchronize()
    finish(producer)
    assert (torch.stack(seen).tolist(), mp.stats().fallbacks) == (EXPECTED, 0)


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
    assert torch.stack(seen).tolist() == EXPECTED


def total(tensor):
    return tensor.sum().item()


def test_a_graph_of_kernels_writes_a_shared_output(mode, start_peer):
    peer, graph = start_peer(), torch.cuda.CUDAGraph()
    source, target = mp.empty(1000, device="cuda").zero_(), mp.empty(1000, device="cuda")
    torch.mul(source, 2, out=target)
    with torch.cuda.graph(graph):
        spin()
        torch.mul(source, 2, out=target)
    for number in range(5):
        source.fill_(number)
        graph.replay()
        assert peer.call(total, target) == 2000 * number


def test_a_block_waits_for_a_stream_that_nobody_declared(mode):
    side, seen = torch.cuda.Stream(), []
    for number in range(ROUNDS):
        tensor = make(number, "born in the pool")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            spin()
            seen.append(extremes(tensor))
        del tensor
    side.synchronize()
    assert torch.stack(seen).tolist() == EXPECTED


def test_a_first_send_loses_no_write_of_a_side_stream(pool):
    side, queue, seen = torch.cuda.Stream(), mp.Queue(), []
    for number in range(ROUNDS):
        tensor = make(-1, "moved")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            spin()
            tensor.fill_(number)
        queue.put(tensor)
        side.synchronize()
        seen.append(extremes(queue.get()))
    assert torch.stack(seen).tolist() == EXPECTED
