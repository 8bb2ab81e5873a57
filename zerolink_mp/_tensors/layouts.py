"""How a tensor lies in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._compat import tensors as compat


class Layout(NamedTuple):
    """How a dense tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, start_bytes: int = 0) -> Layout:
        """With `start_bytes`, as it lies in a copy of its storage from that byte on."""
        offset = int(tensor.storage_offset()) - start_bytes // tensor.itemsize
        return cls(tensor.dtype, offset, tuple(tensor.shape), tensor.stride())


def view(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def storage_of(item: torch.Tensor | torch.UntypedStorage) -> torch.UntypedStorage:
    return item.untyped_storage() if isinstance(item, torch.Tensor) else item


def bytes_of(storage: torch.UntypedStorage, start: int = 0, end: int | None = None) -> torch.Tensor:
    return view(storage, torch.uint8, start, ((storage.nbytes() if end is None else end) - start,), (1,))


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a storage and a `Layout` say all about its values."""
    return is_strided(tensor) and not tensor.is_quantized


def has_storage(tensor: torch.Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:  # sparse, or a wrapper of torch.func
        return False
    return True


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor only stands for others, and has no memory of its own."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and hasattr(tensor, "__tensor_flatten__")


def components(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The strided tensors whose storages hold this tensor's data. None are listed if they cannot be found."""
    if is_wrapper(tensor):
        names = tensor.__tensor_flatten__()[0]  # type: ignore[attr-defined]
        return [component for name in names for component in components(getattr(tensor, name))]
    if tensor.layout == torch.sparse_coo:
        return [] if (take_apart := compat.sparse_components()) is None else list(take_apart(tensor))
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return [tensor.detach().values() if tensor.is_nested else tensor]


def byte_span(tensor: torch.Tensor) -> tuple[int, int]:
    """From the first to beyond the last byte of its storage that a strided tensor covers."""
    start = int(tensor.storage_offset())
    if tensor.is_contiguous():
        return (start_bytes := start * tensor.itemsize), start_bytes + tensor.nbytes
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.itemsize, (start + reach + 1 if tensor.numel() else start) * tensor.itemsize


def checked_span(tensor: torch.Tensor) -> tuple[int, int]:
    """`byte_span`, for a tensor that is about to be sent."""
    span, nbytes = byte_span(tensor), tensor.untyped_storage().nbytes()
    if tensor.numel() and span[1] > nbytes:
        raise RuntimeError(
            f"cannot send a tensor of shape {list(tensor.shape)}: it needs {span[1]} bytes, and its storage has "
            f"{nbytes}. Its storage was shrunk, or it was given as out= to an operation that could not resize it."
        )
    return span
