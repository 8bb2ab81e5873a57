"""The FIFO on which a process selects when it cannot use its queue's pipe. `_native/channels/bell.c` keeps it rung."""

from __future__ import annotations

import os

from .._base.extension import native


def open_fifo(lease: native.Lease) -> tuple[object, int, bytes, bytes]:
    """What keeps the block's FIFO in place, a descriptor for it, and its path: the shared folder's, and the rest."""
    from .._memory import registry

    entry = registry.for_block(lease)
    ends = entry.open_bell()
    try:
        path = os.readlink(link := b"/proc/self/fd/%d" % ends[0])
        parent = os.path.dirname(os.path.dirname(path))
        return entry, os.open(link, os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC), parent, path[len(parent) :].lstrip(b"/")
    finally:
        for end in ends:
            os.close(end)
