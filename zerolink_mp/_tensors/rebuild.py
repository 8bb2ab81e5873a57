"""What a receiver runs. Pickles name these functions."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from .._errors import HandleError, IntegrityError
from .._memory import ENABLED, lib, native
from .._memory.statistics import count
from . import torch_compat

_SEAL = struct.Struct("<QQI")  # the start and the end of a range of the block, and its CRC-32
_HANDLE_BYTES = 56


class Layout(NamedTuple):
    """How a strided tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, start_bytes: int = 0) -> Layout:
        """With `start_bytes`, as it lies in a copy of its storage from that byte on."""
        offset = int(tensor.storage_offset()) - start_bytes // tensor.itemsize
        return cls(tensor.dtype, offset, tuple(tensor.shape), tensor.stride())


def seal(lease: native.Lease, start: int, end: int) -> bytes:
    """What follows a storage's handle when ``verify`` is on."""
    return _SEAL.pack(start, end, zlib.crc32(memoryview(lease)[start:end]))


def _refuse() -> NoReturn:
    raise HandleError(
        "cannot receive a pooled tensor: the pool is off in this process. Set ZEROLINK_DISABLE for all or for none."
    )


def plain_tensor(handle: bytes) -> torch.Tensor:
    return native.rebuild(handle) if ENABLED else _refuse()


def lease(handle: bytes, kind: int) -> native.Lease:
    return native.claim(handle, kind) if ENABLED else _refuse()


def storage(handle: bytes) -> torch.UntypedStorage:
    claimed = native.claim(handle, lib.ZL_DATA) if ENABLED else _refuse()
    if sent := handle[_HANDLE_BYTES:]:
        start, end, _ = _SEAL.unpack(sent)
        if seal(claimed, start, end) != sent:
            count(lib.ZL_INTEGRITY_FAILURES)
            del claimed  # or the traceback would hold the block
            raise IntegrityError(
                f"a tensor of {end - start} bytes changed between its send and its receipt. A sent tensor is the same "
                "memory on both sides, so do not refill it after put(): send a clone(), or make a new one each time."
            )
    return native.storage_over(claimed)


def strided_tensor(over: torch.UntypedStorage, layout: Layout, parameter: bool, requires_grad: bool) -> torch.Tensor:
    tensor = torch_compat.view(over, *layout)
    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


def with_lazy_bits(rebuild: Callable[..., torch.Tensor], arguments: tuple[Any, ...], conj: bool, neg: bool) -> Any:
    tensor = rebuild(*arguments)
    torch_compat.set_lazy_bits(tensor, conj, neg)
    return tensor


def set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def failure(error: Exception) -> NoReturn:
    raise error
