"""The methods of torch that must know about pooled storage. For a storage of torch's own each does what it did."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import has_torch_function_unary
from torch.utils.data import get_worker_info

from .._base.extension import native
from .._compat import storages, tensors
from .._memory.pool import MemoryPool
from . import layouts, placement

Method = Callable[..., Any]


def _patch(owner: type, name: str, make: Callable[[Method], Method]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(make(original)))


def _is_shared(original: Method) -> Method:
    return lambda self: native.lease_of(self) is not None or original(self)


def _share_storage(original: Method) -> Method:
    def share_memory_(self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if self.device.type == "cpu" and (placement.pool_storage(self) is not None or self.filename is not None):
            return self
        return original(self, *args, **kwargs)

    return share_memory_


def _share_tensor(original: Method) -> Method:
    """Moves by the tensor, and not just its storage. That shows more often that no NumPy view needs the old buffer.

    On torch 2.11 only a tensor can be moved.
    """

    def share_memory_(self: torch.Tensor) -> Any:
        ordinary = not has_torch_function_unary(self) and not layouts.is_wrapper(self)
        if ordinary and self.is_cpu and layouts.is_strided(self) and placement.pool_tensor(self) is not None:
            return self
        return original(self)

    return share_memory_


def _guard_move_out(original: Method) -> Method:
    def move_out(self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if (lease := native.lease_of(self)) is not None and MemoryPool(lease.pool).is_shared(lease.block):
            raise RuntimeError(
                f"{original.__name__}() would move this storage out of the zerolink_mp pool, and cut it off from "
                "the processes that share it. Send it through ForkingPickler, or call this on a clone()."
            )
        result = original(self, *args, **kwargs)
        if lease is not None:
            # A NumPy view may still point at the block.
            self._zerolink_lease = lease if storages.tensor_count(self) > 1 else None  # type: ignore[attr-defined]
        return result

    return move_out


def _fixed_layout(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    with tensors.without_overrides():
        if not layouts.has_storage(tensor) or tensor.is_nested:
            return None
        storage = tensor.untyped_storage()
        return (storage, tensor.storage_offset(), tensor.shape, tensor.stride()) if not storage.resizable() else None


def _restore_shape(original: Method) -> Method:
    """Torch sets the new shape before it finds that a storage cannot grow. A write would then reach the next block."""

    def resize(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        before = None if torch.compiler.is_dynamo_compiling() else _fixed_layout(self)
        if before is None:
            return original(self, *args, **kwargs)
        try:
            return original(self, *args, **kwargs)
        except RuntimeError:
            with tensors.without_overrides():
                tensors.repoint(self, *before)
            raise

    return resize


def _new_shared(original: Method) -> Any:
    def new_shared(cls: type, size: int, *, device: Any = "cpu") -> Any:
        if torch.device(device).type != "cpu":
            return original(size, device=device)
        storage = placement.new_storage(size)
        if get_worker_info() is None:  # torch's is all zeros; a worker needs none, since it writes every byte
            ctypes.memset(storage.data_ptr(), 0, size)
        return storage

    return classmethod(new_shared)


def install() -> None:
    storage = torch.UntypedStorage
    _patch(storage, "is_shared", _is_shared)
    _patch(storage, "share_memory_", _share_storage)
    for name in storages.moves_to_shared_memory() or ():
        _patch(storage, name, _guard_move_out)
    if (new_shared := storages.shared_allocation()) is not None:
        setattr(storage, new_shared, _new_shared(getattr(storage, new_shared)))
    _patch(torch.Tensor, "share_memory_", _share_tensor)
    for name in ("resize_", "resize_as_"):
        _patch(torch.Tensor, name, _restore_shape)
