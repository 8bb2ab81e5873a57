"""Who keeps the blocks of an object between its encoding and its decoding. That decides how long they last unread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from .._base.calls import Call, Reduced
from .._base.extension import native
from .._memory import arguments, loans


class Owner:
    """The sender's outbox, which lasts for the grace time after the sender has ended. It serves any channel."""

    way = "send"
    """Which of a kind's reducers is used. See `register`."""
    scope: native.Lease | None = None
    substitute: Callable[[Any], Any] | None = None
    """If set, a kind sends what this returns in place of each of its objects."""
    postponed: list[tuple[object, str, object]] | None = None
    """Objects, each with the name and value of an attribute, for `attributes`. None if the pickler cannot add them."""
    whole: object = None
    """The object that is being sent, if the pickler says. A kind may prepare all its objects in that at once."""
    prepared: Any = None
    """What a kind remembers of that preparation."""
    may_pool = True
    """Whether memory may be moved into the pool for this message."""
    many_readers = False
    """Whether the bytes are to be decoded more than once."""

    def __init__(self) -> None:
        self.handles: list[bytes] = []

    def destination(self) -> int:
        """The pool whose blocks this owner can keep, and so where memory should be placed. 0 if any will do."""
        return 0

    def keep(self, lease: native.Lease, extra: bytes = b"") -> Any:
        """Keeps the block for the receiver. The result decodes as its handle, with `extra` at the end."""
        self.handles.append(handle := lease.offer(extra, self.scope))
        return handle

    def lend(self, lease: native.Lease, extra: bytes, spare: tuple[native.Lease, bytes] | None = None) -> Call:
        """`keep` for a block outside the destination. `spare`, with its own extra, replaces a copy of it all."""
        loan, receipt = loans.make(lease, extra, self.destination(), spare, self.handles)
        self.handles.append(loan.ticket)
        handle = lease.name(extra) if self.many_readers else loan.ticket
        return Call(loans.choose, handle, lease.kind, self.keep(receipt), loan.spare)

    def discard(self, start: int = 0) -> None:
        """Lets go of the blocks from that place in `handles` on, for bytes that nobody will decode."""
        while len(self.handles) > start:
            native.retire(self.handles.pop())

    def is_delegated(self) -> bool:
        """Whether this thread encodes for another one, whose GPU stream it then cannot know.

        The standard queue and process pool do that and do not say so, so the only clue is what the thread runs.
        """
        target = getattr(threading.current_thread(), "_target", None)
        return getattr(target, "__qualname__", None) in ("Queue._feed", "Pool._handle_tasks", "Supervisor._feed")


class Stranger(Owner):
    """The outbox, for a pickle whose reader may accept only torch's names, as those of inference servers do."""

    may_pool = False


class Scope(Owner):
    """A scope block. Its tickets end when the last process lets go of it."""

    def __init__(self, scope: native.Lease | None, delegated: bool = False) -> None:
        self.handles, self.scope, self._delegated = [], scope, delegated

    def is_delegated(self) -> bool:
        return self._delegated


class StartingProcess(Scope):
    """A child that has yet to read its arguments. The tickets are in the outbox, and end when the child does."""

    def __init__(self, popen: object) -> None:
        super().__init__(None)
        self._popen = popen

    def keep(self, lease: native.Lease, extra: bytes = b"") -> Any:
        if not self.handles:
            arguments.end_with_process(self._popen, self.handles)
        return super().keep(lease, extra)


class Message(Scope):
    """The message itself. Whoever has it must keep `leases` until it has been decoded, so its handles need no tickets.

    A message that is to lie in `pool` can keep only blocks of that pool. Any others are lent to it.
    """

    def __init__(self, pool: int = 0, many_readers: bool = False) -> None:
        super().__init__(None)
        self._pool, self.many_readers = pool, many_readers
        self.leases: list[native.Lease] = []

    def destination(self) -> int:
        return self._pool

    def keep(self, lease: native.Lease, extra: bytes = b"") -> Any:
        if self._pool != lease.pool and self._pool:
            return self.lend(lease, extra)
        self.leases.append(lease)
        return lease.name(extra)


def placeholder(index: int) -> Any:
    raise RuntimeError("these bytes lack the objects that were set aside. Only a Decoder that has them can load them.")


class Aside(Owner):
    """The caller. What has memory is left out of the bytes and collected in `items`, to travel some other way."""

    way = "split"

    def __init__(self) -> None:
        super().__init__()
        self.items: list[Any] = []

    def set_aside(self, item: Any) -> Reduced:
        self.items.append(item)
        return placeholder, (len(self.items) - 1,)


class ByValue(Owner):
    """Nobody. The bytes are complete in themselves, and can be stored."""

    way = "store"
