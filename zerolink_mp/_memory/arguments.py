"""The tickets that keep the blocks in a starting process's arguments until it has unpickled them.

If the process ends without doing so, its parent retires the tickets, so that the blocks can be freed.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

from .._base.extension import native

_pending: set[weakref.finalize[..., Any]] = set()


def _retire(parent_pid: int, handles: list[bytes]) -> None:
    if os.getpid() == parent_pid:  # a forked child inherits the finalizer, and must not act on it
        for handle in handles:
            native.retire(handle)


def end_with_process(popen: object, handles: list[bytes]) -> None:
    """Retires the tickets in `handles`, which may still grow, once `popen` has ended or been collected."""
    settle()
    finalizer = weakref.finalize(popen, _retire, os.getpid(), handles)
    finalizer.atexit = False  # a child may outlive us, and not have read its arguments yet
    _pending.add(finalizer)


def settle() -> None:
    """Retires the tickets of each process that is known to have ended."""
    for finalizer in _pending.copy():
        watched = finalizer.peek()
        if watched is None or getattr(watched[0], "returncode", None) is not None:
            finalizer()
            _pending.discard(finalizer)
