"""A stream of new CUDA tensors from one process to another."""

import collections
import os
import time
from multiprocessing.connection import Connection

import torch

from .helpers import helper, orders
from .payloads import CorruptMessageError
from .timing import Effort, Figures, seconds_per_operation
from .transports import Channel, QueueChannel, Transport

# Each message is filled with one of this many values, in turn. It is a prime, so that two messages that are a queue's
# length apart differ, and a block that is reused too early is noticed.
_STAMPS = 7
_CYCLES_PER_MS = 2_000_000  # at about 2 GHz


def _produce(control: Connection, channel: Channel, size_bytes: int, work_ms: int) -> None:
    """With `work_ms`, each tensor takes that long on the host and then on the GPU. A send may let the two overlap."""
    put = channel.sender()
    templates = [torch.full((size_bytes,), 1 + stamp, dtype=torch.uint8).cuda() for stamp in range(_STAMPS)]
    for numbers in orders(control):
        for index in numbers:
            if work_ms:
                time.sleep(work_ms / 1000)
                torch.cuda._sleep(work_ms * _CYCLES_PER_MS)
            put(templates[index % _STAMPS].clone())


def stream(
    transport: Transport, effort: Effort, size_bytes: int, depth: int, mode: str, work_ms: int = 0, kept: int = 0
) -> Figures:
    """The receiver copies each tensor's last byte to a log on the GPU, so it waits for the GPU only once a pass.

    It drops all but the latest `kept` tensors at once.
    """
    os.environ["ZEROLINK_CUDA"] = mode
    queue = QueueChannel(transport.context.Queue(depth))
    with helper(transport, _produce, queue, size_bytes, work_ms) as producer:  # forked before CUDA starts here
        get = queue.receiver()
        numbers = range(0)

        def run_pass(count: int) -> None:
            nonlocal numbers
            numbers = range(numbers.stop, numbers.stop + count)
            log = torch.empty(count, dtype=torch.uint8, device="cuda")
            latest: collections.deque[torch.Tensor] = collections.deque(maxlen=kept)
            producer.send(numbers)
            for entry in log.split(1)[:-1]:
                entry.copy_((tensor := get())[-1:])
                latest.append(tensor)
                del tensor
            log[-1:].copy_((last := get())[-1:])
            transport.audit_tensors([last])
            for index, stamp in zip(numbers, log.tolist(), strict=True):
                if stamp != 1 + index % _STAMPS:
                    raise CorruptMessageError(index)

        return {"seconds": seconds_per_operation(run_pass, effort, min_count=depth)}
