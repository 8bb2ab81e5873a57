"""A stream of new CUDA tensors from one process to another, which drops each."""

import os
from multiprocessing.connection import Connection

import torch

from .helpers import helper, orders
from .payloads import CorruptMessageError
from .timing import Effort, Figures, seconds_per_operation
from .transports import Channel, QueueChannel, Transport

# Each message is filled with one of this many values, in turn. It is a prime, so that two messages that are a queue's
# length apart differ, and a block that is reused too early is noticed.
_STAMPS = 7


def _produce(control: Connection, channel: Channel, size_bytes: int) -> None:
    put = channel.sender()
    templates = [torch.full((size_bytes,), 1 + stamp, dtype=torch.uint8).cuda() for stamp in range(_STAMPS)]
    for numbers in orders(control):
        for index in numbers:
            put(templates[index % _STAMPS].clone())


def stream(transport: Transport, effort: Effort, size_bytes: int, depth: int, mode: str) -> Figures:
    """The receiver copies each tensor's last byte to a log on the GPU, so it waits for the GPU only once a pass."""
    os.environ["ZEROLINK_CUDA"] = mode
    queue = QueueChannel(transport.context.Queue(depth))
    with helper(transport, _produce, queue, size_bytes) as producer:  # forked before this process starts CUDA
        get = queue.receiver()
        numbers = range(0)

        def run_pass(count: int) -> None:
            nonlocal numbers
            numbers = range(numbers.stop, numbers.stop + count)
            log = torch.empty(count, dtype=torch.uint8, device="cuda")
            producer.send(numbers)
            for entry in log.split(1)[:-1]:
                entry.copy_(get()[-1:])
            log[-1:].copy_((last := get())[-1:])
            transport.audit_tensors([last])
            for index, stamp in zip(numbers, log.tolist(), strict=True):
                if stamp != 1 + index % _STAMPS:
                    raise CorruptMessageError(index)

        return {"seconds": seconds_per_operation(run_pass, effort, min_count=depth)}
