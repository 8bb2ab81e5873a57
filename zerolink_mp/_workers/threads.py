"""A thread that can still be waited for after a Ctrl-C."""

import queue
import threading
from typing import Any


class Thread(threading.Thread):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._endings: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler
        self._has_run = False

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._has_run = True
            self._endings.put(None)

    def wait(self) -> None:
        """As ``join()``. Before Python 3.13, a Ctrl-C in that makes every later one return at once."""
        try:
            while not self._has_run:
                self._endings.get()
        finally:
            self._endings.put(None)  # for any other waiter
        self.join()
