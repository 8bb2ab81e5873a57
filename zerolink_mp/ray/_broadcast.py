"""The handle of a broadcast object, and the objects that this process stores for worker groups."""

from __future__ import annotations

from typing import Any, Generic, NamedTuple, TypeVar

from ._parcels import Shipment

T = TypeVar("T")


class Stored(NamedTuple):
    value: Any
    shipment: Shipment
    """For passing the object on to another worker on this node."""


stored: dict[str, Stored] = {}  # broadcast objects, and the function of a running map, by key


class Broadcast(Generic[T]):
    """What `WorkerGroup.broadcast` returns. It pickles as a name, and its object lasts as long as it does."""

    __module__ = "zerolink_mp.ray"

    def __init__(self, key: str) -> None:
        self._key = key

    @property
    def value(self) -> T:
        """The object, in the driver or in a worker. Only read its tensors: a node's processes share their memory."""
        if (found := stored.get(self._key)) is None:
            raise LookupError(
                "this process does not have the broadcast object. It is there only in the group's workers and driver, "
                "until shutdown(), and while the driver keeps the handle that broadcast() returned."
            )
        return found.value  # type: ignore[no-any-return]
