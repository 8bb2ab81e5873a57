"""Topic and its subscriptions: one message for any number of readers. `_native/channels/topic.c` does the work."""

from __future__ import annotations

import operator
import sys
from multiprocessing import context
from types import GenericAlias
from typing import Any, Literal, Self

from .._base.extension import lib, native
from .._codec import Block
from .._memory import family, registry
from . import queues
from .reading import Reading

_MOST_DEPTH = 2**31 - 1


def _new_topic() -> native.Lease:
    return native.new_queue(None, 0, lib.ZL_TOPIC)


class Topic:
    """Gives each published object to every subscription, and places its tensors in shared memory only once.

    Pass it to child processes as you would a queue. With a `name`, any program of this user can open it, and it lasts
    while one of them has it or a subscription to it.
    """

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, name: str | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"a topic's name must be a str or None, not {type(name).__name__}")
        if native is None or not family.exists():
            raise RuntimeError(
                "Topic needs zerolink_mp's memory pool, which is off in this process. "
                "Unset ZEROLINK_DISABLE, or run `zerolink doctor` to see why the pool is off."
            )
        entry = None if name is None else registry.open_block("topic", name, lib.ZL_TOPIC, _new_topic)
        self.__setstate__((_new_topic() if entry is None else entry.lease, entry))

    def __getstate__(self) -> Any:
        context.assert_spawning(self)
        return Block(self._channel.lease, lib.ZL_TOPIC), self._entry

    def __setstate__(self, state: tuple[native.Lease, registry.Entry | None]) -> None:
        lease, self._entry = state
        self._channel = native.Channel(lease, -1, -1)

    def __repr__(self) -> str:
        return "Topic()" if self._entry is None else f"Topic({self._entry.name!r})"

    def publish(self, obj: Any) -> None:
        """Sends `obj` to every subscription. It waits only while one with ``overflow="block"`` is full.

        As on a queue, a tensor is then the same memory in all the processes. Publish a copy of what you will change.
        """
        # put_if_plain() tells by the reference count whether the caller still has `obj`. So give it no second name.
        if not self._channel.put_if_plain(obj, None):
            self._channel.wait_for_room(None)
            queues.send(self._channel, obj, None, None, many_readers=True)

    def subscribe(self, depth: int = 1, overflow: Literal["drop", "block"] = "drop") -> Subscription:
        """A subscription that starts with the last message, and keeps up to `depth` unread ones.

        When it is full, ``"drop"`` discards its oldest message, and ``"block"`` makes the publisher wait.
        """
        if (depth := operator.index(depth)) < 1:
            raise ValueError(f"depth must be at least 1, not {depth}")
        if overflow not in ("drop", "block"):
            raise ValueError(f'overflow must be "drop" or "block", not {overflow!r}')
        lease = native.new_queue(min(depth, _MOST_DEPTH), self._channel.lease.pool)
        self._channel.subscribe(lease, overflow == "drop")
        return Subscription(self, lease)


class Subscription(Reading):
    """What ``Topic.subscribe()`` returns. It serves one reading process at a time, which may be a child."""

    def __init__(self, topic: Topic, lease: native.Lease) -> None:
        self._topic, self._closed, self._dropped = topic, False, 0
        self._channel = native.Channel(lease, -1, -1, topic._channel.lease)

    def __reduce__(self) -> Any:
        context.assert_spawning(self)
        if self._closed:
            raise self._refusal()
        return Subscription, (self._topic, Block(self._channel.lease, lib.ZL_QUEUE))

    def _refusal(self) -> ValueError:
        return ValueError("this subscription is closed. Call subscribe() for another.")

    @property
    def dropped(self) -> int:
        """How many messages were discarded unread."""
        return self._dropped if self._closed else self._channel.dropped

    def get_nowait(self) -> Any:
        return self.get(False)

    def qsize(self) -> int:
        return 0 if self._closed else self._channel.length()

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return not self._closed and self.qsize() >= self._channel.capacity

    def close(self) -> None:
        """Gives up the unread messages, and lets a waiting publisher go on, even if a child has inherited a copy."""
        if self._closed:
            return
        channel, self._dropped = self._channel, self._channel.dropped
        channel.reader_closed = True  # first, or a get() in another thread would take the subscription up again
        channel.unsubscribe()
        self._closed = True
        del self._channel, self._topic
        if (loops := sys.modules.get(f"{__package__}.loops")) is not None:
            loops.rouse(channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
