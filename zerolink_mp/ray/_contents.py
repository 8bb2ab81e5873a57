"""Taking an object apart into a pickle and bare tensors, so that the two can travel by different ways."""

from __future__ import annotations

import ctypes
import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray
import torch
from ray.actor import ActorHandle
from ray.cloudpickle import CloudPickler
from torch.multiprocessing import reductions as torch_reductions

from .._memory import ENABLED, native
from .._shared_list import PooledBytes, share_bytes
from .._tensors import rebuild, torch_compat
from .._tensors.reduce import Reduced

_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class Skeleton(NamedTuple):
    """An object without its tensors' data."""

    pickled: bytes
    references: list[Any]
    """Object references and actor handles. Ray counts them only where its own serialiser meets them."""


class Contents(NamedTuple):
    skeleton: Skeleton
    tensors: list[torch.Tensor]
    """Each is strided, not empty and on the host or a GPU, with no autograd, attributes or lazy bits."""

    def assemble(self) -> Any:
        return _Assembler(self).load()


def take_apart(obj: object) -> Contents:
    buffer = io.BytesIO()
    splitter = _Splitter(buffer)
    splitter.dump(obj)
    return Contents(Skeleton(buffer.getvalue(), splitter.references), splitter.tensors)


def bytes_of(storage: torch.UntypedStorage, start: int, end: int) -> torch.Tensor:
    return torch_compat.view_on_device(storage, torch.uint8, start, (end - start,), (1,))


def buffer_over(host_bytes: torch.Tensor) -> memoryview:
    array: Any = (ctypes.c_char * host_bytes.numel()).from_address(host_bytes.data_ptr())
    array.owner = host_bytes
    return memoryview(array).cast("B")


def _slot(index: int) -> Any:
    raise pickle.UnpicklingError("this pickle lacks its tensors: only Contents.assemble() can load it")


def _dress(bare: torch.Tensor, requires_grad: bool, conj: bool, neg: bool) -> torch.Tensor:
    tensor = bare.detach()
    torch_compat.set_lazy_bits(tensor, conj, neg)
    return tensor.requires_grad_(requires_grad)


def _empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device_type: str) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device_type)


def _list_bytes(storage: torch.UntypedStorage) -> object:
    """What a SharedList keeps its items in."""
    lease = native.lease_of(storage) if ENABLED else None
    return share_bytes(buffer_over(bytes_of(storage, 0, storage.nbytes()))) if lease is None else PooledBytes(lease)


def _sparse(parts: list[torch.Tensor], shape: torch.Size, layout: torch.layout, coalesced: bool) -> torch.Tensor:
    options: dict[str, Any] = {"size": shape, "device": parts[-1].device, "check_invariants": False}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(parts[0], parts[1], parts[2], layout=layout, **options)


class _Splitter(CloudPickler):  # type: ignore[misc, unused-ignore]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self.references: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        """Parameters, subclasses and the rarer kinds reduce themselves to plain tensors or storages, and come back."""
        if type(obj) is torch.Tensor:
            return self._reduce_tensor(obj)
        if isinstance(obj, torch.TypedStorage):
            return torch_reductions.reduce_typed_storage(obj)
        if isinstance(obj, torch.UntypedStorage):
            return torch.Tensor.untyped_storage, (bytes_of(obj, 0, obj.nbytes()),)
        if type(obj) is PooledBytes:
            return _list_bytes, (native.storage_over(obj.lease),)
        if isinstance(obj, ray.ObjectRef | ActorHandle):
            self.references.append(obj)
            return _slot, (-len(self.references),)
        return super().reducer_override(obj)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Reduced:
        is_sparse = tensor.layout == torch.sparse_coo or tensor.layout in _COMPRESSED
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not (is_sparse or is_dense) or not (tensor.is_cpu or tensor.is_cuda):
            return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # type: ignore[no-any-return]
        dressing = tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
        if any(dressing) or vars(tensor):
            bare = _dress(tensor, False, False, False)
            return _dress, (bare, *dressing), vars(tensor), None, None, rebuild.set_attributes
        if is_sparse:  # Torch's own way would keep each one that it rebuilds in a global list.
            coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
            return _sparse, (torch_compat.parts(tensor), tensor.shape, tensor.layout, coalesced)
        if tensor.numel() == 0:
            return _empty, (tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type)
        self.tensors.append(tensor)
        return _slot, (len(self.tensors) - 1,)


class _Assembler(pickle.Unpickler):
    def __init__(self, contents: Contents) -> None:
        super().__init__(io.BytesIO(contents.skeleton.pickled))
        self._slots = [*contents.tensors, *reversed(contents.skeleton.references)]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _slot.__name__):
            return self._slots.__getitem__
        return super().find_class(module, name)
