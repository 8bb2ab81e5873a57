"""SharedList: a list's behaviour, in one copy."""

import copy
import pickle
import random
from collections.abc import Sequence

import numpy as np
import psutil
import pytest
import support
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parity.kinds import KINDS, describe
from support import KIB, MIB

import zerolink_mp as mp

ITEMS = ["text", b"", None, 2**70, {"boxes": [(1, 2.5)], "label": "é\ud800"}, "text"]


def paths(count):
    return (str(number).rjust(200, "x") for number in range(count))


def test_it_is_indexed_and_sliced_as_a_list():
    @settings(deadline=None, database=None, derandomize=True)
    @given(st.lists(st.integers() | st.text() | st.binary(), max_size=8), st.integers(-10, 10), st.slices(10))
    def check(items, index, span):
        shared = mp.SharedList(iter(items))
        assert (len(shared), list(shared), shared[span]) == (len(items), items, items[span])
        if -len(items) <= index < len(items):
            assert shared[index] == items[index]
        else:
            with pytest.raises(IndexError, match=f"index {index} is out of range .* of {len(items)} items"):
                shared[index]

    check()


def test_it_is_a_sequence():
    shared = mp.SharedList[object](ITEMS)
    assert isinstance(shared, Sequence)
    assert shared == ITEMS == shared == mp.SharedList(shared)
    assert shared != ITEMS[:-1] and shared != ITEMS[::-1] and shared != tuple(ITEMS)
    assert list(reversed(shared)) == ITEMS[::-1]
    assert (shared.index(None), shared.count("text"), 2**70 in shared, 0 in shared) == (2, 2, True, False)
    assert shared[np.int64(3)] == shared[torch.tensor(3)] == 2**70
    assert random.choice(shared) in ITEMS
    assert not mp.SharedList()
    assert repr(shared) == "<SharedList of 6 items>"


def test_nothing_changes_it():
    items = [{"boxes": [1]}, np.ones(3), torch.ones(3)]
    shared = mp.SharedList(items)
    for record, array, tensor in (items, shared):
        record["boxes"].clear()
        array[:] = 0
        tensor.zero_()
    assert (shared[0], shared[1].tolist(), shared[2].tolist()) == ({"boxes": [1]}, [1] * 3, [1] * 3)
    with pytest.raises(TypeError, match="does not support item assignment"):
        shared[0] = 1


def test_an_item_that_the_iterable_reuses_is_stored_as_it_was_each_time():
    def refill():
        record = {}
        for record["number"] in range(3):
            yield record

    assert mp.SharedList(refill()) == [{"number": 0}, {"number": 1}, {"number": 2}]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_keep_their_values():
    tensors = {kind: make() for kind, make in KINDS.items()}
    tensors["conjugate"] = torch.tensor([1 + 2j]).conj()
    tensors["negative"] = tensors["conjugate"].imag
    tensors["bfloat16"] = torch.arange(3, dtype=torch.bfloat16)
    placing = dict.fromkeys(("stride", "offset", "nbytes"))
    for (kind, tensor), read in zip(tensors.items(), mp.SharedList(tensors.values()), strict=True):
        assert describe(read) | placing == describe(tensor) | placing, kind


def test_a_row_does_not_bring_its_whole_tensor():
    table = torch.arange(100.0 * KIB).reshape(100, KIB)
    shared = mp.SharedList({"row": row} for row in table)
    assert mp.stats().live_bytes < 1.1 * table.nbytes
    assert shared[17]["row"].equal(table[17])


def test_bad_input_is_named_and_leaves_nothing():
    with pytest.raises(TypeError, match="takes an iterable of items, not int"):
        mp.SharedList(5)
    with pytest.raises(TypeError, match=r"cannot put item 2 in a SharedList: .*lambda.*store plain data"):
        mp.SharedList([0, 1, lambda: 2])
    with pytest.raises(ZeroDivisionError):
        mp.SharedList(1 / number for number in (1, 0))
    assert mp.stats().peak_bytes == 0
    with pytest.raises(TypeError, match="indices must be integers or slices, not float"):
        mp.SharedList([1])[0.0]
    mp.configure(limit=MIB)
    with pytest.raises(mp.PoolExhaustedError):
        mp.SharedList(paths(10_000))


def report(shared, connection):
    connection.recv()
    connection.send((len(shared), shared[-1], mp.stats().live_bytes))


def test_a_child_reads_the_same_copy_after_the_parent_has_dropped_it(ctx):
    shared, (near, far) = mp.SharedList(paths(10_000)), ctx.Pipe()
    expected = 10_000, shared[-1], mp.stats().live_bytes
    child = support.start(ctx, report, shared, far)
    del shared
    other = mp.empty(expected[2], dtype=torch.uint8).zero_()
    del other
    near.send(None)
    assert support.receive(near) == expected
    support.finish(child)


class Labelled(mp.SharedList):
    label = None


def test_it_crosses_a_channel_as_a_handle():
    shared, queue = Labelled(paths(10_000)), mp.Queue()
    shared.label = "train"
    one_copy = mp.stats().live_bytes
    queue.put(shared)
    data = support.dumps(shared)
    assert len(data) < KIB
    for received in (queue.get(), pickle.loads(data), copy.copy(shared), copy.deepcopy(shared)):
        assert (type(received), received.label, received[-1]) == (Labelled, "train", shared[-1])
        assert mp.stats().live_bytes == one_copy


def test_a_stored_pickle_holds_the_items_themselves():
    data = pickle.dumps(mp.SharedList(ITEMS))
    assert mp.stats().live_bytes == 0
    assert pickle.loads(data) == ITEMS


def publish_received(name, shared):
    mp.publish(name, shared)


def test_it_is_published_without_a_copy(name, stranger):
    shared = mp.SharedList(paths(10_000))
    one_copy, last = mp.stats().live_bytes, shared[-1]
    with mp.publish(name, {"paths": shared}):
        del shared
        attached = mp.attach(name)["paths"]
        assert mp.stats().peak_bytes < one_copy + KIB
    stranger.call(publish_received, name, attached)
    del attached
    assert mp.stats().live_bytes == 0
    assert mp.attach(name)[-1] == last
    mp.empty_cache()  # leaves the stranger's pool


class Epoch(torch.utils.data.Dataset):
    """Reads a slice for each sample, and gives the worker's private memory."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return 20

    def __getitem__(self, index):
        assert sum(map(len, self.items[index * 10_000 : (index + 1) * 10_000])) == 200 * 10_000
        return psutil.Process().memory_full_info().uss


def growth_in_an_epoch(items, ctx):
    private = list(torch.utils.data.DataLoader(Epoch(items), None, num_workers=1, multiprocessing_context=ctx))
    return private[-1] - private[0]


def test_a_forked_worker_copies_a_list_and_not_a_shared_list(fork):
    assert growth_in_an_epoch(list(paths(200_000)), fork) > 30 * MIB
    assert growth_in_an_epoch(mp.SharedList(paths(200_000)), fork) < 10 * MIB


def test_a_worker_that_is_sent_the_dataset_does_not_copy_it():
    assert growth_in_an_epoch(mp.SharedList(paths(200_000)), mp.get_context("forkserver")) < 10 * MIB


WITHOUT_THE_POOL = """
    import pickle, sys, torch
    from multiprocessing.reduction import ForkingPickler
    sys.platform = sys.argv[1]
    import zerolink_mp as mp
    sys.platform = "linux"

    def total(shared):
        return sum(shared), shared[-1], shared[5:7]

    if __name__ == "__main__":
        shared = mp.SharedList(range(10_000))
        assert not mp.is_pooled(mp.empty(1))
        assert len(ForkingPickler.dumps(shared)) < 1000
        assert pickle.loads(pickle.dumps(shared)) == shared and mp.SharedList() == []
        with mp.get_context("fork").Pool(1) as pool:
            print(pool.apply(total, (shared,)))
        for call in (lambda: mp.publish("name", 1), lambda: mp.attach("name")):
            try:
                call()
            except RuntimeError as error:
                print(error)
"""


@pytest.mark.parametrize(("platform", "disable"), [("linux", "1"), ("darwin", "0")])
@pytest.mark.long
def test_without_the_pool_it_works_and_names_are_refused(platform, disable):
    result, *errors = support.run_script(WITHOUT_THE_POOL, platform, env={"ZEROLINK_DISABLE": disable}).splitlines()
    assert result == "(49995000, 9999, [5, 6])"
    assert [error.split(", which")[0] for error in errors] == ["publish() needs the pool", "attach() needs the pool"]
