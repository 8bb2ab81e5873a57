"""An item that has been taken from a queue, and that goes back unless its reader finishes with it."""

from __future__ import annotations

from typing import Any

from .._base.extension import native


class Claim:
    """What ``Queue.claim()`` returns. If it is dropped without having been entered, its item goes back too."""

    def __init__(self, channel: native.Channel, message: native.Lease, item: Any) -> None:
        self._channel, self._item = channel, item
        self._message: native.Lease | None = message

    def __enter__(self) -> Any:
        if self._message is None:
            raise ValueError("this claim is finished. Call claim() again for the next item.")
        return self._item

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._message is not None:
            self._channel.finish(self._message, isinstance(error, KeyboardInterrupt | SystemExit))
        self._message = self._item = None
