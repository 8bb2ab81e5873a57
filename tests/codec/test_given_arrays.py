"""An array that a function has made in the pool, and no longer refers to, is sent with no copy and stays a value."""

import dataclasses
import weakref

import numpy as np
import pytest
from report_support import counter
from support import MIB, finish, mp, start

from zerolink_mp._codec import given_arrays
from zerolink_mp._memory import lib
from zerolink_mp._sharing.allocating import call_in_pool

SHAPE = (512, 512)
kept = []


@dataclasses.dataclass
class Batch:
    images: np.ndarray


class Recycled(Batch):
    def __del__(self):
        kept.append(self.images)


def ramp():
    return np.arange(np.prod(SHAPE), dtype=np.float64).reshape(SHAPE).copy()


def sent(make):
    queue = mp.Queue()
    queue.put(call_in_pool(lambda _: make(), None))
    return queue.get()


def keeping(item, part=lambda item: item):
    kept.append(part(item))
    return item


GIVEN = {
    "alone": (ramp, lambda item: item),
    "nested": (lambda: {"a": [(1, ramp())]}, lambda item: item["a"][0][1]),
    "attribute": (lambda: Batch(ramp()), lambda item: item.images),
    "fortran": (lambda: np.asfortranarray(ramp()), lambda item: item),
    "sole view": (lambda: ramp().reshape(-1), lambda item: item.reshape(SHAPE)),
}
KEPT = {
    "itself": lambda: [keeping(ramp())],
    "its container": lambda: keeping([ramp()]),
    "a view": lambda: [keeping(ramp(), lambda array: array[:])],
    "its base": lambda: [keeping(ramp())[:]],
    "a memoryview": lambda: [keeping(ramp(), memoryview)],
    "a weak reference": lambda: [keeping(ramp(), weakref.ref)],
    "a finalizer": lambda: Recycled(ramp()),
}


@pytest.mark.parametrize(("make", "pick"), GIVEN.values(), ids=GIVEN)
def test_an_array_that_nothing_else_refers_to_is_not_copied(make, pick):
    array = pick(sent(make))
    assert np.array_equal(array, ramp()) and array.flags.writeable and type(array) is np.ndarray
    assert array.strides == pick(make()).strides
    assert counter(lib.ZL_BYTES_NOT_COPIED) == array.nbytes


@pytest.mark.parametrize("make", KEPT.values(), ids=KEPT)
def test_an_array_that_the_sender_can_still_reach_is_copied(make):
    item = sent(make)
    for each in kept:
        if not isinstance(each, weakref.ref):
            np.asarray(each[0] if isinstance(each, list) else each)[...] = -1
    assert np.array_equal(item.images if isinstance(item, Batch) else item[0], ramp())
    assert counter(lib.ZL_BYTES_NOT_COPIED) == 0
    kept.clear()


@pytest.mark.parametrize(
    "make",
    [lambda: ramp()[1:], lambda: ramp()[:, ::2], lambda: ramp().astype("M8[s]"), lambda: ramp().astype(object)],
    ids=["part", "strided", "dates", "objects"],
)
def test_other_arrays_arrive_as_ever(make):
    assert np.array_equal(sent(make), make())


def _write_then_check(array, mine, parents):
    array[0] = -1
    mine.set()
    parents.wait()
    assert np.array_equal(array[1], ramp()[1])


def test_a_forked_child_of_the_receiver_shares_no_writes(fork):
    array, childs, parents = sent(ramp), fork.Event(), fork.Event()
    child = start(fork, _write_then_check, array, childs, parents)
    childs.wait()
    array[1] = -2
    parents.set()
    finish(child)
    assert np.array_equal(array[0], ramp()[0])


def test_a_receiver_that_keeps_every_array_gets_copies_past_a_bound(monkeypatch):
    monkeypatch.setattr(given_arrays, "_MOST_MAPPINGS", 2)
    arrays = [sent(ramp) for _ in range(3)]
    assert all(np.array_equal(array, ramp()) for array in arrays)
    assert mp.stats().fallback_reasons == {"array_not_mapped": 1}


def test_zeros_are_zero_in_a_reused_block_and_a_resize_keeps_the_values():
    def work(_):
        np.ones(MIB)
        zeros, grown = np.zeros(MIB), ramp()
        assert mp.stats().live_bytes >= zeros.nbytes + grown.nbytes
        grown.resize((1024, 512), refcheck=False)
        return not zeros.any() and np.array_equal(grown[:512], ramp())

    assert call_in_pool(work, None)


def test_numpy_has_its_own_allocator_back_after_an_error():
    with pytest.raises(ZeroDivisionError):
        call_in_pool(lambda _: 1 / 0, None)
    with mp.use_pool():
        assert ramp().nbytes > mp.stats().live_bytes == 0
