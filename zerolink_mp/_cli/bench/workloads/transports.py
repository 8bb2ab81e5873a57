"""The ways to move a message, behind one interface."""

import concurrent.futures
import importlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.multiprocessing

from .payloads import Payload, tensor_bytes


class UnfairMeasurementError(Exception):
    """The measurement did not use only the transport that it would be reported under."""


class Channel(Protocol):
    """A bounded one-way channel. Each end is opened by the process that uses it."""

    def sender(self) -> Callable[[Any], object]: ...

    def receiver(self) -> Callable[[], Any]: ...

    def bytes_of(self, tensor: Any, /) -> Any: ...


@dataclass(frozen=True)
class QueueChannel:
    queue: Any
    bytes_of = staticmethod(tensor_bytes)

    def sender(self) -> Any:
        return self.queue.put

    def receiver(self) -> Any:
        return self.queue.get


class Transport:
    module_name = "multiprocessing"
    start_method = "fork"

    @property
    def mp(self) -> Any:
        return importlib.import_module(self.module_name)

    @property
    def context(self) -> Any:
        return self.mp.get_context(self.start_method)

    def channel(self, payload: Payload, depth: int) -> Channel:
        return QueueChannel(self.context.Queue(depth))

    def loader_options(self) -> dict[str, Any]:
        return {}

    def executor(self, workers: int) -> Any:
        return concurrent.futures.ProcessPoolExecutor(workers, self.context)

    def audit_tensors(self, tensors: Iterable[Any]) -> None:
        """Refuse the measurement if these tensors did not come by this transport."""

    def audit_run(self) -> None:
        """Refuse the measurement if anything but this transport had a part in it."""
        if "zerolink_mp" in sys.modules:
            raise UnfairMeasurementError(
                "zerolink_mp was imported into this process, and it changes how torch sends tensors. "
                "Remove the sitecustomize or .pth file that imports it."
            )

    def close(self) -> None:
        """Remove whatever would outlive the process."""


class Torch(Transport):
    module_name = "torch.multiprocessing"

    def shared_allocator(self) -> Callable[[int], torch.Tensor]:
        """Allocate as torch's own collate function does, which saves the copy in ``share_memory_()``."""
        empty, new_shared, uint8 = torch.empty, torch.UntypedStorage._new_shared, torch.uint8
        return lambda size_bytes: empty(0, dtype=uint8).set_(new_shared(size_bytes))


class Zerolink(Transport):
    module_name = "zerolink_mp"
    _REMEDY = "The pool needs Linux and the compiled extension, and ZEROLINK_DISABLE must be unset."

    def shared_allocator(self) -> Callable[[int], torch.Tensor]:
        empty, uint8 = self.mp.empty, torch.uint8
        return lambda size_bytes: empty(size_bytes, dtype=uint8)

    def loader_options(self) -> dict[str, Any]:
        return {"worker_init_fn": self.mp.worker_init_fn}

    def executor(self, workers: int) -> Any:
        return self.mp.ProcessPoolExecutor(workers, self.context)

    def audit_tensors(self, tensors: Iterable[Any]) -> None:
        if not all(map(self.mp.is_pooled, tensors)):
            raise UnfairMeasurementError(f"a tensor was not in the pool, so this was not the C path. {self._REMEDY}")

    def audit_run(self) -> None:
        # The count covers the whole pool, so it also checks the messages that `audit_tensors` did not see.
        if fallbacks := self.mp.stats().fallbacks:
            raise UnfairMeasurementError(f"{fallbacks} tensors went torch's way and not the C path. {self._REMEDY}")
