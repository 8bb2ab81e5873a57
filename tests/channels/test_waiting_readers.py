"""A reader that waits prepares a tensor like its last. That must never show, whatever comes next."""

import gc
import queue
import threading
import time

import pytest
import torch
from support import address, mp, wait_for_live_bytes

MESSAGES = [
    lambda: torch.arange(6.0).reshape(2, 3).clone(),
    lambda: torch.arange(6.0).reshape(2, 3) + 1,
    lambda: torch.arange(6.0).reshape(3, 2).t().clone(),  # only the strides differ
    lambda: torch.arange(6, dtype=torch.int32).reshape(3, 2).t().clone(),  # only the dtype's kind
    lambda: torch.arange(6, dtype=torch.int64).reshape(3, 2).t().clone(),  # only its size
    lambda: torch.arange(12).reshape(6, 2).t().clone(),
    lambda: torch.arange(13)[1:].reshape(6, 2).t(),  # only the offset
    lambda: torch.tensor(7),
    lambda: torch.tensor(8),
    lambda: torch.arange(64).reshape([2] * 6).clone(),
    lambda: torch.arange(64).reshape([2] * 6) + 1,
]


def get_after_a_wait(channel, make, meanwhile=lambda: None):
    def send():
        time.sleep(0.02)
        meanwhile()
        channel.put(make())

    sender = threading.Thread(target=send)
    sender.start()
    try:
        return channel.get()
    finally:
        sender.join()


def test_each_tensor_arrives_as_it_was_sent_whatever_came_before():
    channel = mp.Queue()
    received = [get_after_a_wait(channel, make) for make in MESSAGES]
    for tensor, make in zip(received, MESSAGES, strict=True):
        sent = make()
        assert (tensor.dtype, tensor.stride(), tensor.tolist()) == (sent.dtype, sent.stride(), sent.tolist())
        assert tensor.untyped_storage().nbytes() == sent.untyped_storage().nbytes()
        assert mp.is_pooled(tensor)


def test_the_tensor_is_an_ordinary_one():
    channel = mp.Queue()
    get_after_a_wait(channel, lambda: torch.zeros(4))
    with torch.inference_mode():
        assert get_after_a_wait(channel, lambda: torch.zeros(4)).is_inference()
    tensor = get_after_a_wait(channel, lambda: torch.ones(4))
    assert gc.is_tracked(tensor) and not tensor.is_inference()
    again = get_after_a_wait(channel, lambda: tensor)
    assert address(again) == address(tensor) and again.untyped_storage() is tensor.untyped_storage()
    assert tensor.resize_(9000)[:4].tolist() == [1] * 4


def test_nothing_finds_a_tensor_before_it_has_come():
    def look():
        found.extend(each.shape for each in gc.get_objects() if type(each) is torch.Tensor)

    channel, found, kept = mp.Queue(), [], torch.zeros(3, 17)
    get_after_a_wait(channel, lambda: torch.zeros(7, 11, 13))
    get_after_a_wait(channel, lambda: torch.zeros(7, 11, 13), look)
    assert kept.shape in found and (7, 11, 13) not in found


def test_a_wait_that_brings_no_tensor_leaves_nothing():
    channel = mp.Queue()
    before = mp.stats().live_bytes
    get_after_a_wait(channel, lambda: torch.zeros(4))
    with pytest.raises(queue.Empty):
        channel.get(timeout=0.01)
    assert get_after_a_wait(channel, lambda: "text") == "text"
    wait_for_live_bytes(before)


def test_a_lazy_clone_of_a_temporary_keeps_its_own_memory():
    channel, original = mp.Queue(), torch.ones(4)
    channel.put(torch._lazy_clone(original))
    channel.get().zero_()
    assert original.tolist() == [1] * 4
