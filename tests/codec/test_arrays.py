"""An array arrives through our Queue as it does through the standard one, and a large one is copied only once."""

import collections
import copyreg
import dataclasses
import enum
import math
import multiprocessing
import pickle
import tracemalloc
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIB, PATIENCE_S

import zerolink_mp as mp

SIMPLE = ["?", "i1", "u2", "i4", "i8", "q", "f2", "f4", "f8", "g", "c8", "S3", "U2", "M8[s]", "m8[ms]"]
DTYPES = [np.dtype(code).newbyteorder(order) for code in SIMPLE for order in "<>"] + [
    *map(np.dtype, SIMPLE),  # NumPy's own objects, which take a shorter way than equal ones
    np.dtype(object),
    np.dtype([("a", "<i2"), ("b", "<f4")]),
    np.dtype([("a", ">i2"), ("b", "<f4", (2,))]),
    np.dtype([("a", "u1"), ("b", ">f8")], align=True),
    np.dtype("f4", metadata={"unit": "m"}),
]


class Subclass(np.ndarray):
    pass


def unaligned(array):
    if array.dtype.hasobject:
        return array
    shifted = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    shifted[...] = array
    return shifted


LAYOUTS = {
    "C": lambda array: array,
    "owning": np.copy,
    "owning Fortran": lambda array: array.copy("F"),
    "Fortran": np.asfortranarray,
    "permuted": lambda array: np.moveaxis(array, 0, -1),
    "every other": lambda array: array[::2],
    "reversed": lambda array: array[::-1],
    "broadcast": lambda array: np.broadcast_to(array, (2, *array.shape)),
    "unaligned": unaligned,
    "subclass": lambda array: array.view(Subclass),
}


@st.composite
def arrays(draw):
    """The sizes lie around the limits at which NumPy and the pickler change their ways."""
    dtype, inner = draw(st.sampled_from(DTYPES)), draw(st.sampled_from([(), (1,), (5,), (2, 3)]))
    nbytes = draw(st.sampled_from([1000, 1 << 16, 1 << 17, 0]))
    shape = (max(0, nbytes // (dtype.itemsize * math.prod(inner)) + draw(st.integers(-1, 2))), *inner)
    array = LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](
        (np.arange(math.prod(shape)) % 97).astype(dtype).reshape(shape)
    )
    if draw(st.integers(0, 3)) == 3:
        array.flags.writeable = False
    return array


def describe(array):
    flags = [array.flags[name] for name in ("C", "F", "WRITEABLE", "ALIGNED")]
    strides = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    owns_small = array.nbytes <= 1000 and array.flags.owndata
    return type(array), array.dtype, array.dtype.char, array.dtype.metadata, array.shape, strides, flags, owns_small


def test_array_arrives_as_through_the_standard_queue():
    queues = mp.Queue(), multiprocessing.Queue()

    @settings(max_examples=600, derandomize=True, database=None, deadline=None)
    @given(arrays())
    def check(array):
        for queue in queues:
            queue.put(array)
        ours, standard = (queue.get(timeout=PATIENCE_S) for queue in queues)
        assert describe(ours) == describe(standard)
        assert np.array_equal(ours, array)

    check()


@pytest.mark.parametrize("shape", [(1 << 16,), (1, 1 << 16, 1), (2, 3, 20_000)])
def test_new_array_arrives_alone_as_it_does_in_a_list(shape):
    queue = mp.Queue()
    for dtype in DTYPES:
        array = (np.arange(math.prod(shape)) % 97).reshape(shape).astype(dtype)
        queue.put(array)
        queue.put([array])
        alone, (listed,) = queue.get(), queue.get()
        assert describe(alone) == describe(listed) and np.array_equal(alone, array)


@pytest.mark.parametrize("table", [copyreg.dispatch_table, ForkingPickler._extra_reducers], ids=["copyreg", "forking"])
@pytest.mark.parametrize("size", [1, MIB])
def test_programs_own_reducer_for_arrays_is_used(table, size, monkeypatch):
    monkeypatch.setitem(table, np.ndarray, lambda array: (int, (array.size,)))
    queue = mp.Queue()
    queue.put(np.ones(size))
    assert queue.get() == size


@pytest.mark.skipif(pickle.DEFAULT_PROTOCOL >= 5, reason="here the standard queue keeps the byte order too")
def test_large_big_endian_array_can_be_given_to_torch(fork):
    queue = fork.Queue()
    queue.put(np.ones(MIB, ">f4"))
    assert torch.from_numpy(queue.get()).sum() == MIB


@dataclasses.dataclass
class Sample:
    pixels: object


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSample:
    pixels: object


class Split(enum.Enum):
    TRAIN = 1


Pair = collections.namedtuple("Pair", "left right")


def test_ordinary_containers_of_arrays_are_copied_only_into_the_message():
    a, b, c, d, e = (np.full(MIB, number, np.uint8) for number in range(5))
    item = [a, Sample(b), FrozenSample(c), Pair(d, np.float32(1)), collections.OrderedDict(e=e), Split.TRAIN]
    item += [torch.ones(3), Sample, np.ones(3)]
    queue = mp.Queue()
    tracemalloc.start()
    queue.put(item)
    assert tracemalloc.get_traced_memory()[1] < MIB // 2
    tracemalloc.stop()
    assert set(queue.get()[2].pixels) == {2}


class Refills:
    def __init__(self, scratch, value):
        self.scratch, self.value = scratch, value

    def refill(self):
        np.asarray(self.scratch)[...] = self.value
        return Sample, (self.scratch[:] if isinstance(self.scratch, np.ndarray) else self.scratch,)


class ByReduce(Refills):
    __reduce__ = Refills.refill


class ByCopyreg(Refills):
    pass


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("cls", [ByReduce, ByCopyreg])
def test_any_code_of_a_later_object_may_refill_a_buffer(cls, order):
    copyreg.pickle(ByCopyreg, Refills.refill)
    scratch, queue = np.zeros((512, 512), np.uint8, order), mp.Queue()
    queue.put([scratch, *(cls(scratch, value) for value in (1, 2, 3))])
    first, *samples = queue.get()
    assert [set(array.flat) for array in (first, *(sample.pixels for sample in samples))] == [{0}, {1}, {2}, {3}]


def test_attribute_of_a_tensor_may_refill_a_bytearray():
    scratch, tensor, queue = bytearray(MIB), torch.ones(3), mp.Queue()
    tensor.later = ByReduce(scratch, 1)
    queue.put([scratch, tensor])
    assert set(queue.get()[0]) == {0}


@pytest.mark.parametrize("count", [30_000, 20_000_000])
def test_array_over_a_tensor_is_read_before_that_tensor_moves(count):
    queue, tensor = mp.Queue(), torch.ones(count)
    queue.put((np.from_dlpack(tensor), tensor))
    assert queue.get()[0].all()
