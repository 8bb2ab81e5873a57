"""A tensor's attributes travel if they can. They never fail a send or a receipt, and nothing is pickled twice."""

import collections
import copy
import io
import multiprocessing
import signal
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import MIB, PATIENCE_S, dumps, finish, kept, send_to_self, start, values_in

import zerolink_mp as mp


def through(queue, item):
    queue.put(item)
    return queue.get()


def through_our_pipe(item):
    here, there = mp.Pipe()
    here.send(item)
    return there.recv()


class OwnPickler(ForkingPickler):
    pass


WAYS = {
    "Queue": lambda item: through(mp.Queue(), item),
    "SimpleQueue": lambda item: through(mp.SimpleQueue(), item),
    "standard Queue": lambda item: through(multiprocessing.Queue(), item),
    "Pipe": through_our_pipe,
    "standard Pipe": send_to_self,
    "protocol 2": lambda item: ForkingPickler.loads(ForkingPickler.dumps(item, 2)),
    "subclass": lambda item: ForkingPickler.loads(OwnPickler.dumps(item)),
}


@pytest.fixture(params=WAYS)
def carry(request):
    return WAYS[request.param]


def tensor_with(**attributes):
    vars(tensor := torch.ones(3)).update(attributes)
    return tensor


def dropped():
    return mp.stats().fallback_reasons.get("attribute_dropped", 0)


pickled = collections.Counter()


class Counted:
    def __init__(self, name, contents=None):
        self.name, self.contents = name, contents

    def __getstate__(self):
        pickled[self.name] += 1
        return vars(self)


class FailsOnArrival:
    def __reduce__(self):
        return int, ("not a number",)


def test_each_object_is_pickled_once_and_keeps_its_identity(carry):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(20)))
    model.inside, outside = Counted("inside"), Counted("outside")
    for parameter in model.parameters():
        parameter.owner, parameter.notes = model, [outside]
    got = carry(model)
    assert pickled == {"inside": 1, "outside": 1}
    assert all(parameter.owner is got for parameter in got.parameters())
    assert len({id(parameter.notes[0]) for parameter in got.parameters()}) == 1


def test_attribute_may_be_later_in_the_message_or_bring_tensors_with_attributes(carry):
    later, first = {"a": [1]}, tensor_with()
    first.mask, first.later = tensor_with(back=first, deeper=[tensor_with(label=("x", 1))]), later
    got, got_later = carry([first, later])
    assert (got.later is got_later, got.mask.back is got, got.mask.deeper[0].label) == (True, True, ("x", 1))
    assert got.mask.is_set_to(first.mask)


def test_long_chain_of_attributes_arrives(carry):
    head = None
    for _ in range(1500):
        head = tensor_with(next=head)
    got, length = carry(head), 0
    while got is not None:
        got, length = got.next, length + 1
    assert length == 1500


@pytest.mark.parametrize(
    "make",
    [threading.Lock, FailsOnArrival, lambda: torch.ones(2, requires_grad=True) * 2, mp.Queue],
    ids=["lock", "fails on arrival", "non-leaf", "queue"],
)
def test_bad_attribute_takes_no_other_with_it(carry, make):
    shared = {"key": ["value"]}
    got = carry(tensor_with(before=shared, bad=[shared, "text", torch.ones(2), make()], after=[shared, "text"]))
    assert (vars(got), dropped()) == ({"before": shared, "after": [shared, "text"]}, 1)
    assert got.after[0] is got.before


def test_attribute_that_shares_an_object_with_one_that_did_not_load_gets_no_other_object():
    inner = {"inner"}
    got = send_to_self(tensor_with(bad=[inner, FailsOnArrival()], dependent=[inner], a=(good := {1}), b=[good]))
    assert (vars(got), dropped()) == ({"a": {1}, "b": [{1}]}, 2)


def test_dropped_attribute_moves_no_tensor_and_hands_out_no_descriptor():
    (here, there), private = mp.Pipe(), torch.ones(3)
    got = send_to_self(tensor_with(bad=[private, there, threading.Lock()]))
    there.close()
    assert (vars(got), mp.is_pooled(private)) == ({}, False)
    assert here.poll(0), "a copy of the descriptor keeps the pipe open"


def test_dropped_attribute_keeps_no_block():
    data = dumps(tensor_with(bad=[torch.ones(MIB), torch.ones(2, requires_grad=True) * 2]))
    assert mp.stats().live_bytes < MIB
    assert values_in(ForkingPickler.loads(data)) == [1]


def test_connection_as_an_attribute_arrives():
    here, there = mp.Pipe()
    send_to_self(tensor_with(reply_to=there)).reply_to.send("hello")
    assert here.recv() == "hello"


def test_object_that_cannot_be_pickled_is_not_walked_for_each_tensor(carry):
    trainer = [Counted("walked"), threading.Lock()]
    got = carry([tensor_with(context={"trainer": trainer}, fine={number}) for number in range(50)])
    assert [vars(tensor) for tensor in got] == [{"fine": {number}} for number in range(50)]
    assert pickled["walked"] <= 2


def test_attribute_that_is_nested_too_deeply_takes_no_other_with_it():
    deep = None
    for _ in range(200_000):  # from Python 3.14 the limit is the stack's size
        deep = [None, deep]
    got = send_to_self(tensor_with(first=[deep], second=[deep], fine=[[None]]))
    assert vars(got) == {"fine": [[None]]}


def test_attributes_follow_a_message_that_ends_in_a_large_buffer(carry):
    got, array, blob = carry((tensor_with(tags={"a"}), np.arange(MIB), bytes(MIB)))
    assert (got.tags, array.sum(), blob) == ({"a"}, MIB * (MIB - 1) // 2, bytes(MIB))


class Holder:
    def __init__(self):
        self.tensor = tensor_with(made_in={"sender"})

    def __setstate__(self, state):
        vars(self).update(state)
        self.tensor.made_in = ["receiver"]


def test_attribute_that_the_receiver_sets_while_loading_stays():
    assert send_to_self(Holder()).tensor.made_in == ["receiver"]


def answer(tensor, replies):
    replies.put(tensor.reply_to is replies)
    tensor.other.put(sorted(vars(tensor)))


def test_queues_as_attributes_go_to_a_starting_process():
    ctx = mp.get_context("forkserver")
    replies, other = ctx.Queue(), ctx.Queue()
    child = start(ctx, answer, tensor_with(reply_to=replies, bad=[other, threading.Lock()], other=other), replies)
    assert (replies.get(timeout=PATIENCE_S), other.get(timeout=PATIENCE_S)) == (True, ["other", "reply_to"])
    finish(child)


def test_bare_dump_of_a_pooled_tensor_keeps_the_simple_attributes():
    ForkingPickler(file := io.BytesIO()).dump(mp.share(tensor_with(label="cat", box=[1, 2], mask=torch.ones(2))))
    assert (vars(ForkingPickler.loads(file.getvalue())), dropped()) == ({"label": "cat", "box": [1, 2]}, 1)


class Slow:
    """An alarm goes off, once, while this is pickled or loaded."""

    def __init__(self, when):
        self.when = when

    def __reduce__(self):
        ring_if(self.when == "pickled")
        return ring_if, (self.when == "loaded",)


def ring_if(condition):
    if condition and kept.pop("alarm", False):
        signal.raise_signal(signal.SIGALRM)
    return "whole"


@pytest.mark.parametrize("when", ["pickled", "loaded"])
def test_signal_handlers_exception_is_not_taken_for_a_bad_attribute(when):
    def time_out(number, frame):
        raise TimeoutError

    signal.signal(signal.SIGALRM, time_out)
    queue, tensor, kept["alarm"] = mp.Queue(), torch.ones(2), True
    tensor.slow = Slow(when)
    with pytest.raises(TimeoutError):
        queue.put(tensor)
        queue.get()
    if when == "pickled":
        queue.put(tensor)
    assert (queue.get_nowait().slow, queue.qsize()) == ("whole", 0)


class Eager:
    def __setstate__(self, state):
        self.seen = state["tensor"].meta


def test_small_nested_attribute_is_there_when_its_container_is_loaded():
    (eager := Eager()).tensor = torch.ones(2)
    eager.tensor.meta = {"sizes": [1, (2, 3)]}
    assert send_to_self(eager).seen == {"sizes": [1, (2, 3)]}


def test_tensor_behind_an_array_can_be_copied():
    assert values_in(copy.deepcopy(mp.empty(3).fill_(2).numpy().base)) == [2]
