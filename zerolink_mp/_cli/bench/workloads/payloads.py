"""What is sent, and how the receiver checks it."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

PAGE_BYTES = 4096

# Each message is filled with one of this many values, in turn. It is a prime, so that two messages that are a queue's
# length apart differ, and a block that is reused too early is noticed.
_STAMPS = 251

BytesOf = Callable[[Any], Any]
"""Views a received tensor, in whatever form its channel delivers it, as something that slices like ``bytes``."""


class CorruptMessageError(Exception):
    def __init__(self, index: int) -> None:
        super().__init__(f"message {index} did not arrive as it was sent, which is a fault in the transport")


class Payload(Protocol):
    """Makes numbered messages and checks them. Both are closures, to keep lookups out of the timed loops."""

    def maker(self) -> Callable[[int], Any]: ...

    def checker(self, bytes_of: BytesOf) -> Callable[[Any, int], None]: ...

    def tensors_in(self, message: Any) -> list[Any]: ...


@functools.cache
def view_maker(size_bytes: int) -> Callable[[int], ctypes.Array[ctypes.c_char]]:
    """A function that takes an address and returns a view of `size_bytes` there."""
    return (ctypes.c_char * size_bytes).from_address


def tensor_bytes(tensor: torch.Tensor) -> ctypes.Array[ctypes.c_char]:
    """View a contiguous CPU tensor's memory. Any torch operation would cost as much as a small message does."""
    return view_maker(tensor.nbytes)(tensor.data_ptr())


@dataclass(frozen=True)
class NewTensor:
    """A newly made tensor, filled with a byte that follows from the message's number."""

    size_bytes: int

    def maker(self) -> Callable[[int], torch.Tensor]:
        full, shape, uint8 = torch.full, (self.size_bytes,), torch.uint8
        return lambda index: full(shape, 1 + index % _STAMPS, dtype=uint8)

    def checker(self, bytes_of: BytesOf) -> Callable[[Any, int], None]:
        """Check the size, one byte of every page, and the last byte."""
        size_bytes = self.size_bytes
        pages = len(range(0, size_bytes, PAGE_BYTES))
        expected = [bytes([1 + stamp]) * (pages + 1) for stamp in range(_STAMPS)]

        def check(message: Any, index: int) -> None:
            data = bytes_of(message)
            if len(data) != size_bytes or data[::PAGE_BYTES] + data[-1:] != expected[index % _STAMPS]:
                raise CorruptMessageError(index)

        return check

    def tensors_in(self, message: Any) -> list[Any]:
        return [message]
