"""An array from `empty_array`, and each of its views, is sent as the same memory. Every other array is a copy."""

import copy
import multiprocessing
import pickle
import sys

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from support import MIB, PATIENCE_S, finish, run_script, send_to_self, start, wait_for_live_bytes

import zerolink_mp as mp


def through(put, get, item):
    put(item)
    return get()


def by_queue(queue, item):
    return through(queue.put, queue.get, item)


def by_pipe(ends, item):
    return through(ends[1].send, ends[0].recv, item)


WAYS = {
    "Queue": lambda item: by_queue(mp.Queue(), item),
    "SimpleQueue": lambda item: by_queue(mp.SimpleQueue(), item),
    "Pipe": lambda item: by_pipe(mp.Pipe(), item),
    "standard Pipe": lambda item: by_pipe(multiprocessing.Pipe(), item),
}


def numbers():
    array = mp.empty_array((6, 40))
    array.flat = np.arange(array.size)
    return array


def traits(array):
    return type(array), array.dtype, array.shape, array.strides, array.flags.writeable, array.ctypes.data


@pytest.mark.parametrize("way", WAYS)
def test_every_view_arrives_as_the_same_memory(way):
    array = numbers()
    views = [array, array.T, array[::-2, 3:], array[2, 3, ...], array.view(">i2"), array.view("i4,f4")["f1"]]
    views += [array.view("M8[s]"), np.broadcast_to(array[0], (3, 40)), sliding_window_view(array[1], 3)]
    views += [np.asarray(memoryview(array[1])), array.diagonal(), array.reshape(-1), array.view(np.recarray)]
    views += [array.view([("row", "f8", 40)])[1, 0]["row"]]
    arrived = WAYS[way](views)
    assert list(map(traits, arrived)) == list(map(traits, views))
    assert traits(WAYS[way](arrived[0][1:])) == traits(array[1:])
    assert mp.stats().live_bytes == array.nbytes


@pytest.mark.parametrize("way", WAYS)
def test_whatever_is_derived_by_copying_is_an_ordinary_array(way):
    array = numbers()
    derived = [array.copy(), array + 1, array[[0, 1]], array.astype("f4"), array.T.reshape(-1), array[:0]]
    derived += [copy.deepcopy(array), pickle.loads(pickle.dumps(array)), mp.empty(200).zero_().numpy()]
    for sent, arrived in zip(derived, WAYS[way](derived), strict=True):
        assert type(sent) is np.ndarray and np.array_equal(sent, arrived) and arrived.flags.writeable
        assert not np.shares_memory(sent, arrived)


def fill_and_answer(view, queue):
    view[:] = 7
    (made := mp.empty_array(3))[:] = 8
    queue.put(made)


def test_another_process_writes_to_it_and_can_leave_one_behind(quick_ctx):
    array, queue = numbers(), quick_ctx.Queue()
    finish(start(quick_ctx, fill_and_answer, array[1], queue))
    assert (array[:3, 0].tolist(), queue.get(timeout=PATIENCE_S).tolist()) == ([0, 7, 80], [8] * 3)


def fill(row):
    row[:] = 7
    return row


def test_workers_of_a_pool_fill_it_in_place(fork):
    array = numbers()
    with fork.Pool(2) as pool:
        assert list(map(traits, pool.map(fill, array[1:]))) == list(map(traits, array[1:]))
    assert array[:, 0].tolist() == [0] + [7] * 5


def test_what_is_published_or_listed_is_a_snapshot():
    array = numbers()
    listed = mp.SharedList([array.T])
    with mp.publish("numbers", {"array": array}):
        array[:] = -1
        assert np.array_equal(mp.attach("numbers")["array"], numbers()) and np.array_equal(listed[0], numbers().T)


class Digits(bytearray):
    base = property(lambda self: self)


def test_base_of_a_foreign_buffer_is_not_followed():
    mp.empty_array(1)
    sent = [np.ndarray(MIB, np.uint8, Digits(MIB)), torch.ones(3)]
    assert not by_queue(mp.Queue(), sent)[0].any()


def test_the_last_view_keeps_the_block():
    view = send_to_self(mp.empty_array(MIB, np.uint8)[5:9])
    assert mp.stats().live_bytes == MIB
    del view
    wait_for_live_bytes(0)


def test_other_arrays_still_take_the_short_way_afterwards():
    mp.empty_array(1)
    assert not by_queue(mp.Queue(), np.ones(MIB)).flags.owndata  # it is over the one copy that unpickling makes
    assert by_queue(mp.Queue(), np.ones(3)).flags.owndata == pickle.loads(pickle.dumps(np.ones(3))).flags.owndata


@pytest.mark.parametrize("shape", [3, np.int8(3), (), [2, 3], (2, 0), np.array([1, 2])], ids=repr)
def test_shapes_and_dtypes_mean_what_they_do_to_numpy(shape):
    for dtype in float, None, "S", "U3", "(2,)f4", "i1,f8", ">u2", bool, []:
        assert traits(mp.empty_array(shape, dtype))[:-1] == traits(np.empty(shape, dtype))[:-1]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((3, object), TypeError, "cannot share the dtype object"),
        ((3, "i4,O"), TypeError, "cannot share the dtype"),
        ((3, "no such type"), TypeError, "not understood"),
        ((-1,), ValueError, "as its shape, not -1"),
        (((2, 1.5),), TypeError, r"as its shape, not \(2, 1.5\)"),
        (("3",), TypeError, "as its shape"),
        ((None,), TypeError, "as its shape"),
        (((2**40, 2**40),), ValueError, "shape"),
        ((2**50,), mp.PoolExhaustedError, "cannot allocate"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, error, words):
    with pytest.raises(error, match=words):
        mp.empty_array(*arguments)


def test_without_numpy_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", None)
    with pytest.raises(ImportError, match="pip install numpy"):
        mp.empty_array(3)


def test_with_the_pool_off_it_says_so():
    program = """
        import zerolink_mp as mp
        try:
            mp.empty_array(3)
        except RuntimeError as error:
            print(error)
    """
    assert "Unset ZEROLINK_DISABLE" in run_script(program, env={"ZEROLINK_DISABLE": "1"})
