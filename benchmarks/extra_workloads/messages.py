"""Streams of other messages than one new tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from workloads.payloads import BytesOf, CorruptMessageError, NewTensor
from workloads.queues import seconds_per_message
from workloads.timing import Effort, Figures
from workloads.transports import Torch, Transport, Zerolink


@dataclass(frozen=True)
class TensorDict:
    """A dict of newly made tensors, each with a stamp of its own."""

    entries: int
    entry: NewTensor

    def _keys(self) -> list[tuple[int, str]]:
        return [(offset, f"field{offset}") for offset in range(self.entries)]

    def maker(self) -> Callable[[int], Any]:
        keys, make = self._keys(), self.entry.maker()
        return lambda index: {key: make(index + offset) for offset, key in keys}

    def checker(self, bytes_of: BytesOf) -> Callable[[Any, int], None]:
        keys, check_entry = self._keys(), self.entry.checker(bytes_of)

        def check(message: Any, index: int) -> None:
            for offset, key in keys:
                check_entry(message[key], index + offset)

        return check

    def tensors_in(self, message: Any) -> list[Any]:
        return list(message.values())


class SmallObject:
    """A plain Python record with no tensor in it."""

    def maker(self) -> Callable[[int], Any]:
        return lambda index: {"step": index, "name": "sample", "reward": 0.5, "position": (1, 2, 3)}

    def checker(self, bytes_of: BytesOf) -> Callable[[Any, int], None]:
        make = self.maker()

        def check(message: Any, index: int) -> None:
            if message != make(index):
                raise CorruptMessageError(index)

        return check

    def tensors_in(self, message: Any) -> list[Any]:
        return []


@dataclass(frozen=True)
class AlreadyShared:
    """One tensor born in shared memory, sent again and again.

    The receiver drops it before it takes the next, so each arrival builds a new storage. It reads only the first
    and last bytes, because reading every page would measure the size and not the send.
    """

    transport: Torch | Zerolink
    size_bytes: int

    def maker(self) -> Callable[[int], torch.Tensor]:
        tensor = self.transport.shared_allocator()(self.size_bytes)
        tensor[0], tensor[-1] = b"<>"
        return lambda index: tensor

    def checker(self, bytes_of: BytesOf) -> Callable[[Any, int], None]:
        def check(message: Any, index: int) -> None:
            data = bytes_of(message)
            if len(data) != self.size_bytes or data[:1] + data[-1:] != b"<>":
                raise CorruptMessageError(index)

        return check

    def tensors_in(self, message: Any) -> list[Any]:
        return [message]


def tensor_dicts(transport: Transport, effort: Effort, entries: int, size_bytes: int, depth: int) -> Figures:
    return {"seconds": seconds_per_message(transport, effort, TensorDict(entries, NewTensor(size_bytes)), depth)}


def require_pool(transport: Transport) -> None:
    """For work in which no tensor arrives to show that the pool was in use."""
    if isinstance(transport, Zerolink):
        transport.audit_tensors([transport.shared_allocator()(1)])


def small_objects(transport: Transport, effort: Effort, depth: int) -> Figures:
    require_pool(transport)
    return {"seconds": seconds_per_message(transport, effort, SmallObject(), depth)}


def born_shared(transport: Torch | Zerolink, effort: Effort, small_bytes: int, large_bytes: int, depth: int) -> Figures:
    return {
        "small": seconds_per_message(transport, effort, AlreadyShared(transport, small_bytes), depth),
        "large": seconds_per_message(transport, effort, AlreadyShared(transport, large_bytes), depth),
    }
