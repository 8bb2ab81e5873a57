"""Storing a tensor in a SharedList as just its own values. Torch would store the whole storage, even for one row."""

import copyreg
import ctypes
from typing import Any

import torch

from .._compat import tensors as compat
from . import layouts


def _rebuild_tensor(
    data: bytes, dtype: torch.dtype, shape: tuple[int, ...], requires_grad: bool = False
) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


_rebuild_tensor.__module__ = "zerolink_mp._shared_list"  # the name under which stored pickles know it


def _arguments_for(tensor: torch.Tensor) -> tuple[Any, ...]:
    with compat.without_overrides():
        copy = torch.Tensor.detach(tensor).clone(memory_format=torch.contiguous_format)  # resolves conj() and neg()
        data = bytes((ctypes.c_char * copy.nbytes).from_address(copy.data_ptr())) if copy.numel() else b""
        return (data, copy.dtype, tuple(copy.shape)) + (True,) * tensor.requires_grad


def _is_storage_of(tensor: torch.Tensor, arguments: tuple[Any, ...]) -> bool:
    """Whether these are the arguments from which torch rebuilds this very tensor, over its whole storage."""
    with compat.without_overrides():
        if len(arguments) < 4 or not isinstance(arguments[0], torch.TypedStorage | torch.UntypedStorage):
            return False
        storage = getattr(arguments[0], "_untyped_storage", arguments[0])
        return storage is tensor.untyped_storage() and arguments[1:4] == layouts.Layout.of(tensor)[1:]


def store_tensor(owner: object, tensor: torch.Tensor) -> Any:
    cls = type(tensor)
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # its storage may not be where its values are
        return NotImplemented
    with compat.without_overrides():
        if not (tensor.is_cpu and layouts.is_strided(tensor)):
            return NotImplemented
        is_bare = cls is torch.Tensor and not vars(tensor)
        if tensor.is_quantized:
            return tensor.clone().__reduce_ex__(5) if is_bare else NotImplemented
        if is_bare:
            return _rebuild_tensor, _arguments_for(tensor)
        if cls in copyreg.dispatch_table or tensor.untyped_storage().nbytes() < tensor.nbytes:
            return NotImplemented
    # The class and the attributes go torch's way, or the subclass's own. Only the call for the values is exchanged.
    match reduced := tensor.__reduce_ex__(5):
        case (rebuild, (_, reduced_cls, tuple(arguments), state), *rest) if reduced_cls is cls and _is_storage_of(
            tensor, arguments
        ):
            return rebuild, (_rebuild_tensor, cls, _arguments_for(tensor), state), *rest
    return reduced
