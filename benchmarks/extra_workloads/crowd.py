"""Many producers and consumers on one queue, all going as fast as they can."""

import contextlib
import itertools
import struct
import time
from array import array
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from time import perf_counter
from typing import Any

from workloads.helpers import helper, orders
from workloads.payloads import NewTensor, tensor_bytes
from workloads.timing import Effort, Figures
from workloads.transports import Channel, Transport

# A message's number and send time travel inside the tensor, between the bytes that are checked.
_HEADER = struct.Struct("qd")
_HEADER_OFFSET = 8
_STOP = -1
# Each consumer's counter gets a cache line of its own.
_COUNTER_STRIDE = 8


@dataclass(frozen=True)
class _Window:
    """Messages that arrive between these times are counted. The time before it is the warm-up."""

    start: float
    end: float


def _produce(control: Connection, channel: Channel, payload: NewTensor) -> None:
    put, make, write_header = channel.sender(), payload.maker(), _HEADER.pack_into
    for window in orders(control):
        end = window.end
        for index in itertools.count():
            tensor = make(index)
            if (now := perf_counter()) > end:
                break
            write_header(tensor_bytes(tensor), _HEADER_OFFSET, index, now)
            put(tensor)
        control.send(index)


def _consume(
    control: Connection, transport: Transport, channel: Channel, payload: NewTensor, counters: Any, slot: int
) -> None:
    get, bytes_of, read_header = channel.receiver(), channel.bytes_of, _HEADER.unpack_from
    check = payload.checker(lambda data: data)
    for window in orders(control):
        start, end, latencies = window.start, window.end, array("d")
        while True:
            message = get()
            data = bytes_of(message)
            index, sent_at = read_header(data, _HEADER_OFFSET)
            if index == _STOP:
                break
            check(data, index)
            if start <= (now := perf_counter()) < end:
                latencies.append(now - sent_at)
            counters[slot] += 1
        transport.audit_tensors([message])
        control.send(latencies)


def _stop_and_collect(consumers: list[Connection], channel: Channel, payload: NewTensor) -> list[float]:
    """Stop the consumers one by one, since one that reads in batches could swallow several stop messages."""
    put, make = channel.sender(), payload.maker()
    latencies: list[float] = []
    for _ in consumers:
        stop = make(0)
        _HEADER.pack_into(tensor_bytes(stop), _HEADER_OFFSET, _STOP, 0.0)
        put(stop)
        latencies.extend(wait(consumers)[0].recv())
    return latencies


def _saturate(transport: Transport, effort: Effort, payload: NewTensor, depth: int, pairs: int) -> tuple[float, float]:
    """Return the seconds per message and the 99th percentile of the time from ``put()`` to checked."""
    channel = transport.channel(payload, depth)
    counters = transport.context.RawArray("q", pairs * _COUNTER_STRIDE)
    with contextlib.ExitStack() as stack:
        producers = [stack.enter_context(helper(transport, _produce, channel, payload)) for _ in range(pairs)]
        consumers = [
            stack.enter_context(helper(transport, _consume, transport, channel, payload, counters, slot))
            for slot in range(0, len(counters), _COUNTER_STRIDE)
        ]
        start = perf_counter() + 0.3
        window = _Window(start, start + 2 * effort.seconds)
        for control in consumers + producers:
            control.send(window)
        sent = sum(producer.recv() for producer in producers)
        while sum(counters) < sent:
            time.sleep(0.005)
        latencies = sorted(_stop_and_collect(consumers, channel, payload))
    if not latencies:
        raise RuntimeError("no message arrived in the timed window: run again on a quieter machine, without --quick")
    return (window.end - window.start) / len(latencies), latencies[len(latencies) * 99 // 100]


def crowd(transport: Transport, effort: Effort, size_bytes: int, depth: int, pairs: int) -> Figures:
    """The one-to-one figures come from the same code, so that the time stamps cost both alike."""
    payload = NewTensor(size_bytes)
    alone, alone_p99 = _saturate(transport, effort, payload, depth, 1)
    crowded, crowded_p99 = _saturate(transport, effort, payload, depth, pairs)
    return {"alone": alone, "alone_p99": alone_p99, "crowded": crowded, "crowded_p99": crowded_p99}
