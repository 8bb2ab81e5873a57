"""Holding a writer back. A standard pipe does so by its small buffer, which short handles would take long to fill."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

from .._base import tracing
from .._base.extension import native

UNREAD_BYTES = 16 << 20
"""A large item waits while this much is unread. Below that, one of any size goes through."""

FIFO_BYTES, SOCKET_BYTES = 64 << 10, 256 << 10
"""No less than what the descriptor of a standard channel holds."""

FIRST_TENSOR_BYTES, OTHER_TENSOR_BYTES = 192, 32
"""Less than what the tensors of one item take in torch's pickle of it."""

_SHORTEST_NS, _LONGEST_NS = 50_000, 50_000_000


def weight(pickled_bytes: int, buffer_bytes: int) -> int:
    """A standard channel's buffer also bounds its unread tensors. So one counts for the same share of our limit."""
    return UNREAD_BYTES * pickled_bytes // buffer_bytes


def wait_until(has_room: Callable[[], bool], write_end: int) -> None:
    """Raises BrokenPipeError once `write_end` has no reader. As in a blocking write, no other green thread runs.

    It polls, because a reader that is a plain Connection would wake nobody. The reader has a backlog to work on
    meanwhile, and each sleep is short beside the wait so far.
    """
    start_ns = time.monotonic_ns()
    while not has_room():
        sleep_ns = (time.monotonic_ns() - start_ns) // 4
        native.sleep_unless_broken(write_end, min(max(sleep_ns, _SHORTEST_NS), _LONGEST_NS))


tracing.add(sys.modules[__name__], "wait_until", "wait")
