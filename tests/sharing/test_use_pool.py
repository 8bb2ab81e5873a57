"""Under use_pool(), torch's own operations allocate in the pool."""

import copy
import io
import threading

import numpy as np
import pytest
import torch
from report_support import counter
from support import GIB, MIB, fill, finish, keep, mp, read, send_to_self, start, values_in

from zerolink_mp._memory import lib

SIZE = 1 << 16

OPERATIONS = {
    "full": lambda x: torch.full((SIZE,), 3.0),
    "arithmetic": lambda x: x * 2 + 1,
    "stack": lambda x: torch.stack([x, x]),
    "matmul": lambda x: x @ x,
    "convolution": lambda x: torch.conv2d(x.view(4, 4, 64, 64), torch.ones(8, 4, 3, 3)),
    "conversion": lambda x: x.to(torch.complex64),
    "out": lambda x: torch.add(x, 1, out=torch.empty(0)),
    "nonzero": lambda x: x.nonzero(),
    "from an array": lambda x: torch.tensor(x.numpy()),
    "view": lambda x: x.clone()[5:].t(),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_a_result_is_sent_with_no_copy(operation):
    source, queue = torch.arange(SIZE).float().view(256, 256) % 7, mp.Queue()
    with mp.use_pool():
        result = operation(source)
        queue.put(operation(source))
    assert mp.is_pooled(result) and result.untyped_storage().data_ptr() % 64 == 0
    assert torch.equal(queue.get(), operation(source)) and torch.equal(send_to_self(result), operation(source))
    assert (counter(lib.ZL_BYTES_COPIED), mp.stats().fallback_reasons) == (0, {})


def test_both_sides_have_the_same_memory_and_it_outlasts_the_senders_tensor(peer):
    with mp.use_pool():
        tensor = torch.zeros(SIZE)
        peer.call(keep, tensor=tensor)
        peer.call(fill, "tensor", 2)
        assert values_in(tensor) == [2]
        assert send_to_self(tensor).untyped_storage() is tensor.untyped_storage()
        del tensor
        others = [torch.full((SIZE,), 9.0) for _ in range(4)]
    assert peer.call(read, "tensor") == [2] and all(map(mp.is_pooled, others))


def test_it_nests_ends_after_an_error_and_leaves_tiny_tensors_private():
    with pytest.raises(KeyError), mp.use_pool():
        with mp.use_pool():
            assert mp.is_pooled(torch.ones(1024)) and not mp.is_pooled(torch.ones(1023))
        assert mp.is_pooled(torch.ones(SIZE))
        raise KeyError
    assert not mp.is_pooled(torch.ones(SIZE))
    assert mp.is_pooled(mp.use_pool()(torch.ones)(SIZE))


def _expect_private():
    assert not mp.is_pooled(torch.ones(SIZE))


def test_other_threads_and_children_are_left_alone(fork):
    made = []
    with mp.use_pool():
        thread = threading.Thread(target=lambda: made.append(torch.ones(SIZE)))
        thread.start()
        thread.join()
        finish(start(fork, _expect_private))
    assert not mp.is_pooled(made[0])


def test_threads_free_each_others_tensors():
    passed, wrong = [], []

    def work(value):
        with mp.use_pool():
            for step in range(500):
                passed.append((value, torch.full((1024 + 37 * step,), float(value))))
                expected, tensor = passed.pop(0)
                if values_in(tensor) != [expected]:
                    wrong.append(expected)

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (wrong, mp.stats().live_blocks) == ([], 0)


@pytest.mark.parametrize("inside", [True, False])
def test_a_resize_keeps_the_values_and_leaves_the_receivers_memory_alone(peer, inside):
    with mp.use_pool():
        tensor = torch.ones(SIZE)
    peer.call(keep, old=tensor)
    (mp.use_pool()(tensor.resize_) if inside else tensor.resize_)(4 * SIZE)
    assert values_in(tensor[:SIZE]) == [1] and mp.is_pooled(tensor) == inside
    peer.call(keep, new=tensor.fill_(5))
    assert (peer.call(read, "old"), peer.call(read, "new")) == ([1], [5])
    assert tensor.untyped_storage().resize_(0).nbytes() == 0


def test_a_storage_that_only_borrows_the_memory_is_not_taken_for_its_owner():
    with mp.use_pool():
        tensor = torch.ones(SIZE)
    borrower = torch.from_dlpack(tensor)
    assert not mp.is_pooled(borrower)
    send_to_self(borrower).fill_(2)
    assert values_in(tensor) == [1]


def test_an_array_keeps_its_bytes_after_the_storage_has_left():
    with mp.use_pool():
        tensor = torch.ones(SIZE)
        array = tensor.numpy()
        tensor.untyped_storage().resize_(0)
        other = torch.zeros(SIZE)
    assert np.all(array == 1) and mp.is_pooled(other)


def test_copies_are_independent():
    with mp.use_pool():
        tensor = torch.ones(SIZE)
        torch.save(tensor, file := io.BytesIO())
        copies = [copy.deepcopy(tensor), torch._lazy_clone(tensor), torch.load(io.BytesIO(file.getvalue()))]
    for each in copies:
        send_to_self(each).fill_(2)
    assert values_in(tensor) == [1] and [values_in(each) for each in copies] == [[2]] * 3


def test_training_gives_the_same_gradients():
    def gradients():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 7), torch.nn.BatchNorm2d(32), torch.nn.Conv2d(32, 8, 3))
        model(torch.randn(4, 3, 64, 64)).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    born = mp.use_pool()(gradients)()
    assert mp.is_pooled(born[0]) and all(map(torch.equal, born, gradients()))


def test_what_the_pool_cannot_hold_is_private_and_counted():
    mp.configure(limit=8 * MIB)
    with mp.use_pool():
        tensors = [torch.ones(5 * MIB, dtype=torch.uint8) for _ in range(2)]
    assert [mp.is_pooled(tensor) for tensor in tensors] == [True, False]
    assert mp.stats().fallback_reasons == {"born_private": 1}


def test_the_pool_does_not_take_more_than_half_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(mp._memory.machine, "headroom", lambda: (64 * MIB, "the machine"))
    monkeypatch.setattr(mp._memory.births, "_renew_at", 0)
    with mp.use_pool():
        tensors = [torch.empty(20 * MIB, dtype=torch.uint8) for _ in range(2)]
    assert [mp.is_pooled(tensor) for tensor in tensors] == [True, False]


def test_an_impossible_size_raises_torchs_own_error():
    with mp.use_pool(), pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        torch.empty(GIB * GIB, dtype=torch.uint8)
