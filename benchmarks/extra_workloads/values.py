"""Large messages that are not tensors, and so arrive as copies. Each is newly made, and stamped as a tensor is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
from PIL import Image
from workloads.payloads import PAGE_BYTES, BytesOf, CorruptMessageError, NewTensor


def _stamp(index: int) -> int:
    return 1 + index % 251


@dataclass(frozen=True)
class NewBytes:
    size_bytes: int

    def make(self, index: int) -> Any:
        return bytes([_stamp(index)]) * self.size_bytes

    def maker(self) -> Callable[[int], Any]:
        return self.make

    def checker(self, bytes_of: BytesOf) -> Callable[[Any, int], None]:
        return NewTensor(self.size_bytes).checker(lambda message: message)

    def tensors_in(self, message: Any) -> list[Any]:
        return []


class NewArray(NewBytes):
    def make(self, index: int) -> Any:
        return numpy.full(self.size_bytes, _stamp(index), numpy.uint8)

    def checker(self, bytes_of: BytesOf) -> Callable[[Any, int], None]:
        def check(message: Any, index: int) -> None:
            stamp = _stamp(index)
            if len(message) != self.size_bytes or message[-1] != stamp or (message[::PAGE_BYTES] != stamp).any():
                raise CorruptMessageError(index)

        return check


class NewImage(NewBytes):
    """A PIL image with a page in each row, which is checked by its first column."""

    def make(self, index: int) -> Any:
        return Image.new("RGBA", (PAGE_BYTES // 4, self.size_bytes // PAGE_BYTES), (_stamp(index),) * 4)

    def checker(self, bytes_of: BytesOf) -> Callable[[Any, int], None]:
        rows = self.size_bytes // PAGE_BYTES

        def check(message: Any, index: int) -> None:
            column = message.crop((0, 0, 1, rows)).tobytes()
            if message.size != (PAGE_BYTES // 4, rows) or column != bytes([_stamp(index)]) * 4 * rows:
                raise CorruptMessageError(index)

        return check
