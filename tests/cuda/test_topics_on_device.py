"""CUDA tensors through a topic, and through a queue's batch and asyncio calls."""

import asyncio

import buffers
import pytest
import standins
import torch
from buffers import Stream, new, values, wait_for_live_bytes
from cuda_support import on_standins
from support import KIB, MIB, PATIENCE_S, finish, kill, mp, start, stay, wait_until

OLD, NEW = 1, 2


def publish_two(topic):
    for value in (OLD, NEW):
        topic.publish({"weights": new(KIB, value)})


def read_and_stay(topic, results):
    weights = topic.subscribe().get(timeout=PATIENCE_S)["weights"]
    results.put(values(weights))
    stay()


def test_readers_share_the_last_message_of_a_dead_publisher(mode):
    fork, topic, results = mp.get_context("fork"), mp.Topic(), mp.Queue()
    finish(start(fork, publish_two, topic))
    readers = [start(fork, read_and_stay, topic, results) for _ in range(3)]
    assert [results.get(timeout=PATIENCE_S) for _ in readers] == [[NEW]] * 3
    wait_for_live_bytes(KIB)
    kill(*readers)
    topic.publish(None)
    wait_for_live_bytes(0)


def read_behind_the_sender(subscription, results):
    storage = subscription.get(timeout=PATIENCE_S)[0]
    results.put("received")
    results.put(values(storage))


@on_standins
def test_every_reader_comes_after_the_publishers_stream(asynchronous):
    fork, topic, results = mp.get_context("fork"), mp.Topic(), mp.Queue()
    readers = [start(fork, read_behind_the_sender, topic.subscribe(), results) for _ in range(2)]
    storage, side = new(KIB, OLD), Stream()
    with standins.held(side), side:
        buffers.fill(storage, NEW)
        topic.publish([storage])
        wait_until(lambda: results.qsize() == 2)
        assert results.get_many(2) == ["received"] * 2
    assert [results.get(timeout=PATIENCE_S) for _ in readers] == [[NEW]] * 2
    finish(*readers)


@on_standins
@pytest.mark.parametrize("padding", [0, 4 * MIB])
def test_receiver_comes_after_the_stream_of_the_loops_thread(asynchronous, padding):
    fork, queue, results = mp.get_context("fork"), mp.Queue(), mp.Queue()
    reader = start(fork, read_behind_the_sender, queue, results)
    storage, side = new(KIB, OLD), Stream()
    with standins.held(side), side:
        buffers.fill(storage, NEW)
        asyncio.run(queue.put_async([storage, bytes(padding)]))
        assert results.get(timeout=PATIENCE_S) == "received"
    assert (results.get(timeout=PATIENCE_S), mp.stats().fallback_reasons) == ([NEW], {})
    finish(reader)


def report_and_drop(subscription, results):
    results.put(subscription.get(timeout=PATIENCE_S).tolist())


@pytest.mark.tiers("sim", "gpu")
def test_tensor_that_cannot_move_is_published_as_a_copy(mode):
    """Torch's own sharing counts on one reader, so the second might find the memory reused."""
    fork, topic, results = mp.get_context("fork"), mp.Topic(), mp.Queue()
    readers = [start(fork, report_and_drop, topic.subscribe(), results) for _ in range(2)]
    tensor = torch.arange(4).cuda()
    tensor.__dlpack__()
    topic.publish(tensor[1:])
    assert [results.get(timeout=PATIENCE_S) for _ in readers] == [[1, 2, 3]] * 2
    assert (mp.is_pooled(tensor), mp.stats().fallback_reasons["topic_copied"]) == (False, 1)
    finish(*readers)


@pytest.mark.tiers("sim", "gpu")
def test_tensor_that_only_torch_could_share_is_refused(pool, monkeypatch):
    monkeypatch.setenv("ZEROLINK_CUDA", "torch")
    (topic := mp.Topic()).publish("kept")
    with pytest.raises(RuntimeError, match=r"Publish tensor\.cpu\(\)"):
        topic.publish(torch.arange(4).cuda())
    assert topic.subscribe().get_nowait() == "kept"


@pytest.mark.parametrize("padding", [0, 4 * MIB])
def test_event_loop_passes_tensors_beside_small_and_large_bytes(mode, padding):
    queue = mp.Queue()

    async def main():
        for value in range(3):
            await queue.put_async((new(KIB, value), bytes(padding)))
        return [await queue.get_async(), *queue.get_many(2)]

    assert [values(storage) for storage, _ in asyncio.run(main())] == [[0], [1], [2]]
    wait_for_live_bytes(0)
