"""A read-only sequence whose items are pickled into one block, so that reading them writes to no shared page.

The block holds the pickles end to end, and after them the offset of each and of their end.
"""

from __future__ import annotations

import array
import ctypes
import io
import operator
import pickle
import struct
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self, TypeVar, overload

import torch

from .._base.extension import lib, native
from .._codec import Block, ByValue, encode_into, register
from .._memory import block_with
from .._tensors import devices

T = TypeVar("T", covariant=True)

_BOUNDS = struct.Struct("=QQ")
_OFFSET_BYTES = 8


class _Bytes:
    """Bytes that never change. They go to another process as a handle, and into any other pickle by value."""

    view: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return share_bytes, (bytes(self.view[:]),)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _PooledBytes(_Bytes):
    def __init__(self, lease: native.Lease) -> None:
        self.lease, self.view = lease, memoryview(lease).toreadonly()


class _StorageView:
    """Asks for the address at each read, since torch moves a shared storage when the sharing strategy has changed."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage

    def whole(self) -> memoryview:
        return memoryview((ctypes.c_char * self.storage.nbytes()).from_address(self.storage.data_ptr())).cast("B")

    def __getitem__(self, span: slice) -> bytes:
        return bytes(self.whole()[span])


class _TorchBytes(_Bytes):
    """In torch's own shared memory, for where the pool is off."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.view = _StorageView(storage)


def share_bytes(data: bytes | memoryview | native.Lease) -> _Bytes:
    """A lease is taken as it is, and any other buffer is copied."""
    if devices.host.has_pool:
        return _PooledBytes(data if isinstance(data, native.Lease) else block_with(data))
    shared = _TorchBytes(torch.UntypedStorage(len(memoryview(data))).share_memory_())
    shared.view.whole()[:] = data
    return shared


share_bytes.__module__ = "zerolink_mp._shared_list"  # the name under which stored pickles know it


def _reduce_pooled(owner: object, shared: _PooledBytes) -> tuple[Any, ...]:
    return share_bytes, (Block(shared.lease, lib.ZL_DATA),)


register(_PooledBytes, send=_reduce_pooled, split=_reduce_pooled)
# Where these exist, the pool is off and ForkingPickler does not use the kinds.
ForkingPickler.register(_TorchBytes, lambda shared: (_TorchBytes, (shared.view.storage,)))


class SharedList(Sequence[T]):
    """A read-only sequence that is kept once for all processes, however many of them read it.

    Each item is pickled at the start, and each read unpickles a new copy of it. A slice is a list.
    """

    __module__ = "zerolink_mp"

    def __init__(self, iterable: Iterable[T] = (), /) -> None:
        if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"SharedList() takes an iterable of items, not {type(iterable).__name__}")
        file, offsets, owner = io.BytesIO(), array.array("Q", [0]), ByValue()
        for item in iterable:
            try:
                encode_into(file, item, owner)
            except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
                raise TypeError(
                    f"cannot put item {len(offsets) - 1} in a SharedList: {str(error).rstrip('.')}. Each item must "
                    "pickle, so store plain data, such as a path, and make the object from it when it is read."
                ) from error
            offsets.append(file.tell())
        self._length, self._offsets_at = len(offsets) - 1, file.tell()
        file.write(offsets)
        self._bytes = share_bytes(file.getbuffer())

    def __len__(self) -> int:
        return self._length

    def _read(self, index: int) -> Any:
        view, at = self._bytes.view, self._offsets_at + index * _OFFSET_BYTES
        start, end = _BOUNDS.unpack(view[at : at + _BOUNDS.size])
        return pickle.loads(view[start:end])

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return list(map(self._read, range(self._length)[index]))
        try:
            position = operator.index(index)
        except TypeError:
            raise TypeError(f"SharedList indices must be integers or slices, not {type(index).__name__}") from None
        if not -self._length <= position < self._length:
            raise IndexError(f"index {position} is out of range for a SharedList of {self._length} items")
        return self._read(position % self._length)

    def __iter__(self) -> Iterator[T]:
        return map(self._read, range(self._length))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SharedList | list):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __repr__(self) -> str:
        return f"<SharedList of {self._length} items>"
