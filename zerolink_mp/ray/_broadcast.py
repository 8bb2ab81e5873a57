"""The handle of a broadcast object, and this process's values."""

from __future__ import annotations

from typing import Any, Generic, NamedTuple, TypeVar

from ._parcels import Shipment

T = TypeVar("T")


class Stored(NamedTuple):
    value: Any
    shipment: Shipment
    """For passing it on to a neighbour."""


stored: dict[str, Stored] = {}


class Broadcast(Generic[T]):
    """What `WorkerGroup.broadcast` returns. It pickles as a name, and its object lasts as long as it does."""

    __module__ = "zerolink_mp.ray"

    def __init__(self, key: str) -> None:
        self._key = key

    @property
    def value(self) -> T:
        """The object, in the driver or in a worker. Its tensors are the same memory all over a node: only read them."""
        if (found := stored.get(self._key)) is None:
            raise LookupError(
                "this process does not have the broadcast object. It is there only in the group's workers and driver, "
                "until shutdown(), and while the driver keeps the handle that broadcast() returned."
            )
        return found.value  # type: ignore[no-any-return]
