"""Holding Ctrl-C back while a state that the program may go on to use is half changed."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # the wrappers in `signal` take ten times as long
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any

from . import forks

_PATIENCE_SECONDS = 1  # a second Ctrl-C that comes sooner may be the same one, passed on by a launcher


class Hold:
    """Inside ``with Hold():``, the handler of SIGINT runs only in `deliver`, at the end, or at a second Ctrl-C."""

    _handler: Any = None
    _came_at: float | None = None

    def __enter__(self) -> None:
        # Only the main thread runs handlers.
        if threading.current_thread() is threading.main_thread() and callable(old := _signal.getsignal(signal.SIGINT)):
            self._handler = old
            _signal.signal(signal.SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._came_at is None:
            self._came_at = time.monotonic()
        elif time.monotonic() - self._came_at > _PATIENCE_SECONDS:
            self.deliver()

    def deliver(self) -> None:
        if self._came_at is not None:
            self._came_at = None
            self._handler(signal.SIGINT, sys._getframe())

    def __exit__(self, *error: object) -> None:
        if self._handler is not None and _signal.getsignal(signal.SIGINT) is self:
            _signal.signal(signal.SIGINT, self._handler)
        self.deliver()


@forks.in_child
def _release() -> None:
    hold: object
    while isinstance(hold := signal.getsignal(signal.SIGINT), Hold):
        signal.signal(signal.SIGINT, hold._handler)
