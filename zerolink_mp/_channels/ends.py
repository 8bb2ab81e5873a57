"""What stands where the standard queue has the two ends of a pipe, as far as programs use them."""

from __future__ import annotations

import os
from typing import Any

from .._base.extension import native


def take_over(inherited: Any) -> int:
    """The descriptor that a starting child was given, which is to go no further."""
    os.set_inheritable(end := int(inherited.detach()), False)
    return end


class Reader:
    readable, writable = True, False

    def __init__(self, channel: native.Channel) -> None:
        self._channel = channel

    @property
    def closed(self) -> bool:
        return self._channel.reader_closed

    def fileno(self) -> int:
        """A descriptor that is readable while the queue has messages, and once it has no writer."""
        if self.closed:
            raise OSError("handle is closed")
        return self._channel.watch(False)

    def poll(self, timeout: float | None = 0.0) -> bool:
        return self._channel.poll(timeout)

    def recv(self) -> Any:
        return self._channel[None]

    def close(self) -> None:
        """Keeps the descriptor. Without it, a put could raise SIGPIPE."""
        self._channel.reader_closed = True


class Writer:
    readable, writable = False, True

    def __init__(self, channel: native.Channel) -> None:
        self._channel = channel
        # A program that keeps only the reader gives up the write end, as it would a pipe's. A __del__ for that could
        # run before another finalizer's put(), and would swallow Ctrl-C.
        self._keeper = channel.writer_keeper()

    @property
    def closed(self) -> bool:
        return self._channel.writer_closed

    def fileno(self) -> int:
        if self.closed:
            raise OSError("handle is closed")
        return self._channel.ringer if self._channel.bell >= 0 else self._channel.watch(True)

    def poll(self, timeout: float | None = 0.0) -> bool:
        raise OSError("connection is write-only")

    def recv(self) -> Any:
        raise OSError("connection is write-only")

    def close(self) -> None:
        if not self.closed and self._channel.bell >= 0:
            # Without a write end this process needs /proc to ring the bell. So have the writers keep it right.
            self._channel.watch(False)
            self._channel.close_writer()
