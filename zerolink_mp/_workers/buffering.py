"""``imap(..., buffersize=n)``: at most n tasks are drawn from the input ahead of the results that have been read."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from multiprocessing.pool import IMapIterator, IMapUnorderedIterator
from typing import Any

from .supervisor import Supervisor, Task


class Buffered(IMapIterator):  # type: ignore[type-arg]
    """Stands in front of the standard iterator. The pool keeps that one, and so can tell when this one is dropped."""

    def __init__(self, results: Any, supervisor: Supervisor) -> None:
        self._results, self._supervisor = results, supervisor
        weakref.finalize(self, supervisor.resume)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_results"), name)

    def next(self, timeout: float | None = None) -> Any:
        self._supervisor.resume_if_feeding()
        try:
            return self._results.next(timeout)
        finally:
            self._supervisor.resume()

    __next__ = next


class BufferedUnordered(Buffered, IMapUnorderedIterator):  # type: ignore[type-arg]
    pass


def throttle(
    tasks: Iterator[Task], results: Any, size: int, reader: weakref.ref[Buffered], joining: threading.Event
) -> Iterator[Task | None]:
    """Gives None while the buffer is full, and ends early once nobody can read the results.

    A program may join the pool first and read them afterwards, so a join lifts the bound.
    """
    drawn = 0
    while True:
        with results._cond:
            is_full = drawn - results._index + len(results._items) >= size
        if is_full and reader() is None:
            break
        if is_full and not joining.is_set():
            yield None
        elif (task := next(tasks, None)) is None:
            break
        else:
            drawn += 1
            yield task
    results._set_length(drawn)
