"""A stream of messages from one process to another."""

from multiprocessing.connection import Connection

from .helpers import helper, orders
from .payloads import NewTensor, Payload
from .timing import Effort, Figures, seconds_per_operation
from .transports import Channel, Transport


def _produce(control: Connection, channel: Channel, payload: Payload) -> None:
    put, make = channel.sender(), payload.maker()
    for numbers in orders(control):
        for index in numbers:
            put(make(index))


def seconds_per_message(transport: Transport, effort: Effort, payload: Payload, depth: int) -> float:
    return seconds_through(transport.channel(payload, depth), transport, effort, payload, depth)


def seconds_through(channel: Channel, transport: Transport, effort: Effort, payload: Payload, min_count: int) -> float:
    """The clock runs from the request for the first message until the last one has been checked."""
    with helper(transport, _produce, channel, payload) as producer:
        get, check = channel.receiver(), payload.checker(channel.bytes_of)
        numbers = range(0)

        def run_pass(count: int) -> None:
            nonlocal numbers
            numbers = range(numbers.stop, numbers.stop + count)
            producer.send(numbers)
            for index in numbers[:-1]:
                check(get(), index)
            last = get()
            check(last, numbers[-1])
            transport.audit_tensors(payload.tensors_in(last))

        return seconds_per_operation(run_pass, effort, min_count)


def stream(transport: Transport, effort: Effort, size_bytes: int, depth: int) -> Figures:
    return {"seconds": seconds_per_message(transport, effort, NewTensor(size_bytes), depth)}
