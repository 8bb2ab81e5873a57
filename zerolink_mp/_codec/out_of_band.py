"""Taking very large buffers out of a pickle, so that its reader can copy them faster than the unpickler would.

The unpickler copies with the GIL held, into memory that faults in 4 KiB at a time. The item arrives the same.
"""

from __future__ import annotations

import pickle
from typing import Any

from .._base.extension import native

_LEAST_BYTES = 4 << 20  # so that a whole huge page lies inside, wherever it starts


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
