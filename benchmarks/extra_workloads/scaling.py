"""Whether an operation costs the same in a full pool as in one a tenth as full."""

import contextlib
import gc
from collections import deque
from multiprocessing.connection import Connection

import torch
from workloads.helpers import helper, orders
from workloads.payloads import NewTensor
from workloads.queues import seconds_per_message
from workloads.timing import Effort, Figures, seconds_per_operation
from workloads.transports import Zerolink

from .overheads import allocation

_HELD_BYTES = 64


def live_tensors(transport: Zerolink, effort: Effort, tensors: int, size_bytes: int, depth: int) -> Figures:
    allocate = transport.shared_allocator()
    live: deque[torch.Tensor] = deque()

    # Freeing the oldest, and not the newest, keeps the allocator from serving one block over and over.
    def replace_oldest(count: int) -> None:
        for _ in range(count):
            live.popleft()
            live.append(allocate(_HELD_BYTES))

    figures = {}
    for stage, count in (("tenth", tensors // 10), ("full", tensors)):
        live.extend(allocate(_HELD_BYTES) for _ in range(count - len(live)))
        gc.freeze()  # Python's own walks over a million objects are not the pool's cost.
        figures[f"send_{stage}"] = seconds_per_message(transport, effort, NewTensor(size_bytes), depth)
        figures[f"allocate_{stage}"] = seconds_per_operation(replace_oldest, effort)
    transport.audit_tensors(live)
    return figures


def _hold_a_tensor(control: Connection, transport: Zerolink) -> None:
    tensor = transport.shared_allocator()(_HELD_BYTES)
    for _ in orders(control):
        pass
    transport.audit_tensors([tensor])


def members(transport: Zerolink, effort: Effort, processes: int, size_bytes: int, depth: int) -> Figures:
    """Two of the members work. The others hold a tensor each and sleep, so that the cores stay the same."""
    transport.audit_tensors([transport.shared_allocator()(_HELD_BYTES)])
    figures = {}
    with contextlib.ExitStack() as stack:
        present = 2
        for stage, count in (("tenth", round(processes / 10)), ("full", processes)):
            for _ in range(count - present):
                stack.enter_context(helper(transport, _hold_a_tensor, transport))
            present = count
            figures[f"send_{stage}"] = seconds_per_message(transport, effort, NewTensor(size_bytes), depth)
            figures[f"allocate_{stage}"] = allocation(transport, effort, size_bytes)["seconds"]
    return figures
