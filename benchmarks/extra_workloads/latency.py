"""One message at a time: a round trip, the first send of a process, and the cost of waiting."""

import time
from multiprocessing.connection import Connection
from time import perf_counter

from workloads.helpers import helper, orders
from workloads.payloads import NewTensor
from workloads.timing import Effort, Figures, seconds_per_operation
from workloads.transports import Channel, Transport


def answer(control: Connection, requests: Channel, replies: Channel, payload: NewTensor) -> None:
    get, check = requests.receiver(), payload.checker(requests.bytes_of)
    put, make = replies.sender(), payload.maker()
    for count in orders(control):
        for index in range(count):
            check(get(), index)
            put(make(index + 1))


def round_trip(transport: Transport, effort: Effort, size_bytes: int, depth: int) -> Figures:
    """A new tensor each way, each checked before the next is made."""
    payload = NewTensor(size_bytes)
    requests, replies = transport.channel(payload, depth), transport.channel(payload, depth)
    with helper(transport, answer, requests, replies, payload) as server:
        put, make = requests.sender(), payload.maker()
        get, check = replies.receiver(), payload.checker(replies.bytes_of)

        def run_pass(count: int) -> None:
            server.send(count)
            for index in range(count):
                put(make(index))
                reply = get()
                check(reply, index + 1)
            transport.audit_tensors([reply])

        return {"seconds": seconds_per_operation(run_pass, effort)}


def _send_after(control: Connection, channel: Channel, payload: NewTensor) -> None:
    """For each order, wait that many seconds, send a tensor, and report when the send began."""
    put, make = channel.sender(), payload.maker()
    for index, delay_seconds in enumerate(orders(control)):
        tensor = make(index)
        time.sleep(delay_seconds)
        start = perf_counter()
        put(tensor)
        control.send(start)


def first_send(transport: Transport, effort: Effort, size_bytes: int) -> Figures:
    """From ``put()`` of the first tensor that the processes ever exchange until its pages have been checked."""
    payload = NewTensor(size_bytes)
    channel = transport.channel(payload, 1)
    with helper(transport, _send_after, channel, payload) as sender:
        get, check = channel.receiver(), payload.checker(channel.bytes_of)
        sender.send(0)
        tensor = get()
        check(tensor, 0)
        end = perf_counter()  # The clock is the machine's, so two processes can share it.
        transport.audit_tensors([tensor])
        return {"seconds": end - sender.recv()}


def idle_seconds(effort: Effort) -> float:
    return 5 * effort.seconds


def idle(transport: Transport, effort: Effort, size_bytes: int) -> Figures:
    """The share of a core that a receiver uses while it waits, as in the stream rows, on an empty channel."""
    payload = NewTensor(size_bytes)
    channel = transport.channel(payload, 1)
    with helper(transport, _send_after, channel, payload) as sender:
        get, check = channel.receiver(), payload.checker(channel.bytes_of)
        sender.send(0)
        check(get(), 0)
        sender.send(idle_seconds(effort))
        start, cpu_start = perf_counter(), time.process_time()
        tensor = get()
        cores = (time.process_time() - cpu_start) / (perf_counter() - start)
        check(tensor, 1)
        transport.audit_tensors([tensor])
        return {"cores": cores}
