"""Value, Array, RawValue and RawArray."""

import ctypes
import gc

import numpy as np
import pytest
import torch
from support import MIB, finish, send_to_self, start

import zerolink_mp as mp
from zerolink_mp import _memory


class Point(ctypes.Structure):
    _fields_ = (("x", ctypes.c_int), ("y", ctypes.c_double))


def change(point, points, array, raw, empty):
    point.x += 1
    points[1].y = 2.5
    np.frombuffer(array.get_obj())[:] += 1
    raw.value = "z"
    assert len(empty) == 0


def test_structures_arrays_and_their_numpy_views_are_shared(quick_ctx):
    point, points = quick_ctx.Value(Point, 1, 2.0), quick_ctx.RawArray(Point, [(1, 1), (2, 2)])
    array, raw = quick_ctx.Array("d", range(5000)), quick_ctx.RawValue("u", "a")
    finish(start(quick_ctx, change, point, points, array, raw, quick_ctx.Array("i", 0)))
    assert (point.x, point.y, points[0].y, points[1].y, raw.value) == (2, 2.0, 1.0, 2.5, "z")
    assert array[:] == list(range(1, 5001))


@pytest.mark.parametrize("length", [3, MIB])
def test_a_new_array_is_zero_in_memory_that_was_used(length):
    for _ in range(3):
        view = np.frombuffer(mp.RawArray("B", length), np.uint8)
        assert not view.any()
        view[:] = 255
        del view
        gc.collect()


@pytest.mark.parametrize(
    "view_of",
    [
        lambda array: array.get_obj(),
        lambda array: np.frombuffer(array.get_obj(), np.int32),
        lambda array: torch.frombuffer(array.get_obj(), dtype=torch.int32),
        lambda array: (ctypes.c_int * 4).from_buffer(array.get_obj()),
    ],
    ids=["ctypes", "numpy", "torch", "from_buffer"],
)
def test_a_view_outlives_its_array(view_of):
    view = view_of(mp.Array("i", [1, 2, 3, 4]))
    gc.collect()
    successors = [mp.Array("i", [9] * 4) for _ in range(10)]
    mp.empty_cache()
    assert list(view) == [1, 2, 3, 4] != successors[0][:]


def test_a_tensor_over_an_array_can_be_sent():
    array = mp.RawArray("f", [1, 2, 3])
    assert send_to_self(torch.frombuffer(array, dtype=torch.float32)).tolist() == array[:] == [1, 2, 3]


def test_the_memory_comes_back():
    array = mp.Array("B", MIB)
    assert _memory.home().figures().used_bytes >= MIB
    del array
    gc.collect()
    assert _memory.home().figures().used_bytes < MIB


def test_the_lock_argument_is_the_standard_one():
    lock = mp.Lock()
    assert mp.Value("i", lock=lock).get_lock() is lock
    assert type(mp.Value("i", lock=None).get_lock()) is type(mp.RLock())
    assert type(mp.Array("i", 2, lock=False)) is ctypes.c_int * 2
    with pytest.raises(AttributeError, match="has no method 'acquire'"):
        mp.Value("i", lock="yes")
