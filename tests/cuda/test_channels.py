"""CUDA tensors through the package's own pipes, process pools and executors."""

import multiprocessing.reduction

import buffers
import pytest
import standins
import torch
from buffers import Stream, new, values, wait_for_live_bytes
from cuda_support import on_standins
from support import KIB, MIB, PATIENCE_S, finish, mp, start, wait_until

from zerolink_mp.cuda import _fences, _streams

OLD, NEW = 1, 2


def send_and_end(send, padding):
    send({"storages": [new(KIB, number) for number in range(3)], "padding": padding})


@pytest.mark.parametrize("padding", [b"", bytes(MIB)], ids=["small", "large"])
@pytest.mark.parametrize("kind", ["Pipe", "SimpleQueue"])
def test_an_item_outlives_its_sender_and_an_unread_one_ends_with_its_channel(mode, kind, padding):
    reader, writer = mp.Pipe() if kind == "Pipe" else [mp.SimpleQueue()] * 2
    send, receive = (writer.send, reader.recv) if kind == "Pipe" else (writer.put, reader.get)
    for _ in range(2):
        finish(start(mp.get_context("fork"), send_and_end, send, padding))
    assert [values(storage) for storage in receive()["storages"]] == [[0], [1], [2]]
    wait_for_live_bytes(3 * KIB)
    reader.close()
    writer.close()
    wait_for_live_bytes(0)


def copy_of(storage):
    buffers.copy(copy := new(storage.nbytes()), storage)
    return copy


@pytest.mark.parametrize("kind", ["Pool", "executor"])
def test_tasks_and_results_pass_and_all_their_memory_comes_back(mode, kind):
    context = mp.get_context("fork")
    with context.Pool(1) if kind == "Pool" else mp.ProcessPoolExecutor(1, context) as workers:
        list(workers.map(abs, [0]))  # so that the worker is forked before CUDA starts
        results = list(workers.map(copy_of, [new(KIB, number) for number in range(5)]))
        assert [values(result) for result in results] == [[number] for number in range(5)]
        wait_for_live_bytes(5 * KIB)
    assert values(results[-1]) == [4]
    del results
    wait_for_live_bytes(0)
    assert not set(mp.stats().fallback_reasons) - {"cuda_host_wait"}


@on_standins
@pytest.mark.parametrize("pickler", ["standard", "changed by a library"])
def test_a_task_comes_after_the_callers_stream(mode, monkeypatch, pickler):
    monkeypatch.setattr(_fences, "_PATIENCE_SECONDS", PATIENCE_S)
    with mp.get_context("fork").Pool(1) as workers:
        if pickler != "standard":
            cls = multiprocessing.reduction.ForkingPickler
            monkeypatch.setattr(cls, "__init__", lambda *arguments, init=cls.__init__: init(*arguments))
        storage, side = new(KIB, OLD), Stream()
        with standins.held(side), side:
            buffers.fill(storage, NEW)
            asked, result = standins.calls()["cuEventQuery"], workers.apply_async(values, (storage,))
            wait_until(lambda: result.ready() or standins.calls()["cuEventQuery"] > asked + 10)
        assert result.get(PATIENCE_S) == [NEW]


def on_the_second_gpu(_):
    return mp.empty(4, device=1)


@pytest.mark.tiers("sim")
def test_a_pools_threads_make_no_context_on_a_gpu_that_the_program_does_not_use(mode):
    with mp.get_context("fork").Pool(1) as workers:
        workers.apply(on_the_second_gpu, (None,))
        wait_for_live_bytes(0, device=1)
        workers.apply(on_the_second_gpu, (torch.empty(4, device=1),))
        assert (_streams.active_ordinals(), workers.apply(_streams.active_ordinals)) == ([1], [1])
