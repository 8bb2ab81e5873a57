"""Handing a dataset to a worker that is not forked, and that may die before it has read it all.

multiprocessing writes a process's arguments to a pipe. If the reader dies and they are more than the pipe holds, it
waits for good under spawn, and raises under forkserver. So the large arguments go by a socket, after the start.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import socket
from multiprocessing import reduction
from typing import Any

from ..._base.calls import Reduced


class Parcel:
    """An argument of one process. Call `send` once that has started, and then `close`."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents
        self._pickled = io.BytesIO()
        self._ends: tuple[socket.socket, ...] = ()

    def __reduce__(self) -> Reduced:
        reduction.dump(self.contents, self._pickled)  # now, since only a starting process may be given locks and queues
        self._ends = socket.socketpair()
        return _open, (reduction.DupFd(self._ends[1].fileno()),)

    def send(self) -> None:
        if self._ends:
            near, far = self._ends
            far.close()
            near.settimeout(None)  # whatever the program's default
            with contextlib.suppress(ConnectionError):
                near.sendall(self._pickled.getbuffer(), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        for end in self._ends:
            end.close()


def _open(inherited: Any) -> Parcel:
    os.set_blocking(end := inherited.detach(), True)
    with open(end, "rb") as file:
        return Parcel(pickle.load(file))
