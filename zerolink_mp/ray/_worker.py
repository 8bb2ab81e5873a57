"""The actor behind each worker of a group."""

from __future__ import annotations

import os

import torch

from .._memory.statistics import Stats
from .._sharing.control import configure, stats
from .._tensors.devices import DeviceLike
from ._broadcast import Stored, stored
from ._contents import take_apart
from ._parcels import Parcel, Shipment, is_verifying, this_node


class Worker:
    """A method that cannot reach its parcel's tensors does nothing, and returns None or False to ask for a copy."""

    def __init__(self) -> None:
        self._results: dict[str, Shipment] = {}

    def set_up(self, gpu: int | None, limit: int | None, verify: bool | None) -> tuple[str, int]:
        configure(limit=limit, verify=verify)
        if gpu is not None:
            if gpu >= (visible := torch.cuda.device_count()):
                raise ValueError(
                    f"cannot put a worker on cuda:{gpu}: torch sees {visible} GPUs on node {this_node()}. "
                    "Check the driver and that torch is a CUDA build there, or change devices=."
                )
            torch.cuda.set_device(gpu)
        return this_node(), os.getpid()

    def ping(self) -> None:
        """An actor runs its calls in order, so an answer shows that this one is alive and idle."""

    def store(self, key: str, parcel: Parcel) -> bool:
        if (contents := parcel.open()) is None:
            return False
        stored[key] = Stored(contents.assemble(), Shipment(contents, parcel.checksums is not None))
        return True

    def pass_on(self, key: str) -> Parcel:
        return stored[key].shipment.by_handle()

    def run(self, function_key: str, arguments: Parcel, result_key: str, caller_node: str) -> Parcel | None:
        if (contents := arguments.open()) is None:
            return None
        result = stored[function_key].value(*contents.assemble())
        shipment = Shipment(take_apart(result), is_verifying())
        parcel = shipment.for_node(caller_node)
        if parcel.handles is not None:
            self._results[result_key] = shipment
        return parcel

    def copy_result(self, key: str) -> Parcel:
        return self._results[key].by_value()

    def drop(self, key: str) -> None:
        self._results.pop(key, None)
        stored.pop(key, None)

    def stats(self, device: DeviceLike) -> Stats:
        return stats(device)
