"""What Python reads of a handle. ``zl_handle_t`` in ``_native/layout/layout.h`` is the whole of it."""

import struct

SIZE_BYTES = 56
"""Without the extra bytes that may follow."""

BLOCK = slice(4, 24)
"""The part that tells its block from any other."""


def block_of(handle: bytes) -> tuple[int, int, int]:
    """The block's number, its pool's id and its generation."""
    return struct.unpack("<IQQ", handle[BLOCK])
