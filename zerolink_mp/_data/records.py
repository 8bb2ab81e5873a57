"""A sample as a record of bytes, from which each read makes a new copy.

A record is the size of its head, a pickle, and then the values of the sample's larger tensors and arrays. Those stay
out of the pickle so that a read can copy them once, straight into their new memory.
"""

from __future__ import annotations

import ctypes
import functools
import io
import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._codec import ByValue, Encoder, encode_into
from .._tensors import layouts

Read = Callable[[int, int, int], bool]
"""Takes a place in the record, an address and a size, and copies. False if the record is no longer there."""
_Fill = Callable[[int, int, int], None]

_SIZE_BYTES = 8
_FIRST_READ_BYTES = 4096
_INLINE_BYTES = 1024


class RecordGoneError(Exception):
    pass


def _fill(fill: _Fill, values: bytes | int, address: int, nbytes: int) -> None:
    """`values` is the bytes themselves, or their place after the head."""
    if isinstance(values, int):
        fill(values, address, nbytes)
    else:
        ctypes.memmove(address, values, nbytes)


def _tensor(fill: _Fill, values: bytes | int, shape: Any, strides: Any, dtype: str) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
    _fill(fill, values, tensor.data_ptr(), tensor.nbytes)
    return tensor


def _array(fill: _Fill, values: bytes | int, shape: Any, axes: Any, dtype: str) -> Any:
    import numpy

    array = numpy.empty(shape, dtype)
    _fill(fill, values, array.ctypes.data, array.nbytes)
    return array if axes is None else array.transpose(axes)


class _Encoder(Encoder):
    """Keeps the order of a tensor's or an array's axes in memory, as ``clone()`` does."""

    def __init__(self, values: list[Any], file: Any, protocol: int) -> None:
        # This buffer stands for the function that reads values. `decode` gives that for each out-of-band buffer.
        self._fill = fill = pickle.PickleBuffer(bytearray())
        super().__init__(file, protocol, buffer_callback=lambda buffer: buffer is not fill)
        self._values, self._end = values, 0

    def _place(self, source: Any, address: int, nbytes: int) -> bytes | int:
        if nbytes <= _INLINE_BYTES:
            return ctypes.string_at(address, nbytes)
        self._values.append((source, address, nbytes))
        self._end += nbytes
        return self._end - nbytes

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and _is_bare(obj):
            if not _is_packed(obj):
                obj = obj.clone()
            values = self._place(obj, obj.data_ptr(), obj.nbytes)
            return _tensor, (self._fill, values, tuple(obj.shape), obj.stride(), str(obj.dtype).removeprefix("torch."))
        if type(obj) is getattr(sys.modules.get("numpy"), "ndarray", None):
            return self._reduce_array(obj)
        return super().reducer_override(obj)

    def _reduce_array(self, array: Any) -> Any:
        if array.dtype.kind not in "biufc" or array.dtype.metadata:
            return array.__reduce_ex__(4)  # under protocol 5 it would come back as a view, and perhaps read-only
        axes = None
        if not array.flags.c_contiguous:
            array = array.copy("K")
            order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            if not array.flags.c_contiguous:
                array, axes = array.transpose(order), tuple(map(order.index, range(array.ndim)))
        values = self._place(array, array.ctypes.data, array.nbytes)
        return _array, (self._fill, values, array.shape, axes, array.dtype.str)


def _is_bare(tensor: torch.Tensor) -> bool:
    """Whether its layout and its bytes say all about it. The codec stores any other."""
    if not (tensor.is_cpu and layouts.is_dense(tensor) and layouts.has_storage(tensor)):
        return False
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or vars(tensor) or not tensor.data_ptr():
        return False
    return layouts.byte_span(tensor)[1] <= tensor.untyped_storage().nbytes()


def _is_packed(tensor: torch.Tensor) -> bool:
    """Whether its items fill a range of memory, each once."""
    items = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != items:
            return False
        items *= size
    return True


def encode(sample: object) -> bytes:
    values: list[tuple[object, int, int]] = []  # each with the object that keeps its memory
    encoder: Any = functools.partial(_Encoder, values)
    encode_into(file := io.BytesIO(), sample, ByValue(), encoder)
    head_bytes = (_SIZE_BYTES + file.tell()).to_bytes(_SIZE_BYTES, "little")
    buffers: list[Any] = [(ctypes.c_char * nbytes).from_address(address) for _, address, nbytes in values]
    return b"".join([head_bytes, file.getbuffer(), *buffers])


def _address_of(buffer: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def decode(read: Read, nbytes: int) -> Any:
    """Raises `RecordGoneError` if a read fails."""

    def read_head(size: int) -> bytearray:
        if not read(0, _address_of(head := bytearray(size)), size):
            raise RecordGoneError
        return head

    def fill(start: int, address: int, size: int) -> None:
        if not read(head_bytes + start, address, size):
            raise RecordGoneError

    head = read_head(min(nbytes, _FIRST_READ_BYTES))
    if (head_bytes := int.from_bytes(head[:_SIZE_BYTES], "little")) > len(head):
        head = read_head(head_bytes)
    return pickle.loads(memoryview(head)[_SIZE_BYTES:], buffers=itertools.repeat(fill))


def decode_bytes(record: bytes) -> Any:
    base = ctypes.cast(record, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
    return decode(lambda start, address, size: bool(ctypes.memmove(address, base + start, size)), len(record))
