"""Queues that unrelated programs find by name."""

from __future__ import annotations

import operator
import weakref
from typing import Any

from .._base.calls import Reduced
from .._base.extension import lib, native
from .._codec import Owner, register
from .._memory import family, registry
from .._memory.pool import MemoryPool
from . import sent_queues
from .queues import UNBOUNDED, Queue

_KIND = "queue"

_entries: weakref.WeakValueDictionary[tuple[int, int], registry.Entry] = weakref.WeakValueDictionary()
"""By pool and block. An entry takes a descriptor, so all of a process's objects for one queue share it."""


class NamedQueue(Queue):
    _name: str
    _entry: registry.Entry | None

    def __getstate__(self) -> Any:
        return super().__getstate__(), self._name, self._entry

    def __setstate__(self, state: Any) -> None:
        inner, self._name, self._entry = state
        super().__setstate__(inner)

    def close(self) -> None:
        """Also gives up this object's share in the name."""
        super().close()
        self._entry = None

    def __repr__(self) -> str:
        return f"<Queue {self._name!r}>"


def _named(name: str, lease: native.Lease, entry: registry.Entry | None) -> NamedQueue:
    queue = NamedQueue._over(lease)
    queue._name, queue._entry = name, entry and _entries.setdefault((lease.pool, lease.block), entry)
    return queue


def _open(name: str, capacity: int | None) -> NamedQueue:
    entry = registry.open_block(_KIND, name, lib.ZL_QUEUE, lambda: native.new_queue(capacity))
    # Each client takes back the records of those that have gone, so that the table of members stays short.
    lib.zl_sweep(MemoryPool(entry.lease.pool).c, False)
    return _named(name, entry.lease, entry)


def open_queue(name: str, maxsize: int = 0) -> Queue:
    """The queue that programs of this user know by `name`. It is made if there is none, and lasts while any has it.

    Args:
        name: Any text. Queues, topics and published objects each have their own names.
        maxsize: The most unread items. 0 takes the queue as it is, or makes one with no bound.

    Raises:
        ValueError: The queue exists with another `maxsize`.
    """
    if not isinstance(name, str):
        raise TypeError(f"open_queue() takes a name first, as a str, not {type(name).__name__}")
    if not hasattr(maxsize, "__index__"):
        raise TypeError(f"maxsize must be a whole number of items, not {type(maxsize).__name__}")
    if not family.exists():
        raise RuntimeError(
            "open_queue() needs the pool, which is off in this process. Run on Linux with the compiled extension and "
            "without ZEROLINK_DISABLE, or connect the programs with multiprocessing.connection."
        )
    capacity = min(operator.index(maxsize), UNBOUNDED) if operator.index(maxsize) > 0 else None
    queue = _open(name, capacity)
    if capacity not in (None, found := queue._maxsize):
        has = f"maxsize={found}" if queue._maxsize != UNBOUNDED else "no bound"
        del queue  # a traceback would keep the name
        raise ValueError(
            f"cannot open the queue {name!r} with maxsize={maxsize}: it exists with {has}. "
            "Pass the same maxsize in every program, or 0 to take the queue as it is."
        )
    return queue


def rebuild(name: str, maxsize: int, handle: bytes) -> Queue:
    """The name may have lapsed on the way. It then comes back, unless another queue has taken it."""
    if (lease := sent_queues.claim_unless_gone(handle)) is None:
        return _open(name, maxsize if maxsize != UNBOUNDED else None)
    if (entry := _entries.get((lease.pool, lease.block))) is None:
        entry = registry.open_block(_KIND, name, lib.ZL_QUEUE, lambda: lease)
    is_same = (entry.lease.pool, entry.lease.block) == (lease.pool, lease.block)
    return _named(name, lease, entry if is_same else None)


def _send(owner: Owner, queue: NamedQueue) -> Reduced:
    return rebuild, (queue._name, queue._maxsize, sent_queues.handle_of(owner, queue))


register(NamedQueue, send_on_queue=_send)
