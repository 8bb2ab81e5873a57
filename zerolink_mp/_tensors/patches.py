"""The methods of torch that must know about pooled storage. For a storage of torch's own each does what it did."""

import ctypes
import functools
import types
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


class _StandIn:
    """A method of ours that passes for the one that it replaces, in all but ``is``.

    A plain function could not equal the original. Torch hands ``__torch_function__`` whatever the class has now, and
    libraries look that up in tables which they may have filled before our import.
    """

    def __init__(self, owner: type, name: str, replacement: Method) -> None:
        original = getattr(owner, name)
        functools.update_wrapper(self, original)
        self._place, self._original = (owner, name), original
        self._replacement = functools.wraps(original)(replacement)
        # Compiled, a replacement would lose its checks, or call itself without end.
        if (exempt := tensors.compiler_exemption()) is not None:
            for function in (replacement, _StandIn.__get__, _StandIn.__call__):
                exempt(function)

    def __get__(self, instance: object, owner: type | None = None) -> Method:
        return self if instance is None else types.MethodType(self._replacement, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """torch.compile finds the methods of a tensor with ``isinstance``."""
        return self._original.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._original == other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        """Names only torch, so a program without this package loads it too."""
        return getattr, self._place


def patch(owner: type, name: str, make: Callable[[Method], Method]) -> None:
    """Replaces a method by what `make` returns for it."""
    setattr(owner, name, _StandIn(owner, name, make(getattr(owner, name))))


def _is_shared(original: Method) -> Method:
    return lambda self: native.lease_of(self) is not None or original(self)


def _share_storage(original: Method) -> Method:
    def share_memory_(self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if self.device.type == "cpu" and (placement.pool_storage(self) is not None or self.filename is not None):
            return self
        return original(self, *args, **kwargs)

    return share_memory_


def _share_tensor(original: Method) -> Method:
    """Moves by the tensor, and not just its storage. That shows more often that no NumPy view needs the old buffer."""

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
        was_resizable, result = self.resizable(), original(self, *args, **kwargs)
        if lease is not None:
            native.forget_storage(self)
            if was_resizable:  # torch has taken the allocator and left the flag, so a resize would crash
                native.make_resizable(self)
            # A NumPy view may still point at the block.
            self._zerolink_lease = lease if storages.tensor_count(self) > 1 else None  # type: ignore[attr-defined]
        return result

    return move_out


class _Kept:
    """Keeps memory for the tensor behind an array. A copy of that tensor has memory of its own, and gets None."""

    def __init__(self, keeper: object) -> None:
        self.keeper = keeper

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _stay_resizable(original: Method) -> Method:
    """Torch protects an array by making its storage unresizable, which is not safe for a storage among other blocks.

    Here the array keeps the memory instead, and stays there if the storage leaves.
    """

    def numpy(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            # An override that wants the array calls this method again, with overrides switched off.
            keeper = None if has_torch_function_unary(self) else placement.keeper_of(storage := self.untyped_storage())
        except RuntimeError:  # it has no storage, and torch will say what that means
            keeper = None
        if keeper is None or not self.is_cpu:
            return original(self, *args, **kwargs)
        # If it is not resizable now, an array that did not come through here may count on that.
        was_resizable, array = storage.resizable(), original(self, *args, **kwargs)
        if not (self.is_conj() or self.is_neg()):  # else the array is over a copy
            array.base._zerolink_keeper = _Kept(keeper)
        if was_resizable:
            native.make_resizable(storage)
        return array

    return numpy


def _layout_to_restore(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    with tensors.without_overrides():
        if not layouts.has_storage(tensor) or tensor.is_nested:
            return None
        if (storage := tensor.untyped_storage()).resizable() and placement.keeper_of(storage) is None:
            return None
        return storage, tensor.storage_offset(), tensor.shape, tensor.stride()


def _restore_shape(original: Method) -> Method:
    """Torch sets the new shape before it finds that a storage cannot grow. A write would then reach the next block.

    That happens on a GPU, when memory runs out, and over memory that torch has borrowed, as from a block's array.
    """

    def resize(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        before = None if torch.compiler.is_dynamo_compiling() else _layout_to_restore(self)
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
    @functools.wraps(original.__func__)  # type: ignore[attr-defined]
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
    patch(storage, "is_shared", _is_shared)
    patch(storage, "share_memory_", _share_storage)
    for name in storages.moves_to_shared_memory() or ():
        patch(storage, name, _guard_move_out)
    if (new_shared := storages.shared_allocation()) is not None:
        setattr(storage, new_shared, _new_shared(getattr(storage, new_shared)))
    patch(torch.Tensor, "share_memory_", _share_tensor)
    if storages.resize_fields() is not None and tensors.compiler_exemption() is not None:
        patch(torch.Tensor, "numpy", _stay_resizable)
    for name in ("resize_", "resize_as_"):
        patch(torch.Tensor, name, _restore_shape)
