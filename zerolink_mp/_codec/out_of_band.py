"""Taking very large buffers out of a pickle, so that its reader can copy them faster than the unpickler would.

The unpickler copies with the GIL held, into memory that faults in 4 KiB at a time. The item arrives the same.
"""

from __future__ import annotations

import functools
import pickle
import pickletools
from collections.abc import Callable
from typing import Any

from .._base.extension import native

_LEAST_BYTES = 4 << 20  # so that a whole huge page lies inside, wherever it starts
_UNFRAMED_BYTES = 64 << 10  # from this size, the pickler writes a buffer outside any frame
_LENGTH_BYTES = {pickle.FRAME: 8, pickle.BYTEARRAY8: 8, pickle.BINBYTES: 4, pickle.BINBYTES8: 8, pickle.BINUNICODE: 4}


def split(parts: list[Any]) -> tuple[list[Any], list[int]]:
    """The parts with those buffers moved to the end, and the sizes of those."""
    stream, buffers, sizes = parts[:1], [], []
    for part in parts[1:]:
        # The pickler writes such a buffer's header outside any frame, at the end of the part before it.
        if type(part) is not bytes and (size := memoryview(part).nbytes) >= _LEAST_BYTES:
            header = pickle.BYTEARRAY8 + size.to_bytes(8, "little")
            if stream[-1].endswith(header):
                stream[-1] = stream[-1].removesuffix(header) + pickle.NEXT_BUFFER
                buffers.append(part)
                sizes.append(size)
                continue
        stream.append(part)
    return stream + buffers, sizes


def loads(block: native.Lease, sizes: list[int]) -> Any:
    """Loads the joined parts that `split` gave."""
    buffers, start = [], block.nbytes - sum(sizes)
    for size in sizes:
        buffers.append(native.copy_out(block, start, size))
        start += size
    return pickle.loads(block, buffers=buffers)


class _Cursor:
    """As much of a file as `pickletools` needs, over a block that a BytesIO would copy."""

    def __init__(self, block: native.Lease) -> None:
        self.view, self.at = memoryview(block), 0

    def read(self, size: int) -> bytes:
        self.at += size
        return bytes(self.view[self.at - size : self.at])

    def readline(self) -> bytes:
        line = b""
        while not line.endswith(b"\n") and (byte := self.read(1)):
            line += byte
        return line


def prepare(block: native.Lease) -> Callable[[], Any]:
    """For any pickle: copies its large buffers out without the GIL, and returns what does the rest of the loading."""
    stream: list[bytes | memoryview] = []
    cursor, buffers, kept_from = _Cursor(block), [], 0
    while (opcode := cursor.read(1)) not in (pickle.STOP, b""):  # a frame may hide the STOP
        start = cursor.at - 1
        if opcode in _LENGTH_BYTES:
            size = int.from_bytes(cursor.read(_LENGTH_BYTES[opcode]), "little")
            cursor.at += size
            if size >= _UNFRAMED_BYTES and opcode not in (pickle.FRAME, pickle.BINUNICODE):
                buffers.append(native.copy_out(block, cursor.at - size, size, opcode != pickle.BYTEARRAY8))
                stream += [cursor.view[kept_from:start], pickle.NEXT_BUFFER]
                kept_from = cursor.at
        elif (argument := pickletools.code2op[opcode.decode("latin-1")].arg) is not None:  # type: ignore[attr-defined]
            argument.reader(cursor)
    data = b"".join([*stream, cursor.view[kept_from:]]) if buffers else block
    return functools.partial(pickle.loads, data, buffers=buffers)
