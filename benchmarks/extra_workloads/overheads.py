"""Costs outside any queue: importing, allocating and starting a process."""

from statistics import median
from time import perf_counter
from typing import Any

import torch
from workloads.timing import Effort, Figures, seconds_per_operation
from workloads.transports import Torch, Zerolink


def import_time(transport: Zerolink, effort: Effort) -> Figures:
    """What the import adds in a process that has imported torch and torch.multiprocessing."""
    start = perf_counter()
    _ = transport.mp
    seconds = perf_counter() - start
    transport.audit_tensors([transport.shared_allocator()(1)])
    return {"seconds": seconds}


def allocation(transport: Torch | Zerolink, effort: Effort, size_bytes: int) -> Figures:
    """Make a tensor in shared memory and drop it, without touching its pages."""
    allocate = transport.shared_allocator()
    transport.audit_tensors([allocate(size_bytes)])

    def run_pass(count: int) -> None:
        for _ in range(count):
            allocate(size_bytes)

    return {"seconds": seconds_per_operation(run_pass, effort)}


def _note_time(slot: Any) -> None:
    slot.value = perf_counter()


def process_start(transport: Torch | Zerolink, effort: Effort, tensors: int, size_bytes: int, pooled: int) -> Figures:
    """Fork while many tensors are alive.

    Of ours, `pooled` are in the pool, and the child needs a lease on each. Torch's are all private, which is its best
    case: it needs a descriptor and a mapping for each shared tensor, and cannot have this many.
    """
    allocate = transport.shared_allocator()
    live = [allocate(size_bytes) for _ in range(pooled if isinstance(transport, Zerolink) else 0)]
    transport.audit_tensors(live)
    live += [torch.empty(size_bytes, dtype=torch.uint8) for _ in range(tensors - len(live))]

    child_began = transport.context.RawValue("d")
    running, joined = [], []
    for _ in range(3 if effort.quick else 15):
        process = transport.context.Process(target=_note_time, args=(child_began,))
        start = perf_counter()
        process.start()
        returned = perf_counter()
        process.join()
        joined.append(perf_counter() - start)
        if process.exitcode:
            raise RuntimeError(f"the child exited with status {process.exitcode}")
        running.append(max(returned, child_began.value) - start)
    return {"running": median(running), "joined": median(joined)}
