"""A socket between a worker and its parent, by which each learns of the other's end.

The kernel kills the worker when the parent's end closes. So that needs no thread, and works whatever the worker is
running. PR_SET_PDEATHSIG would not do: it follows the thread that forked, which may be short-lived, or a fork server's.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import socket
import threading
from multiprocessing.connection import Connection

from .._base import forks

READY = b"\0"
"""A worker reports this, or the traceback of its initializer. A traceback follows if it cannot take its first task."""
REPORT_BYTES = 32768

_own_ends: set[int] = set()


@forks.in_child
def _close_inherited() -> None:
    """A copy in another process would keep an end open after the death of its owner."""
    while _own_ends:
        os.close(_own_ends.pop())


def create() -> tuple[int, Connection]:
    """The parent's end, and the worker's in a form that any start method can pass."""
    near, far = (end.detach() for end in socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    _own_ends.add(near)
    return near, Connection(far)


def close(end: int) -> None:
    _own_ends.remove(end)
    os.close(end)


def _die_with_parent(end: int, timeout_ms: int | None) -> None:
    poller = select.poll()
    poller.register(end, select.POLLIN)
    if poller.poll(timeout_ms):
        signal.raise_signal(signal.SIGKILL)


def tie(given: Connection) -> int:
    """Called by the worker. The end that it returns must stay open until the process is gone."""
    _own_ends.add(end := os.dup(given.fileno()))
    given.close()
    try:
        fcntl.fcntl(end, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    except OSError:  # a sandbox refuses one. A thread does the same, once it can get the GIL
        threading.Thread(target=_die_with_parent, args=(end, None), name="zerolink-lifeline", daemon=True).start()
    _die_with_parent(end, 0)  # it may have gone already
    return end
