"""Ctrl-C in a worker.

It reaches every process of the job, and ends torch's workers. But the loop may catch it and go on, so ours only note
it. If the loop then lets its workers go, they are interrupted after all, and it need not wait for their slow batches.
"""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from types import FrameType

from ..._channels.values import raw_value

_NOTED, _WANTED = 1, 2


class CtrlC:
    """One worker shares it with the training process."""

    def __init__(self) -> None:
        self._state = raw_value("b")
        self._is_over = False

    @contextlib.contextmanager
    def put_off(self) -> Iterator[None]:
        """In the worker. A program's own handler stays."""
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._handle)  # SIG_IGN would pass to the dataset's subprocesses
            signal.siginterrupt(signal.SIGINT, False)
        try:
            yield
        finally:
            self._is_over = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._state.value != _WANTED:
            self._state.value = _NOTED
        elif not self._is_over:
            self._is_over = True
            raise SystemExit  # unlike KeyboardInterrupt, it prints nothing wherever it is raised

    def let_through(self, worker: BaseProcess) -> None:
        """In the training process, while it waits for the worker to exit."""
        if self._state.value == _NOTED and worker.pid is not None:
            self._state.value = _WANTED
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGINT)
