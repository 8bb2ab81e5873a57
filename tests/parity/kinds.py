"""The kinds of tensor that torch can send, and a description by which two processes can compare them."""

import torch


class Tagged(torch.Tensor):
    pass


class TaggedParameter(torch.nn.Parameter):
    pass


def all_dtypes():
    """Quantized dtypes need more than a view of bytes, and torch cannot send them."""
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    return sorted((d for d in dtypes if not str(d).startswith(("torch.qint", "torch.quint"))), key=str)


def grid():
    return torch.arange(24.0).reshape(4, 6)


def inference_tensor():
    with torch.inference_mode():
        return grid()


def tagged():
    tensor = grid().as_subclass(Tagged)
    tensor.label = "kept"
    return tensor


KINDS = {
    "contiguous": grid,
    "scalar": lambda: torch.tensor(2.5),
    "one byte": lambda: torch.tensor([7], dtype=torch.uint8),
    "odd length": lambda: torch.arange(100_003).to(torch.uint8),
    "transposed": lambda: grid().t(),
    "offset": lambda: grid()[2:, 1:],
    "stepped": lambda: grid()[::2, ::3],
    "expanded": lambda: torch.arange(3.0).expand(5, 3),
    "overlapping": lambda: torch.arange(9.0).unfold(0, 4, 1),
    "diagonal": lambda: grid().diagonal(1),
    "odd unit stride": lambda: grid().as_strided((1, 6), (17, 1)),
    "channels last": lambda: grid().reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    "many dimensions": lambda: grid().reshape(*[1] * 30, 4, 6),
    "reinterpreted": lambda: grid().view(torch.int16)[1:, 1:],
    "real part": lambda: torch.complex(grid(), -grid()).real,
    "from numpy": lambda: torch.from_numpy(grid().numpy().copy()),
    "from buffer": lambda: torch.frombuffer(bytearray(range(17)), dtype=torch.uint8, offset=1),
    "empty": lambda: torch.empty(0),
    "empty with a shape": lambda: torch.empty(3, 0, 2, dtype=torch.int16),
    "empty slice": lambda: grid()[2:2],
    "requires grad": lambda: grid().requires_grad_(),
    "parameter": lambda: torch.nn.Parameter(grid()),
    "frozen parameter": lambda: torch.nn.Parameter(grid(), requires_grad=False),
    "integer parameter": lambda: torch.nn.Parameter(torch.arange(3), requires_grad=False),
    "empty parameter": lambda: torch.nn.Parameter(),
    "subclass": tagged,
    "inference": inference_tensor,
    "meta": lambda: torch.empty(4, 6, device="meta")[1:, ::2],
    "meta parameter": lambda: torch.nn.Parameter(torch.empty(3, device="meta")),
    "sparse coo": lambda: grid().to_sparse(),
    "sparse uncoalesced": lambda: torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (3,)),
    "sparse hybrid": lambda: grid().to_sparse(1),
    "sparse without entries": lambda: torch.zeros(3, 3).to_sparse(),
    "sparse csr": lambda: grid().to_sparse_csr(),
    "sparse csc": lambda: grid().to_sparse_csc(),
    "sparse bsr": lambda: grid().to_sparse_bsr((2, 2)),
    "sparse bsc": lambda: grid().to_sparse_bsc((2, 2)),
    "nested": lambda: torch.nested.nested_tensor([grid(), grid()[:2]]),
}


def describe(tensor):
    facts = {name: getattr(tensor, name) for name in ("dtype", "device", "requires_grad", "is_leaf", "is_nested")}
    facts.update(cls=type(tensor).__name__, layout=str(tensor.layout), label=getattr(tensor, "label", None))
    if tensor.is_nested:
        return facts | {"values": [part.tolist() for part in tensor.unbind()]}
    facts["shape"] = tuple(tensor.shape)
    if tensor.layout != torch.strided:
        return facts | {"values": tensor.to_dense().tolist(), "coalesced": tensor.is_sparse and tensor.is_coalesced()}
    facts.update(stride=tensor.stride(), offset=tensor.storage_offset(), nbytes=tensor.untyped_storage().nbytes())
    return facts if tensor.is_meta else facts | {"values": tensor.tolist()}
