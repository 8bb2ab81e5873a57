"""Topic: who gets which message, what a dead process leaves, and names."""

import asyncio
import os
import pickle
import random
import threading
import time
from multiprocessing import connection
from queue import Empty

import numpy as np
import pytest
import torch
from support import (
    MIB,
    PATIENCE_S,
    Peer,
    finish,
    kept,
    kill,
    mp,
    start,
    stay,
    values_in,
    wait_for_live_bytes,
    wait_until,
    wait_until_asleep,
)

from zerolink_mp._memory import start_new_family

KILLS = int(os.environ.get("ZEROLINK_TEST_KILLS", "20"))


def publish_all(topic, items):
    for item in items:
        topic.publish(item)


def read_and_report(topic, results):
    with topic.subscribe() as subscription:
        results.put(subscription.get(timeout=PATIENCE_S))


def test_readers_share_one_copy(quick_ctx):
    topic, results = mp.Topic(), quick_ctx.Queue()
    readers = [start(quick_ctx, read_and_report, topic, results) for _ in range(3)]
    topic.publish(weights := torch.zeros(MIB))
    weights.fill_(7)
    assert [values_in(results.get(timeout=PATIENCE_S)) for _ in readers] == [[7]] * 3
    assert mp.stats().peak_bytes < 2 * weights.nbytes
    finish(*readers)


def test_each_reader_gets_its_own_array_and_objects():
    topic = mp.Topic()
    first, second = topic.subscribe(), topic.subscribe()
    topic.publish({"array": np.ones(MIB), "layer": torch.nn.Linear(2, 2)})
    one, other = first.get(), second.get()
    one["array"][:] = 0
    assert other["array"].min() == 1
    assert one["layer"].weight.data_ptr() == other["layer"].weight.data_ptr()


def test_drop_keeps_the_newest_and_counts_the_rest():
    topic = mp.Topic()
    newest, three = topic.subscribe(), topic.subscribe(3)
    assert (newest.empty(), newest.full()) == (True, False)
    publish_all(topic, range(10))
    assert (newest.qsize(), newest.full(), newest.get_nowait(), newest.dropped) == (1, True, 9, 9)
    assert (three.get_many(5), three.dropped) == ([7, 8, 9], 7)
    with pytest.raises(Empty):
        newest.get(timeout=0.01)


def test_late_subscriber_starts_with_the_last_message_of_a_dead_publisher(fork):
    topic = mp.Topic()
    finish(start(fork, lambda: publish_all(topic, [torch.full((MIB,), 1.0), torch.full((MIB,), 2.0)])))
    late = topic.subscribe(4)
    assert ([values_in(each) for each in late.get_many(4)], late.dropped) == ([[2]], 0)
    assert 4 * MIB <= mp.stats().live_bytes < 5 * MIB


@pytest.mark.parametrize("make", [int, np.int64, lambda number: torch.tensor([number, *[0] * 200])[0]])
def test_block_holds_the_publisher_back_and_loses_nothing(fork, make):
    topic = mp.Topic()
    slow, other = topic.subscribe(2, "block"), topic.subscribe(500)
    publisher = start(fork, publish_all, topic, map(make, range(300)))
    wait_until(slow.full)
    wait_until_asleep(publisher.pid)
    assert other.qsize() == 2
    assert [int(slow.get(timeout=PATIENCE_S)) for _ in range(300)] == list(range(300))
    finish(publisher)
    assert (len(other.get_many(500)), slow.dropped) == (300, 0)


def test_closing_frees_the_publisher_though_a_child_has_a_copy(fork):
    topic = mp.Topic()
    with topic.subscribe(1, "block") as subscription:
        publisher = start(fork, publish_all, topic, range(3))
        wait_until(subscription.full)
    finish(publisher)
    subscription.close()
    for call in (subscription.get, subscription.fileno, lambda: asyncio.run(subscription.get_async())):
        with pytest.raises(ValueError, match="closed"):
            call()


def subscribe_and_stay(topic, overflow, ready):
    kept["subscription"] = topic.subscribe(3, overflow)
    ready.set()
    stay()


@pytest.mark.parametrize("overflow", ["drop", "block"])
def test_dead_subscriber_blocks_nobody_and_holds_nothing(fork, overflow):
    topic, ready = mp.Topic(), mp.Event()
    topic.publish(None)
    idle_bytes = mp.stats().live_bytes
    reader = start(fork, subscribe_and_stay, topic, overflow, ready)
    assert ready.wait(PATIENCE_S)
    publish_all(topic, (torch.ones(MIB) for _ in range(2)))
    publisher = start(fork, topic.publish, None)
    wait_until_asleep(publisher.pid) if overflow == "block" else finish(publisher)
    kill(reader)
    finish(publisher)
    wait_for_live_bytes(idle_bytes)


def read_one_and_stay(subscription, results):
    results.put(subscription.get())
    stay()


def test_subscription_passes_to_the_child_that_reads_it_and_lapses_with_it(quick_ctx):
    topic, results = mp.Topic(), quick_ctx.Queue()
    subscription = topic.subscribe(1, "block")
    child = start(quick_ctx, read_one_and_stay, subscription, results)
    topic.publish(0)
    assert results.get(timeout=PATIENCE_S) == 0
    kill(child)
    publish_all(topic, range(1, 6))
    assert (subscription.get_nowait(), subscription.dropped) == (5, 4)


def topic_with_a_dead_reader(fork, depth):
    topic, results = mp.Topic(), mp.Queue()
    topic.publish(0)
    subscription = topic.subscribe(depth, "block")
    child = start(fork, read_one_and_stay, subscription, results)
    assert results.get(timeout=PATIENCE_S) == 0
    kill(child)
    return topic, subscription


def test_deep_subscription_of_a_dead_reader_does_not_fill_up(fork):
    topic, subscription = topic_with_a_dead_reader(fork, 1000)
    publish_all(topic, (torch.full((MIB,), number, dtype=torch.uint8) for number in range(10)))
    assert mp.stats().live_bytes < 2 * MIB
    assert values_in(subscription.get_nowait()) == [9]


def test_asking_shows_what_a_get_would_find_and_makes_nobody_the_reader(fork):
    """A restarted reader may poll with empty(), and a parent may watch qsize()."""
    topic, subscription = topic_with_a_dead_reader(fork, 2)
    for number in range(1, 9):
        topic.publish(number)
        assert not subscription.empty()
    assert (subscription.qsize(), subscription.get_nowait(), subscription.empty()) == (1, 8, True)


def report_views(subscription, results):
    first, second = subscription.get(timeout=PATIENCE_S)
    results.put((first.tolist(), second.tolist(), first.untyped_storage() is second.untyped_storage()))


def test_tensor_in_torchs_shared_memory_reaches_every_reader_as_one_copy(fork):
    topic, results = mp.Topic(), mp.Queue()
    tensor = torch.empty(0).set_(torch.UntypedStorage._new_using_fd_cpu(16)).copy_(torch.arange(4))
    topic.publish((tensor[:3], tensor[1:]))
    finish(*(start(fork, report_views, topic.subscribe(), results) for _ in range(2)))
    assert results.get_many(2) == [([0, 1, 2], [1, 2, 3], True)] * 2
    assert mp.stats().fallback_reasons == {"topic_copied": 1}


def test_subscriptions_that_come_and_go_leave_nothing():
    topic = mp.Topic()
    many = [topic.subscribe() for _ in range(2000)]
    topic.publish(torch.ones(3))
    assert all(values_in(each.get_nowait()) == [1] for each in many)
    del many
    resident_bytes = mp.stats().resident_bytes
    for _ in range(20_000):
        topic.subscribe(1, "block")
    topic.publish(None)
    assert mp.stats().resident_bytes <= resident_bytes


def test_descriptors_and_loops_hear_a_publisher(fork):
    topic = mp.Topic()
    selected, awaited = topic.subscribe(), topic.subscribe()
    assert not connection.wait([selected], 0)

    async def main():
        task = asyncio.create_task(awaited.get_async())
        await asyncio.sleep(0.01)
        finish(start(fork, topic.publish, "news"))
        assert await asyncio.wait_for(task, PATIENCE_S) == "news"
        task = asyncio.create_task(awaited.get_async())
        await asyncio.sleep(0.01)
        awaited.close()
        with pytest.raises(OSError, match="closed"):
            await asyncio.wait_for(task, PATIENCE_S)

    asyncio.run(main())
    assert connection.wait([selected], 0)
    assert (selected.get_nowait(), connection.wait([selected], 0)) == ("news", [])


def test_bad_input_is_refused_and_the_last_message_stays():
    topic = mp.Topic()
    topic.publish("good")
    for call, error, text in [
        (lambda: mp.Topic(b"name"), TypeError, "str"),
        (lambda: topic.subscribe(0), ValueError, "depth"),
        (lambda: topic.subscribe(1.0), TypeError, "integer"),
        (lambda: topic.subscribe(overflow="wait"), ValueError, "overflow"),
        (lambda: topic.publish([torch.ones(3), threading.Lock()]), TypeError, "pickle"),
        (lambda: pickle.dumps(topic), RuntimeError, "inheritance"),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert topic.subscribe().get_nowait() == "good"


def publish_by_name(name, value):
    kept["topic"], kept["own"] = mp.Topic(name), mp.empty(1000).fill_(value)
    kept["topic"].publish({"new": torch.full((1000,), value), "pooled": kept["own"]})


def test_named_topic_outlives_each_program_that_publishes_to_it(fork, name):
    """The first program makes the topic, so the others publish into a dead program's pool."""
    subscriptions = []
    for value in (1.0, 2.0, 3.0):
        with Peer(fork) as program:
            program.call(start_new_family)
            program.call(publish_by_name, name, value)
            subscriptions.append(mp.Topic(name).subscribe())
            kill(program.process)
        for subscription in subscriptions:
            assert [values_in(each) for each in subscription.get_nowait().values()] == [[value], [value]]
    del subscriptions, subscription
    assert mp.Topic(name).subscribe().empty()
    wait_for_live_bytes(0)  # which also leaves the first program's pool


def publish_for_ever(topic):
    for number in range(os.getpid() << 32, 1 << 62):
        topic.publish((number, torch.full((500,), number)))


def read_for_ever(topic):
    while True:
        with topic.subscribe(random.randint(1, 3), random.choice(["drop", "block"])) as subscription:
            if random.random() < 0.3:
                subscription.fileno()
            for _ in range(20):
                number, tensor = subscription.get()
                assert values_in(tensor) == [number]


@pytest.mark.watchdog(90 + KILLS)
def test_storm_of_kills_gives_each_message_to_all_or_to_none(fork):
    topic = mp.Topic()
    first, second, newest = topic.subscribe(10**6), topic.subscribe(10**6), topic.subscribe()
    readers, bell = [start(fork, read_for_ever, topic) for _ in range(2)], newest.fileno()
    for _ in range(KILLS):
        publisher = start(fork, publish_for_ever, topic)
        assert connection.wait([bell], PATIENCE_S)
        kill(readers.pop(0))
        readers.append(start(fork, read_for_ever, topic))
        deadline = time.monotonic() + random.uniform(0, 0.003)
        while time.monotonic() < deadline:
            newest.get_many(1) if newest.qsize() else None
        kill(publisher)
        mp.stats()  # it waits for the lock, and so for the repair of a publish that was half done
        seen = [[], []]
        for numbers, subscription in zip(seen, (first, second), strict=True):
            while not subscription.empty():
                number, tensor = subscription.get(timeout=PATIENCE_S)
                assert values_in(tensor) == [number]
                numbers.append(number)
        assert seen[0] == seen[1] == list(range(publisher.pid << 32, (publisher.pid << 32) + len(seen[0])))
        rang = connection.wait([bell], 0)
        if not newest.empty():
            assert rang
            assert newest.get(timeout=PATIENCE_S)[0] == seen[0][-1]
    kill(*readers)
    assert (first.dropped, second.dropped) == (0, 0)
