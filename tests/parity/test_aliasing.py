"""A sent tensor is the same memory on both sides. Small sizes matter, since it is tempting to copy those inline."""

import gc

import pytest
import torch
from support import (
    MIB,
    PATIENCE_S,
    Peer,
    address,
    fill,
    finish,
    forget,
    give,
    keep,
    kept,
    mp,
    read,
    start,
    values_in,
)


@pytest.fixture(params=[16, MIB], ids=["64B", "4MiB"])
def length(request):
    return request.param


def share_one_storage(first, second):
    return address(kept[first]) == address(kept[second])


@pytest.mark.parametrize("prepare", [torch.Tensor.contiguous, torch.Tensor.share_memory_], ids=["private", "shared"])
def test_writes_are_seen_in_both_directions(peer, length, prepare):
    tensor = prepare(torch.zeros(length))
    peer.call(keep, tensor=tensor)
    peer.call(fill, "tensor", 3)
    assert values_in(tensor) == [3]
    tensor.fill_(4)
    assert peer.call(read, "tensor") == [4]


def test_both_sides_report_the_tensor_as_shared(peer, length):
    tensor = torch.zeros(length)
    assert not tensor.is_shared()
    assert peer.call(torch.Tensor.is_shared, tensor)
    assert tensor.is_shared()


def test_share_memory_moves_a_tensor_once(length):
    tensor = torch.ones(length)
    assert tensor.share_memory_() is tensor
    before = address(tensor)
    tensor.untyped_storage().share_memory_()
    assert (address(tensor.share_memory_()), values_in(tensor), tensor.is_shared()) == (before, [1], True)


def test_views_taken_before_the_send_follow_their_storage(peer, length):
    tensor = torch.zeros(length)
    tail, detached, storage = tensor[8:], tensor.detach(), tensor.untyped_storage()
    peer.call(keep, tensor=tensor)
    peer.call(fill, "tensor", 3)
    assert (values_in(tail), values_in(detached), storage.data_ptr()) == ([3], [3], tensor.data_ptr())


def test_sending_a_view_shares_its_base(peer, length):
    base = torch.zeros(length)
    peer.call(keep, head=base[:4])
    peer.call(fill, "head", 3)
    assert (values_in(base[:4]), values_in(base[4:])) == ([3], [0])


def test_views_in_one_message_arrive_on_one_storage(peer, length):
    tensor = torch.zeros(length)
    peer.call(keep, head=tensor[:12], bits=tensor[4:].view(torch.int32))
    assert peer.call(share_one_storage, "head", "bits")


def test_storage_that_arrives_twice_is_one_storage(peer, length):
    tensor = torch.zeros(length)
    peer.call(keep, whole=tensor)
    peer.call(keep, tail=tensor[4:])
    assert peer.call(share_one_storage, "whole", "tail")


def test_tensor_that_comes_home_is_on_its_own_storage(peer, length):
    tensor = torch.zeros(length)
    peer.call(keep, tensor=tensor)
    assert peer.call(give, "tensor").is_set_to(tensor)


def test_equal_tensors_stay_separate(peer):
    peer.call(keep, first=torch.zeros(16), second=torch.zeros(16))
    peer.call(fill, "first", 3)
    assert peer.call(read, "second") == [0]


def test_forwarded_tensor_is_shared_by_all_three(peer, quick_ctx):
    with Peer(quick_ctx) as third:
        peer.call(keep, tensor=torch.zeros(100))
        third.call(keep, tensor=peer.call(give, "tensor"))
        third.call(fill, "tensor", 3)
        assert peer.call(read, "tensor") == [3]


@pytest.mark.parametrize("holder", [lambda t: t[1:], torch.Tensor.numpy], ids=["view", "numpy"])
def test_last_view_keeps_the_memory_after_everyone_else_lets_go(peer, length, holder):
    peer.call(keep, tensor=torch.ones(length))
    view = holder(peer.call(give, "tensor"))
    peer.call(forget)
    gc.collect()
    others = [peer.call(torch.zeros, length) for _ in range(4)]
    assert values_in(torch.as_tensor(view)) == [1]
    assert [values_in(other) for other in others] == [[0]] * 4


def test_inherited_tensor_outlives_the_parents_reference(fork, length):
    kept["tensor"] = torch.ones(length).share_memory_()
    with Peer(fork) as child:
        forget()
        others = [torch.zeros(length).share_memory_() for _ in range(4)]
        assert child.call(read, "tensor") == [1]
        child.call(fill, "tensor", 3)
    assert [values_in(other) for other in others] == [[0]] * 4


def test_tensor_put_on_a_queue_is_shared(fork, length):
    queue, tensor = mp.Queue(), torch.zeros(length)
    child = start(fork, lambda: queue.get(timeout=PATIENCE_S).add_(1))
    queue.put(tensor)
    finish(child)
    assert values_in(tensor) == [1]


def test_storage_replaced_by_set_is_sent_afresh(peer):
    tensor = torch.zeros(16)
    peer.call(keep, old=tensor)
    tensor.set_(torch.ones(16))
    peer.call(keep, new=tensor)
    assert (peer.call(read, "old"), peer.call(read, "new")) == ([0], [1])
