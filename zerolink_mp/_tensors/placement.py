"""Getting storages into the pool: born there, or moved there in place."""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Sequence

import torch

from .._memory import lib, native
from . import torch_compat

_repointing = threading.RLock()


def new_storage(nbytes: int) -> torch.UntypedStorage:
    # An empty storage has nothing to share, and stays resizable, as programs that use it for `out=` expect.
    return native.storage_over(native.allocate(nbytes, lib.ZL_DATA)) if nbytes else torch.UntypedStorage(0)


def new_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """`strides` must leave no gaps."""
    return torch_compat.view(new_storage(math.prod(shape) * dtype.itemsize), dtype, 0, shape, strides)


def is_strided_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def byte_span(tensor: torch.Tensor) -> tuple[int, int]:
    """From the first to beyond the last byte of its storage that a strided tensor covers."""
    start = int(tensor.storage_offset())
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


def is_aliased_elsewhere(storage: torch.UntypedStorage) -> bool:
    """Whether other processes, or a file, may see this memory without our knowing. Moving it would cut them off."""
    return storage.filename is not None or torch_compat.in_torch_shared_memory(storage)


def pool_storage(storage: torch.UntypedStorage, tensor: torch.Tensor | None = None) -> native.Lease | None:
    """Moves a host storage into the pool, if it is not there yet. None if it must stay where it is.

    `tensor` is a tensor that is known to use the storage.
    """
    if (lease := native.lease_of(storage)) is not None:
        return lease
    if storage.nbytes() == 0 or is_aliased_elsewhere(storage) or torch_compat.swap_data_pointers is None:
        return None
    # Tensor.numpy() makes a storage unresizable, and its array keeps a tensor of its own.
    may_have_numpy_view = not storage.resizable() and torch_compat.tensor_count(storage) > (tensor is not None)
    return native.move(storage, may_have_numpy_view)


def _references(storage: torch.UntypedStorage) -> int:
    return sys.getrefcount(storage)


def is_only_user(tensor: torch.Tensor) -> bool:
    """Whether nothing else has the tensor's storage. The caller must not have it either."""
    storage, unshared = tensor.untyped_storage(), torch.empty(1, device="cpu")
    yardstick = unshared.untyped_storage()
    return torch_compat.tensor_count(storage) <= 1 and _references(storage) <= _references(yardstick)


def _pool_by_repointing(tensor: torch.Tensor) -> native.Lease | None:
    """Torch 2.11 cannot move a storage, but a tensor that is its only user can be given another."""
    with _repointing:
        if (lease := native.lease_of(tensor.untyped_storage())) is not None or not is_only_user(tensor):
            return lease
        storage = tensor.untyped_storage()
        if storage.nbytes() == 0 or is_aliased_elsewhere(storage) or tensor.is_quantized:
            return None
        lease = native.copy_of(storage)
        offset = int(tensor.storage_offset())
        torch_compat.repoint(tensor, native.storage_over(lease), offset, tensor.shape, tensor.stride())
        return lease


def pool_tensor(tensor: torch.Tensor) -> native.Lease | None:
    """As `pool_storage`, for a strided host tensor."""
    if torch_compat.swap_data_pointers is None:
        return _pool_by_repointing(tensor)
    return pool_storage(tensor.untyped_storage(), tensor)


def _after_fork() -> None:
    global _repointing
    _repointing = threading.RLock()
    native.moving.clear()


def install() -> None:
    plain = {
        2: (torch.float32, torch.float16, torch.float64),
        4: (torch.bfloat16,),
        0: (torch.int64, torch.int32, torch.int16, torch.int8),
        1: (torch.uint8,),
        6: (torch.bool,),
    }  # by DLPack type code
    torch.UntypedStorage._zerolink_lease = None  # type: ignore[attr-defined]
    rows = tuple((dtype, code, dtype.itemsize) for code, dtypes in plain.items() for dtype in dtypes)
    native.bind_tensors(torch_compat.dlpack_exchange_api, rows)
    native.bind(
        tensor_type=torch.Tensor,
        tensor_base=torch_compat.TensorBase,
        storage_base=torch_compat.StorageBase,
        from_weak=torch_compat.storage_from_weak,
        free_weak=torch_compat.free_weak_storage,
        swap=torch_compat.swap_data_pointers,
        view=torch_compat.view,
        use_count=torch_compat.storage_use_count,
        pool_unusual=pool_tensor,
    )
    os.register_at_fork(after_in_child=_after_fork)
