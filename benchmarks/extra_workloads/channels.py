"""Pipes, SimpleQueues, Pool.imap and locks, with no tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workloads.payloads import Payload
from workloads.queues import seconds_through
from workloads.timing import Effort, Figures, seconds_per_operation
from workloads.transports import QueueChannel, Transport

from .messages import SmallObject, require_pool
from .tasks import WORKERS
from .values import NewArray, NewBytes, NewImage

_MIB = 1 << 20
_LEAST_MESSAGES = 8
_LARGE_VALUES = {
    "array_1": NewArray(_MIB),
    "array_16": NewArray(16 * _MIB),
    "bytes_1": NewBytes(_MIB),
    "image": NewImage(_MIB),
}


@dataclass(frozen=True)
class _PipeChannel:
    near: Any
    far: Any

    def sender(self) -> Any:
        return self.far.send

    def receiver(self) -> Any:
        return self.near.recv

    @staticmethod
    def bytes_of(data: Any) -> Any:
        return data


def _through_pipe(transport: Transport, effort: Effort, payload: Payload) -> float:
    return seconds_through(_PipeChannel(*transport.context.Pipe()), transport, effort, payload, _LEAST_MESSAGES)


def _through_simple_queue(transport: Transport, effort: Effort, payload: Payload) -> float:
    return seconds_through(QueueChannel(transport.context.SimpleQueue()), transport, effort, payload, _LEAST_MESSAGES)


def _through_imap(transport: Transport, effort: Effort, payload: Payload) -> float:
    """The workers make the messages, as their results."""
    make, check = payload.maker(), payload.checker(_PipeChannel.bytes_of)
    with transport.context.Pool(WORKERS) as pool:

        def run_pass(count: int) -> None:
            for index, message in enumerate(pool.imap(make, range(count))):
                check(message, index)

        seconds = seconds_per_operation(run_pass, effort, _LEAST_MESSAGES)
        pool.close()
        pool.join()
    return seconds


_CHANNELS: dict[str, Callable[[Transport, Effort, Payload], float]] = {
    "Pipe": _through_pipe,
    "SimpleQueue": _through_simple_queue,
    "Pool.imap": _through_imap,
}


def large_values(transport: Transport, effort: Effort, channel: str) -> Figures:
    require_pool(transport)
    return {key: _CHANNELS[channel](transport, effort, payload) for key, payload in _LARGE_VALUES.items()}


def small_items(transport: Transport, effort: Effort) -> Figures:
    require_pool(transport)
    return {"seconds": _through_pipe(transport, effort, SmallObject())}


def free_lock(transport: Transport, effort: Effort) -> Figures:
    require_pool(transport)
    lock = transport.context.Lock()

    def run_pass(count: int) -> None:
        for _ in range(count):
            with lock:
                pass

    return {"seconds": seconds_per_operation(run_pass, effort)}
