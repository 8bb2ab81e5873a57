"""Taking an object apart into a pickle and bare tensors, so that the two can travel by different ways."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray
import torch
from ray.actor import ActorHandle
from ray.cloudpickle import CloudPickler

from .._base.calls import Reduced
from .._codec import Aside, Block, Decoder, Encoder, encode, owners
from .._tensors import devices, layouts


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
        return Decoder(self.skeleton.pickled, [*self.tensors, *reversed(self.skeleton.references)]).load()


def take_apart(obj: object) -> Contents:
    pickled = encode(obj, aside := _Aside(), _Encoder)
    return Contents(Skeleton(pickled, aside.references), aside.items)


def buffer_over(host_bytes: torch.Tensor) -> memoryview:
    array: Any = (ctypes.c_char * host_bytes.numel()).from_address(host_bytes.data_ptr())
    array.owner = host_bytes
    return memoryview(array).cast("B")


def _empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device_type: str) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device_type)


def _block_or_buffer(storage: torch.UntypedStorage) -> object:
    """What arrives for a block: a lease on it, or just its bytes in a process that has no pool for tensors."""
    return devices.host.lease_of(storage) or buffer_over(layouts.bytes_of(storage))


class _Aside(Aside):
    """Collects tensors that have data in `items`, and Ray's object references and actor handles in `references`.

    A reference's placeholder has a negative index, from -1 down, so that one list can serve both when decoding.
    """

    def __init__(self) -> None:
        super().__init__()
        self.references: list[Any] = []

    def set_aside(self, item: Any) -> Reduced:
        if isinstance(item, ray.ObjectRef | ActorHandle):
            self.references.append(item)
            return owners.placeholder, (-len(self.references),)
        if isinstance(item, Block):
            return _block_or_buffer, (devices.host.storage_over(item.lease),)
        if item.numel() == 0 or item.is_meta:
            return _empty, (item.shape, item.stride(), item.dtype, item.device.type)
        if not (item.is_cpu or item.is_cuda):
            raise TypeError(f"cannot send a tensor on {item.device} through zerolink_mp.ray. Send tensor.cpu().")
        return super().set_aside(item)


class _Encoder(Encoder, CloudPickler):  # type: ignore[misc, unused-ignore]
    """Leaves the types that our codec does not know to Ray's pickler, which can also send lambdas and classes."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ray.ObjectRef | ActorHandle):
            return self.owner.set_aside(obj)
        reduced = super().reducer_override(obj)
        return CloudPickler.reducer_override(self, obj) if reduced is NotImplemented else reduced
