"""`get_async()` and `put_async()`."""

import asyncio
import gc
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from support import MIB, PATIENCE_S, die, finish, kill, mp, run_script, start, stay, values_in

from zerolink_mp._base.extension import native
from zerolink_mp._channels import loops
from zerolink_mp._channels.queues import Queue
from zerolink_mp._codec import out_of_band


@pytest.fixture(params=["pipe", "fifo"])
def make_queue(request):
    return mp.Queue if request.param == "pipe" else lambda maxsize=0: Queue._over(native.new_queue(maxsize or None))


@pytest.fixture(autouse=True)
def only_bells_wake(monkeypatch):
    """A waiter's occasional look would hide a bell that has failed."""
    monkeypatch.setattr(loops, "_FIRST_RECLAIM_SECONDS", 10 * PATIENCE_S)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE_S))


async def let_others_run():
    for _ in range(10):
        await asyncio.sleep(0)


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_many_waiters_share_no_thread_and_are_served_in_order(fork, make_queue):
    queue, go = make_queue(), mp.Event()
    child = start(fork, lambda: (go.wait(), [queue.put(number) for number in range(300)]))

    async def main():
        waiters = [asyncio.create_task(queue.get_async()) for _ in range(300)]
        await let_others_run()
        assert threading.active_count() == 1
        go.set()
        return await asyncio.gather(*waiters)

    assert run(main()) == list(range(300))
    finish(child)


def test_puts_wait_for_room_in_order(fork, make_queue):
    queue, answer = make_queue(2), mp.Queue()
    child = start(fork, lambda: answer.put([queue.get() for _ in range(200)]))

    async def main():
        await asyncio.gather(*map(queue.put_async, range(200)))
        return await answer.get_async()

    assert run(main()) == list(range(200))
    finish(child)


def test_waiting_does_not_poll(make_queue):
    empty, full = make_queue(), make_queue(1)
    full.put("first")

    async def main():
        tasks = [asyncio.create_task(call) for call in (empty.get_async(), full.put_async("second"))]
        await let_others_run()
        loop = asyncio.get_running_loop()
        assert all(timer.when() > loop.time() + PATIENCE_S for timer in loop._scheduled)
        assert not loop._selector.select(0)
        empty.put("news")
        assert full.get() == "first"
        assert await asyncio.gather(*tasks) == ["news", None]

    asyncio.run(main())
    assert full.get_nowait() == "second"


@pytest.mark.parametrize("call", ["get", "put"])
def test_task_whose_queue_is_always_ready_lets_others_run(call):
    queue = mp.Queue()

    async def work():
        while True:
            if call == "get":
                queue.put(0)
                await queue.get_async()
            else:
                await queue.put_async(0)
                queue.get()

    async def main():
        task = asyncio.create_task(work())
        await let_others_run()
        await cancel(task)

    run(main())


LARGE = {
    "tensor": lambda: torch.arange(MIB),
    "from numpy": lambda: torch.from_numpy(np.arange(MIB)),
    "array": lambda: np.arange(MIB).reshape(1024, -1),
    "read-only array": lambda: np.frombuffer(np.arange(MIB).tobytes(), np.int64),
    "strided array": lambda: np.arange(2 * MIB)[::2],
    "bytes": lambda: random.Random(0).randbytes(4 * MIB),
    "bytearray": lambda: bytearray(random.Random(0).randbytes(4 * MIB)),
    "text": lambda: "é" * (2 * MIB),
}


@pytest.mark.parametrize("kind", LARGE)
def test_large_item_arrives_whole_and_the_loop_runs_meanwhile(kind):
    queue, expected = mp.Queue(), LARGE[kind]()

    async def main():
        for item in (LARGE[kind](), [1, twice := LARGE[kind](), "x", twice]):
            sending = asyncio.create_task(queue.put_async(item))
            await asyncio.sleep(0)
            assert not sending.done()
            await sending
        return await queue.get_async(), await queue.get_async()

    alone, (one, first, x, second) = run(main())
    assert (one, x, first is second) == (1, "x", True)
    for item in (alone, first):
        assert type(item) is type(expected)
        assert np.array_equal(item, expected) if hasattr(item, "shape") else item == expected


@pytest.mark.parametrize("part", [lambda tensor: tensor, torch.Tensor.untyped_storage], ids=["tensor", "storage"])
def test_tensor_is_the_same_memory_after_a_large_put(part):
    queue, tensor = mp.Queue(), torch.zeros(4 * MIB, dtype=torch.uint8)
    assert not loops._is_quick(part(tensor), queue._channel.lease.pool)
    run(queue.put_async(part(tensor)))
    assert loops._is_quick(part(tensor), queue._channel.lease.pool)
    queue.get().fill_(3)
    assert values_in(tensor) == [3]


def test_tensor_can_be_read_while_it_moves():
    queue = mp.Queue()

    async def main():
        for _ in range(5):
            sending = asyncio.create_task(queue.put_async(tensor := torch.ones(10 * MIB)))
            while not sending.done():
                assert tensor.min() == 1
                await asyncio.sleep(0)
            queue.get()

    run(main())


def test_get_that_is_cancelled_in_its_copy_gives_the_item_back(monkeypatch):
    queue, copying, may_end, prepare = mp.Queue(), threading.Event(), threading.Event(), out_of_band.prepare
    monkeypatch.setattr(out_of_band, "prepare", lambda block: (copying.set(), may_end.wait(), prepare(block))[2])
    queue.put(np.ones(MIB))
    queue.put("next")

    async def main():
        task = asyncio.create_task(queue.get_async())
        await asyncio.to_thread(copying.wait)
        task.cancel()
        may_end.set()
        await cancel(task)
        return await queue.get_async(), await queue.get_async()

    array, text = run(main())
    assert (array.sum(), text, queue.qsize()) == (MIB, "next", 0)


@pytest.mark.parametrize(("size", "count"), [(1, 400), (MIB // 4, 40)])
def test_cancelling_at_random_loses_and_doubles_nothing(make_queue, size, count):
    queue, received = make_queue(2), []

    async def insist(call):
        while True:
            task = asyncio.create_task(call())
            await asyncio.sleep(random.choice([0, 0, 0.0005, 0.005]))
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()

    async def send():
        for number in range(count):
            await insist(lambda number=number: queue.put_async(np.full(size, number)))

    async def take():
        while len(received) < count:
            received.append(int((await insist(queue.get_async))[-1]))

    async def main():
        await asyncio.gather(send(), take())

    run(main())
    assert (received, queue.qsize()) == (list(range(count)), 0)


@pytest.mark.parametrize("padding", [0, 4 * MIB])
def test_item_that_cannot_be_pickled_raises_and_keeps_nothing(padding):
    queue = mp.Queue()
    with pytest.raises(TypeError, match="pickle"):
        run(queue.put_async([torch.ones(3), bytes(padding), threading.Lock()]))
    assert queue.qsize() == 0


def test_waiter_gets_end_of_file(fork):
    queue = mp.Queue()
    writer = start(fork, stay)
    queue._writer.close()

    async def main():
        task = asyncio.create_task(queue.get_async())
        await let_others_run()
        kill(writer)
        await task

    with pytest.raises(EOFError):
        run(main())


def test_waiter_gets_the_item_that_a_dead_reader_had_claimed(fork):
    queue, claimed, go = mp.Queue(), mp.Event(), mp.Event()
    queue.put("job")
    child = start(fork, lambda: (queue.claim(), claimed.set(), go.wait(), die()))

    async def main():
        claimed.wait()
        task = asyncio.create_task(queue.get_async())
        await let_others_run()
        go.set()
        return await task

    assert run(main()) == "job"
    finish(child, exitcode=-9)


def test_waiter_gets_the_item_of_a_first_claim_that_it_slept_through(fork, monkeypatch):
    monkeypatch.setattr(loops, "_FIRST_RECLAIM_SECONDS", 0.05)
    queue = mp.Queue()

    async def main():
        task = asyncio.create_task(queue.get_async())
        await let_others_run()
        finish(start(fork, lambda: (queue.put("job"), queue.claim(), die())), exitcode=-9)
        return await task

    assert run(main()) == "job"


def test_put_that_waits_while_its_queue_is_closed_raises():
    queue = mp.Queue(1)
    queue.put("first")

    async def main():
        task = asyncio.create_task(queue.put_async("second"))
        await let_others_run()
        queue.close()
        assert queue._reader.recv() == "first"
        with pytest.raises(OSError, match="closed"):
            await task

    run(main())


def test_task_that_is_left_in_a_closed_loop_keeps_nothing():
    subscription, loop = mp.Topic().subscribe(1, "block"), asyncio.new_event_loop()
    task, reference = loop.create_task(subscription.get_async()), weakref.ref(subscription)
    loop.run_until_complete(let_others_run())
    loop.close()
    del task, subscription
    gc.collect()
    assert reference() is None


def test_cancelled_get_does_not_bring_back_a_message_that_was_due_to_be_dropped(monkeypatch):
    topic, copying, may_end, prepare = mp.Topic(), threading.Event(), threading.Event(), out_of_band.prepare
    monkeypatch.setattr(out_of_band, "prepare", lambda block: (copying.set(), may_end.wait(), prepare(block))[2])
    newest = topic.subscribe()
    topic.publish(np.ones(MIB))

    async def main():
        task = asyncio.create_task(newest.get_async())
        await asyncio.to_thread(copying.wait)
        topic.publish("newer")
        task.cancel()
        may_end.set()
        await cancel(task)

    run(main())
    assert (newest.qsize(), [type(each) for each in newest.get_many(2)], newest.dropped) == (1, [str], 1)


def test_large_attribute_of_a_tensor_arrives():
    queue, tensor = mp.Queue(), torch.ones(3)
    tensor.extra = np.arange(MIB)
    run(queue.put_async((tensor, bytes(2 * MIB))))
    received, padding = run(queue.get_async())
    assert (np.array_equal(received.extra, tensor.extra), padding) == (True, bytes(2 * MIB))


def test_waiter_follows_a_queue_that_is_sent_meanwhile():
    queue = mp.Queue()

    async def main():
        task = asyncio.create_task(queue.get_async())
        await let_others_run()
        queue._note_sent()
        await let_others_run()
        assert not asyncio.get_running_loop()._selector.select(0)
        Queue._over(queue._channel.lease).put("from afar")
        return await task

    assert run(main()) == "from afar"


def test_with_the_pool_off_each_call_works_or_says_why_not():
    source = """
        import asyncio
        from multiprocessing import connection
        import zerolink_mp as mp

        queue = mp.Queue()
        queue.put(1)
        print(connection.wait([queue]) == [queue], queue.get_many(3))
        for call in (mp.Topic, lambda: asyncio.run(queue.get_async()), lambda: asyncio.run(queue.put_async(1))):
            try:
                call()
            except RuntimeError as error:
                print("ZEROLINK_DISABLE" in str(error))
    """
    assert run_script(source, env={"ZEROLINK_DISABLE": "1"}).split() == ["True", "[1]", "True", "True", "True"]
