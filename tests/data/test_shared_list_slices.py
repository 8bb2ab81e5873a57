"""A slice in a SharedList takes only its own bytes, whatever its class, and reads as it would from any pickle."""

import copyreg
import pickle

import pytest
import torch
from support import KIB

import zerolink_mp as mp


class Boxes(torch.Tensor):
    pass


class WithState(torch.Tensor):
    def __getstate__(self):
        return self.canvas

    def __setstate__(self, state):
        self.canvas, self.was_restored = state, True


class WithReduce(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return labelled, (self.as_subclass(torch.Tensor), WithReduce, (0, 0))


def labelled(tensor, cls, canvas=(4, 3)):
    tensor = tensor.as_subclass(cls)
    tensor.canvas = canvas
    return tensor


KINDS = {
    "subclass": lambda row: row.as_subclass(Boxes),
    "subclass with attributes": lambda row: labelled(row, Boxes),
    "strided subclass": lambda row: row[1::2].as_subclass(Boxes),
    "subclass with its own state": lambda row: labelled(row, WithState),
    "subclass with its own reduce": lambda row: labelled(row, WithReduce),
    "subclass that requires grad": lambda row: row.as_subclass(Boxes).requires_grad_(),
    "conjugate subclass": lambda row: row.view(torch.complex64).conj().as_subclass(Boxes),
    "attributes": lambda row: labelled(row, torch.Tensor),
    "requires grad": lambda row: row.requires_grad_(),
    "parameter": torch.nn.Parameter,
}


def describe(tensor):
    return type(tensor), tensor.dtype, tensor.requires_grad, vars(tensor), tensor.as_subclass(torch.Tensor).tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_slice_does_not_bring_its_whole_tensor(kind):
    table = torch.arange(50.0 * KIB).reshape(50, KIB)
    items = [KINDS[kind](table[row]) for row in range(50)]
    shared = mp.SharedList(items)
    assert mp.stats().live_bytes < 1.2 * table.nbytes
    assert describe(shared[17]) == describe(pickle.loads(pickle.dumps(items[17])))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantized_slice_does_not_bring_its_whole_tensor():
    table = torch.quantize_per_tensor(torch.rand(50, 4 * KIB), 0.01, 0, torch.qint8)
    shared = mp.SharedList(table[row] for row in range(50))
    assert mp.stats().live_bytes < 1.3 * table.numel()
    assert shared[17].dequantize().equal(table[17].dequantize())


def test_subclass_of_a_newer_dtype_loads():
    (got,) = mp.SharedList([torch.arange(4).to(torch.uint16)[2:].as_subclass(Boxes)])
    assert (type(got), got.dtype, got.tolist()) == (Boxes, torch.uint16, [2, 3])


def test_expanded_subclass_is_not_written_out():
    shared = mp.SharedList([torch.ones(1).expand(1000, 1000).as_subclass(Boxes)])
    assert mp.stats().live_bytes < 4 * KIB
    assert shared[0].sum() == 1000 * 1000


def test_reducer_that_is_registered_for_a_subclass_is_used():
    copyreg.pickle(Boxes, lambda boxes: (list, (boxes.tolist(),)))
    assert mp.SharedList([torch.ones(4)[2:].as_subclass(Boxes)])[0] == [1, 1]
