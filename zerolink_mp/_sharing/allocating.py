"""The public call that makes ordinary operations allocate in the pool."""

import contextlib
from collections.abc import Callable
from typing import Any

from .._codec import given_arrays
from .._memory.fallbacks import Fallback, count_fallback
from .._tensors import devices


class use_pool(contextlib.ContextDecorator):
    """Inside ``with use_pool():``, this thread's torch operations put their host results in the pool.

    Sending such a tensor copies nothing. It is shared memory from the start, so a forked child shares its writes.
    Tensors under 4 KiB stay private, and so do those for which the pool has no room.
    """

    def __enter__(self) -> None:
        if not devices.host.start_serving():
            count_fallback(Fallback.use_pool_unavailable)

    def __exit__(self, *error: object) -> None:
        devices.host.stop_serving()


def call_in_pool(function: Callable[[Any], Any], argument: Any) -> Any:
    """For a result that is to be sent and dropped at once. Its large arrays need no copy either."""
    if not devices.host.pools_tensors:
        return function(argument)
    with use_pool():
        return given_arrays.call_and_give(function, argument)
