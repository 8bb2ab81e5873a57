"""A new kind of payload is one registration, and every way of sharing then knows it."""

import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import PATIENCE_S, send_to_self

import zerolink_mp as mp
from zerolink_mp._base.extension import lib
from zerolink_mp._codec import Aside, Block, Decoder, Owner, encode, encode_in_parts, register
from zerolink_mp._memory import block_with


class Note:
    """Text in a block. Unless it is registered, it cannot be pickled at all."""

    def __init__(self, lease):
        self.lease = lease

    @classmethod
    def of(cls, text):
        return cls(block_with(text))

    def text(self):
        return bytes(self.lease)


def register_note():
    def share(owner, note):
        return Note, (Block(note.lease, lib.ZL_DATA),)

    register(Note, send=share, split=share, store=lambda owner, note: (Note.of, (note.text(),)))


def through(queue, item):
    queue.put(item)
    return queue.get()


def through_a_name(item, name):
    with mp.publish(name, item):
        return mp.attach(name)


WAYS = {
    "Queue": lambda item, name: through(mp.Queue(), item),
    "SimpleQueue": lambda item, name: through(mp.SimpleQueue(), item),
    "standard Queue": lambda item, name: through(multiprocessing.Queue(), item),
    "Pipe": lambda item, name: send_to_self(item),
    "publish": through_a_name,
}


@pytest.mark.parametrize("way", WAYS)
def test_registered_kind_arrives_as_the_same_memory(way, name):
    register_note()
    note = Note.of(b"before")
    arrived = WAYS[way]({"note": note}, name)["note"]
    memoryview(note.lease)[:] = b"after!"
    assert (arrived is note, arrived.text()) == (False, b"after!")


def test_registered_kind_goes_to_a_process_pool_and_back(fork):
    register_note()
    with fork.Pool(1) as pool:
        assert pool.apply_async(Note.text, [Note.of(b"there")]).get(PATIENCE_S) == b"there"
        assert pool.apply_async(Note.of, [b"back"]).get(PATIENCE_S).text() == b"back"


def test_registered_kind_is_stored_by_value():
    register_note()
    note = Note.of(b"before")
    stored = pickle.dumps(mp.SharedList([note]))
    memoryview(note.lease)[:] = b"after!"
    assert pickle.loads(stored)[0].text() == b"before"


def test_kind_that_is_not_registered_is_refused():
    with pytest.raises(TypeError, match="pickle"):
        mp.Queue().put(Note.of(b"text"))


def test_owner_keeps_nothing_of_an_encoding_that_failed():
    register_note()
    owner = Owner()
    with pytest.raises(TypeError, match="generator"):
        encode_in_parts([Note.of(b"text"), (item for item in ())], owner)
    assert (owner.handles, mp.stats().live_blocks) == ([], 0)


def test_what_was_set_aside_loads_only_with_its_items():
    register_note()
    data = encode([Note.of(b"old")], aside := Aside())
    assert [bytes(block.lease) for block in aside.items] == [b"old"]
    assert Decoder(data, [block_with(b"new")]).load()[0].text() == b"new"
    with pytest.raises(RuntimeError, match="set aside"):
        pickle.loads(data)


class Frame:
    """Its state is a buffer that the next frame fills again."""

    scratch = np.empty(1 << 17, np.uint8)

    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        self.scratch[:] = self.value
        return {"pixels": self.scratch[:]}


@pytest.mark.parametrize("way", ["publish", "SharedList", "Pipe", "Queue"])
def test_buffer_is_read_before_a_later_object_refills_it(way, name):
    carry = WAYS.get(way, lambda item, name: mp.SharedList([item])[0])
    assert [set(frame.pixels) for frame in carry([Frame(1), Frame(2)], name)] == [{1}, {2}]


def test_our_entries_in_forking_pickler_can_be_pickled_themselves():
    reduce = pickle.loads(pickle.dumps(ForkingPickler._extra_reducers[torch.Tensor]))
    rebuild, arguments = reduce(torch.ones(2))
    assert mp.is_pooled(rebuild(*arguments))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("way", ["Queue", "Pipe"])
def test_parameter_arrives_alike_at_its_first_send_and_later(way, requires_grad, name):
    sent = torch.nn.Parameter(torch.arange(12.0).view(3, 4).t()[1:], requires_grad)
    sent.label = "weight"
    for _ in range(2):
        got = WAYS[way](sent, name)
        assert (type(got), got.requires_grad, got.is_leaf, vars(got)) == (type(sent), requires_grad, True, vars(sent))
        assert got.is_set_to(sent)
