"""What a program can reach without an underscore is promised for good, so nothing gets there by accident."""

import concurrent.futures
import inspect
import multiprocessing
import multiprocessing.pool
import uuid

import pytest
import torch
import torch.multiprocessing

import zerolink_mp as mp

FORK, STANDARD = mp.get_context("fork"), multiprocessing.get_context("fork")
READING = {"get_many", "get_async", "fileno"}
ON_A_QUEUE = READING | {"put_async", "claim"}
# The standard library and loky read these from a lock's `_semlock`, which for ours is the lock itself.
OF_A_SEMLOCK = {"kind", "maxvalue", "name"}


def names(obj):
    return {name for name in dir(obj) if not name.startswith("_")}


def test_the_package_adds_only_these_names_to_torchs():
    assert {name for name in mp.__all__ if not hasattr(torch.multiprocessing, name)} == {
        *("CachedDataset", "DataLoader", "ProcessPoolExecutor", "Publication", "SharedList", "Stats", "Topic"),
        *("HandleError", "IntegrityError", "LeaseExpiredError", "PoolExhaustedError", "WorkerDiedError"),
        *("empty", "empty_array", "empty_async", "empty_like", "is_pooled", "share", "use_pool"),
        *("attach", "open_queue", "publish", "install", "with_worker_init", "worker_init_fn"),
        *("configure", "empty_cache", "reserve", "stats"),
    }


@pytest.mark.parametrize(
    ("maker", "arguments", "added"),
    [
        ("Queue", (), ON_A_QUEUE),
        ("JoinableQueue", (), ON_A_QUEUE),
        ("SimpleQueue", (), set()),
        *((name, (), OF_A_SEMLOCK) for name in ("Lock", "RLock", "Semaphore", "BoundedSemaphore")),
        ("Event", (), set()),
        ("Condition", (), set()),
        ("Barrier", (2,), set()),
        ("Value", ("i",), set()),
        ("Array", ("i", 2), set()),
        ("get_context", (), set()),
    ],
)
def test_a_channel_has_the_standard_names_and_only_these_more(maker, arguments, added):
    assert names(getattr(FORK, maker)(*arguments)) == names(getattr(STANDARD, maker)(*arguments)) | added


def test_pipes_and_named_queues_add_nothing():
    assert names(FORK.Pipe()[0]) == names(STANDARD.Pipe()[0])
    assert names(mp.open_queue(uuid.uuid4().hex)) == names(FORK.Queue())


def test_process_pools_add_only_the_calls_of_newer_pythons():
    with FORK.Pool(1) as pool:
        assert names(pool) == names(multiprocessing.pool.Pool)
    with mp.ProcessPoolExecutor(1, FORK) as executor:
        assert names(executor) == names(concurrent.futures.ProcessPoolExecutor) | {"terminate_workers", "kill_workers"}


def test_our_own_classes_have_only_these_names():
    topic, queue = mp.Topic(), FORK.Queue()
    queue.put(1)
    assert names(topic) == {"publish", "subscribe"}
    assert names(topic.subscribe()) == READING | {"get", "get_nowait", "qsize", "empty", "full", "close", "dropped"}
    assert names(queue.claim()) == names(mp.use_pool()) == names(mp.empty_array(1).base.base) == set()
    assert names(mp.CachedDataset([1])) == {"dataset", "transform"}
    assert names(mp.WorkerDiedError()) == names(RuntimeError()) | {"pid", "exitcode"}


def test_the_loader_adds_only_retries():
    ours, torchs = mp.DataLoader([1], num_workers=1), torch.utils.data.DataLoader([1], num_workers=1)
    assert names(ours) == names(torchs) | {"retries"}
    assert names(ours.prefetch_factor) == names(torchs.prefetch_factor)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (mp.CachedDataset, "dataset limit * transform name"),
        (
            mp.ProcessPoolExecutor,
            "max_workers mp_context initializer initargs * max_tasks_per_child retries task_timeout",
        ),
        (FORK.Pool, "processes initializer initargs maxtasksperchild * retries"),
        (mp.Topic, "name"),
        (mp.Topic.subscribe, "self depth overflow"),
        (mp.queue.Queue.claim, "self block timeout"),
        (mp.queue.Queue.get_many, "self max_items timeout"),
        (mp.open_queue, "name maxsize"),
        (mp.empty_array, "shape dtype"),
        (mp.install, ""),
    ],
)
def test_calls_take_only_these_arguments(call, expected):
    parameters = inspect.signature(call).parameters.values()
    by_name = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    in_order = [each.name for each in parameters if each.name not in by_name]
    assert in_order + ["*"] * bool(by_name) + by_name == expected.split()


def test_a_lock_shows_the_standard_arguments():
    assert inspect.signature(FORK.Lock().acquire) == inspect.signature(lambda block=True, timeout=None: None)
