"""What arrives is what was sent, and sending never harms the sender's data or another tensor's."""

import io

import numpy as np
import psutil
import pytest
import torch
from support import MIB, PATIENCE_S, fill, finish, keep, send_to_self, start, values_in

import zerolink_mp as mp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def annotated(tensor):
    tensor.origin = {"file": "a.png"}
    return tensor


def waves():
    return torch.tensor([[1 + 2j, 3 - 4j], [-5j, 6]])


def per_channel(zero_points):
    scales = torch.tensor([0.5, 0.125])
    return torch.quantize_per_channel(torch.arange(6.0).reshape(3, 2), scales, zero_points, 1, torch.quint8)


KINDS = {
    "conjugate": lambda: waves().conj(),
    "conjugate transpose": lambda: waves().mH[1:],
    "negative": lambda: waves().conj().imag,
    "conjugate parameter": lambda: torch.nn.Parameter(waves().conj()),
    "quantized": lambda: torch.quantize_per_tensor(torch.arange(6.0), 0.25, 2, torch.qint8),
    "quantized view": lambda: torch.quantize_per_tensor(torch.arange(6.0), 0.25, 2, torch.qint32)[1::2],
    "quantized per channel": lambda: per_channel(torch.tensor([1, 2])),
    "quantized with float zero points": lambda: per_channel(torch.tensor([1.0, 2.0])),
    "attribute": lambda: annotated(torch.ones(3)),
    "parameter attribute": lambda: annotated(torch.nn.Parameter(torch.ones(3))),
    "empty tensor attribute": lambda: annotated(torch.ones(0)),
    "sparse attribute": lambda: annotated(torch.eye(2).to_sparse()),
}


def describe(tensor):
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense().resolve_conj().resolve_neg()
    flags = tensor.is_conj(), tensor.is_neg(), tensor.requires_grad, tensor.is_quantized and str(tensor.qscheme())
    return type(tensor), tensor.dtype, values.tolist(), flags, getattr(tensor, "origin", None)


@pytest.mark.parametrize("kind", KINDS)
def test_tensor_keeps_what_storage_and_shape_do_not_say(peer, kind):
    sent, expected = KINDS[kind](), describe(KINDS[kind]())
    assert peer.call(describe, sent) == expected
    assert describe(sent) == expected


def test_conjugate_view_still_shares_its_base(peer):
    base = waves()
    peer.call(keep, view=base.conj())
    peer.call(fill, "view", 1j)
    assert base.flatten().tolist() == [-1j] * 4


def test_attributes_may_hold_tensors_and_cycles():
    tensor = torch.ones(3)
    tensor.mask, tensor.itself = torch.zeros(3), tensor
    got = send_to_self(tensor)
    assert got.itself is got
    assert got.mask.is_set_to(tensor.mask)


def test_tensor_on_a_shared_file_stays_on_it(peer, tmp_path):
    path = tmp_path / "weights.bin"
    tensor = torch.from_file(str(path), shared=True, size=100)
    peer.call(keep, tail=tensor[50:])
    peer.call(fill, "tail", 3)
    tensor[:50] = 2
    assert np.fromfile(path, np.float32).tolist() == tensor.tolist() == [2] * 50 + [3] * 50
    assert not mp.is_pooled(mp.share(tensor))


def test_privately_mapped_checkpoint_is_never_written(peer, tmp_path):
    torch.save(torch.ones(100), tmp_path / "model.pt")
    tensor = torch.load(tmp_path / "model.pt", mmap=True)
    peer.call(keep, tensor=tensor)
    peer.call(fill, "tensor", 3)
    assert (values_in(tensor), values_in(torch.load(tmp_path / "model.pt"))) == ([3], [1])


def test_writes_straight_after_put_are_not_lost(fork):
    queue = fork.Queue()
    child = start(fork, lambda: [queue.get(timeout=PATIENCE_S).shape for _ in range(4)])
    for _ in range(4):
        tensor = torch.zeros(4 * MIB)
        queue.put(tensor)
        for expected in range(1, 6):
            assert values_in(tensor.add_(1)) == [expected]
    finish(child)


def test_numpy_view_taken_before_the_send_stays_readable():
    # So large that the C library unmaps it when it is freed, which turns a dangling view into a crash.
    tensor = torch.full((10 * MIB,), 5.0)
    view = tensor.numpy()
    send_to_self(tensor)
    assert (view == 5).all()


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@pytest.mark.parametrize("loaded", [False, True], ids=["computed", "from torch.load"])
def test_moving_into_the_pool_frees_the_private_copy(loaded):
    tensor, file = torch.ones(16 * MIB), io.BytesIO()
    if loaded:
        torch.save(tensor, file)
        file.seek(0)
        tensor = torch.load(file)
    before = private_bytes()
    mp.share(tensor)
    assert private_bytes() <= before - 48 * MIB


def three_in_a_row():
    return [torch.full((1000,), float(i)) for i in range(3)]


def test_tensor_that_outgrew_its_storage_cannot_reach_a_neighbour_by_being_sent():
    left, middle, right = mp.share(three_in_a_row())
    torch._C.TensorBase.numpy(middle)  # which makes the storage unresizable
    with pytest.raises(RuntimeError, match="resiz"):
        torch.add(torch.ones(3000), 1, out=middle)
    assert middle.nbytes > middle.untyped_storage().nbytes(), "torch sets the shape before it fails to resize"
    queue = mp.Queue()
    for send in (send_to_self, queue.put, lambda tensor: queue.put({"nested": [tensor]})):
        with pytest.raises(RuntimeError, match=r"cannot send a tensor of shape \[3000\]: it needs 12000 bytes"):
            send(middle)
    assert (queue.qsize(), values_in(left), values_in(right)) == (0, [0], [2])
