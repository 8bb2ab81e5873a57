"""One tensor to several readers, a round trip from an event loop, and how long a large copy stalls that loop."""

import asyncio
import collections
import contextlib
import os
import statistics
from collections.abc import Coroutine
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any

from workloads.helpers import helper, orders
from workloads.payloads import CorruptMessageError, NewTensor, tensor_bytes
from workloads.timing import Effort, Figures, seconds_per_operation
from workloads.transports import Channel, QueueChannel, Transport, Zerolink

from .latency import answer

_TICK_SECONDS = 0.001


class _Topic:
    bytes_of = staticmethod(tensor_bytes)

    def __init__(self, topic: Any, depth: int) -> None:
        self._topic, self._depth = topic, depth

    def sender(self) -> Any:
        return self._topic.publish

    def receiver(self) -> Any:
        return self._topic.subscribe(self._depth, "block").get


class _AsyncQueue(QueueChannel):
    def async_sender(self) -> Any:
        return self.queue.put_async

    def async_receiver(self) -> Any:
        return self.queue.get_async


def _read(control: Connection, channel: Channel, payload: NewTensor, receipts: int) -> None:
    get, check = channel.receiver(), payload.checker(channel.bytes_of)
    for numbers, each in orders(control):
        for index in numbers:
            check(get(), index)
            if each or index == numbers[-1]:
                os.write(receipts, b"\0")


def broadcast(transport: Any, effort: Effort, size_bytes: int, depth: int, readers: int) -> Figures:
    """Every reader checks every tensor: before the next is made, or flat out. They report by a pipe, for all alike."""
    payload = NewTensor(size_bytes)
    is_ours = isinstance(transport, Zerolink)
    channel = _Topic(transport.mp.Topic(), depth) if is_ours else transport.topic(payload, depth, readers)
    receipts, far_end = os.pipe()
    with contextlib.ExitStack() as stack:
        controls = [stack.enter_context(helper(transport, _read, channel, payload, far_end)) for _ in range(readers)]
        publish, make, numbers = channel.sender(), payload.maker(), range(0)

        def run_pass(count: int, each: bool) -> None:
            nonlocal numbers
            numbers = range(numbers.stop, numbers.stop + count)
            for control in controls:
                control.send((numbers, each))
            for index in numbers:
                publish(make(index))
                owed = readers if each or index == numbers[-1] else 0
                while owed:
                    owed -= len(os.read(receipts, owed))

        return {
            "in_turn": seconds_per_operation(lambda count: run_pass(count, True), effort),
            "flat_out": seconds_per_operation(lambda count: run_pass(count, False), effort, depth),
        }


def loop_round_trip(transport: Transport, effort: Effort, size_bytes: int, depth: int) -> Figures:
    """A new tensor each way, between an asyncio loop and a server that makes blocking calls."""
    payload = NewTensor(size_bytes)
    channels: list[Any] = [transport.channel(payload, depth) for _ in range(2)]
    requests, replies = (_AsyncQueue(each.queue) if isinstance(transport, Zerolink) else each for each in channels)
    with helper(transport, answer, requests, replies, payload) as server, asyncio.Runner() as runner:
        put, make = requests.async_sender(), payload.maker()
        get, check = replies.async_receiver(), payload.checker(replies.bytes_of)

        async def run_pass(count: int) -> None:
            server.send(count)
            for index in range(count):
                await put(make(index))
                reply = await get()
                check(reply, index + 1)
            transport.audit_tensors([reply])

        return {"seconds": seconds_per_operation(lambda count: runner.run(run_pass(count)), effort)}


async def _longest_stall(call: Coroutine[Any, Any, Any]) -> tuple[float, Any]:
    """How late the loop ever was for a task that asks to run each millisecond, and the call's result."""
    task, longest, ticks_after = asyncio.create_task(call), 0.0, 3
    while ticks_after:
        due = perf_counter() + _TICK_SECONDS
        await asyncio.sleep(_TICK_SECONDS)
        longest = max(longest, perf_counter() - due)
        ticks_after -= task.done()
    return longest, task.result()


def loop_stall(transport: Transport, effort: Effort, size_bytes: int) -> Figures:
    """The median, over several items, of the longest stall while each is put or got."""
    queue, make = transport.context.Queue(), NewTensor(size_bytes).maker()
    stalls: dict[str, list[float]] = collections.defaultdict(list)

    async def measure() -> None:
        for index in range(3 if effort.quick else 9):
            for kind, item in (("tensor", make(index)), ("array", make(index).numpy())):
                stalls[f"put_{kind}"].append((await _longest_stall(queue.put_async(item)))[0])
                stall, received = await _longest_stall(queue.get_async())
                stalls[f"get_{kind}"].append(stall)
                if received[-1] != item[-1]:
                    raise CorruptMessageError(index)
                del received

    asyncio.run(measure())
    return {key: statistics.median(values) for key, values in stalls.items()}
