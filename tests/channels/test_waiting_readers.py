"""A reader that waits prepares a tensor like its last. That must never show, whatever comes next."""

import _thread
import gc
import queue
import sys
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


def test_polling_an_idle_queue_frees_one_tensor_at_most(monkeypatch):
    """Torch can abort the program if a daemon thread is freeing a tensor as the interpreter ends."""
    channel, freed = mp.Queue(), []
    kept = get_after_a_wait(channel, lambda: torch.zeros(7, 11))
    monkeypatch.setattr(torch.Tensor, "__del__", lambda tensor: freed.append(tensor.shape), raising=False)
    for _ in range(5):
        with pytest.raises(queue.Empty):
            channel.get(timeout=0.001)
    assert freed.count(kept.shape) <= 1


def put_once_the_reader_waits(channel, reader):
    """The reader's frame stays at one instruction of `get` only while it is in the C code."""
    before = None
    while (frame := sys._current_frames()[reader]).f_code.co_name != "get" or before != (before := frame.f_lasti):
        time.sleep(0.02)
    channel.put("text")


def test_ctrl_c_as_the_unused_tensor_is_freed_loses_no_message(monkeypatch):
    channel = mp.Queue()
    kept = get_after_a_wait(channel, lambda: torch.zeros(4))
    sender = threading.Thread(target=put_once_the_reader_waits, args=(channel, threading.get_ident()))
    gc.collect()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.Tensor, "__del__", staticmethod(_thread.interrupt_main), raising=False)
        sender.start()
        channel.get()
    sender.join()
    assert (channel.get(timeout=1), kept.shape) == ("text", (4,))


def test_a_lazy_clone_of_a_temporary_keeps_its_own_memory():
    channel, original = mp.Queue(), torch.ones(4)
    channel.put(torch._lazy_clone(original))
    channel.get().zero_()
    assert original.tolist() == [1] * 4
