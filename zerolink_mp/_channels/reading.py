"""The reading calls that a queue and a subscription have in common."""

from __future__ import annotations

import functools
import operator
import sys
from typing import Any

from .._base.extension import native


@functools.cache
def loops_module() -> Any:
    """It loads on first use, and an import statement would cost a tenth of each call."""
    from . import loops

    return loops


class Reading:
    _channel: native.Channel
    _closed: bool

    def _refusal(self) -> ValueError:
        return ValueError(f"Queue {self!r} is closed")

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if self._closed:
            raise self._refusal()
        return self._channel[timeout if block else 0]

    def get_many(self, max_items: int, timeout: float | None = None) -> list[Any]:
        """Waits for the first item as ``get()`` does, and takes up to `max_items` of those that are there.

        An item that cannot be loaded ends the list before it, and the next call raises its error.
        """
        if self._closed:
            raise self._refusal()
        if (most := operator.index(max_items)) < 1:
            raise ValueError(f"max_items must be at least 1, not {most}")
        return self._channel[timeout, min(most, sys.maxsize)]

    async def get_async(self) -> Any:
        """As ``get()``, for asyncio. If it is cancelled, it has taken nothing."""
        if self._closed:
            raise self._refusal()
        return await loops_module().get(self._channel)

    def fileno(self) -> int:
        """A descriptor that is readable while there is an item, for ``connection.wait`` and selectors.

        Another reader may be first, or a sender may have been killed, so follow it with ``get_nowait()``. Never read or
        close it.
        """
        if self._closed:
            raise self._refusal()
        return self._channel.lasting_bell()
