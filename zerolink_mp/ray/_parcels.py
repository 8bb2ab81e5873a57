"""One object on its way between two Ray processes: by handles on one node, and by value anywhere else."""

from __future__ import annotations

import pickle
import threading
from typing import NamedTuple

import ray
import torch

from .._base.errors import HandleError, IntegrityError, PoolExhaustedError
from .._base.log import logger
from .._codec import Message, standard
from .._memory import home
from .._memory.fallbacks import Fallback, count_fallback, count_integrity_failure
from .._tensors import devices
from .._tensors.layouts import Layout, bytes_of, view
from ..cuda._driver import CudaError
from . import _by_value, _neighbours
from ._contents import Contents, Skeleton

# From this size on, malloc unmaps a buffer when it is freed, and that takes as long as copying it did.
_SLOW_FREE_BYTES = 32 << 20
_FREE_DELAY_S = 0.01


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def is_verifying() -> bool:
    return devices.host.has_pool and bool(home().settings().verify)


class Handles(NamedTuple):
    """Names tensors that are in pools.

    The sender's `Shipment` holds their blocks, so the handles need no tickets, and any number of receivers can open
    them for as long as it lives.
    """

    node: str
    pickled: bytes
    maker_pids: dict[int, int]


class Parcel(NamedTuple):
    """What Ray takes to the receiver. It has handles or a copy, or neither if the receiver is to ask for a copy."""

    skeleton: Skeleton
    checksums: list[int] | None
    handles: Handles | None = None
    copy: _by_value.Copy | None = None

    def open(self) -> Contents | None:
        """None if this process cannot reach the tensors, and must ask the sender for a parcel with a copy."""
        if self.copy is not None:
            tensors = self.copy.land()
            if tensors:
                count_fallback(Fallback.ray_carried)
        elif self.handles is None or (tensors := claim(self.handles)) is None:  # type: ignore[assignment]
            return None
        if self.checksums is not None and self.checksums != _by_value.checksums(tensors):
            del tensors  # or the traceback would hold the blocks
            count_integrity_failure()
            raise IntegrityError(
                "a tensor changed between its send and its receipt. It is the same memory for the sender and for every "
                "receiver on its node, so none may write to it while another has yet to receive it. Write to a clone()."
            )
        return Contents(self.skeleton, tensors)


def claim(handles: Handles) -> list[torch.Tensor] | None:
    """None if this process cannot reach the memory: it is on another node, in another container or on a hidden GPU."""
    if not devices.host.pools_tensors or handles.node != this_node():
        return None
    try:
        tensors: list[torch.Tensor] = pickle.loads(handles.pickled)
    except (HandleError, PoolExhaustedError, OSError, CudaError) as error:
        if type(error) is HandleError and not isinstance(error.__cause__, PermissionError):
            raise  # The data is damaged, as when a GPU has read an unfinished tensor. A copy would only hide that.
        logger.debug("asking for a copy: %s", str(error))  # A log record that kept the error would keep its leases.
        return None
    leases = (devices.of(tensor).lease_of(tensor.untyped_storage()) for tensor in tensors)
    _neighbours.keep({lease.pool for lease in leases if lease is not None}, handles.maker_pids)
    return tensors


class Shipment:
    """An object at its sender, which makes its parcels. It must live until every receiver has opened its own."""

    def __init__(self, contents: Contents, verify: bool) -> None:
        self.contents = contents
        self._verify = verify
        self._checksums: list[int] | None = None
        self._message: Message | None = None  # keeps the blocks for as long as this object lives
        self._handles: Handles | None = None

    def _parcel(self) -> Parcel:
        """A parcel without tensors. The first one counts as the send, so the checksums are taken only then."""
        if self._verify and self._checksums is None:
            self._checksums = _by_value.checksums(self.contents.tensors)
        return Parcel(self.contents.skeleton, self._checksums)

    def by_value(self) -> Parcel:
        return self._parcel()._replace(copy=_by_value.copy_of(self.contents.tensors))

    def by_handle(self) -> Parcel:
        if not self.contents.tensors:
            return self.by_value()
        if self._handles is None and (pooled := _in_pool(self.contents.tensors)) is not None:
            pickled = bytes(standard.dumps(pooled, message := Message()))
            maker_pids = _neighbours.makers({lease.pool for lease in message.leases})
            self._message, self._handles = message, Handles(this_node(), pickled, maker_pids)
            # Make later copies from the pooled tensors too. They have the bytes that receivers on this node got, and
            # no other thread can move them in mid-copy.
            self.contents = self.contents._replace(tensors=pooled)
        return self._parcel()._replace(handles=self._handles)

    def for_node(self, node: str) -> Parcel:
        if node == this_node() and (parcel := self.by_handle()).handles is not None:
            return parcel
        return self.by_value()


def _move(tensor: torch.Tensor) -> bool:
    """Moves a tensor's storage into the pool in place, and says whether it is there now.

    A host storage that cannot be resized is never moved. It may have a NumPy view, which a move would cut off, and
    which a Ray program may rely on.
    """
    device, on_host = devices.of(tensor), tensor.is_cpu
    if device.lease_of(tensor.untyped_storage()) is not None:
        return True
    if on_host and not tensor.untyped_storage().resizable():
        return False
    slow_to_free = on_host and tensor.untyped_storage().nbytes() >= _SLOW_FREE_BYTES
    if (moved := device.move_in(tensor, keep_old_buffer=slow_to_free) is not None) and slow_to_free:
        # Free the old buffer after the message has left, so that the receiver does not wait while it is unmapped.
        threading.Timer(_FREE_DELAY_S, vars(tensor.untyped_storage()).pop, ["_zerolink_old_buffer", None]).start()
    return moved


def _pooled_copy(storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
    """On a GPU the copy is only queued. The send that follows orders it, as it does any other write."""
    if not storage.is_cuda:
        return None if (lease := devices.host.copy_in(storage)) is None else devices.host.storage_over(lease)
    copy = devices.of(storage).new_storage(storage.nbytes(), storage.device.index)
    return None if copy is None else bytes_of(copy).copy_(bytes_of(storage)).untyped_storage()


def _in_pool(tensors: list[torch.Tensor]) -> list[torch.Tensor] | None:
    """The tensors, each moved or else copied into the pool. None if there is no pool for one of them.

    Torch's own sharing is no fallback here: it serves only one reader, which must be of the sender's process family.
    """
    copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    pooled = []
    for tensor in tensors:
        if not _move(tensor):
            if (storage := tensor.untyped_storage()) not in copies:
                if (copy := _pooled_copy(storage)) is None:
                    return None
                copies[storage] = copy
                count_fallback(Fallback.ray_copied)
            tensor = view(copies[storage], *Layout.of(tensor))
        pooled.append(tensor.detach())
    return pooled
