"""Finding what another program has published."""

import os
import resource
from multiprocessing.connection import Connection

import torch
from workloads.helpers import helper, orders
from workloads.timing import Effort, Figures, seconds_per_operation
from workloads.transports import Zerolink


def _publish(control: Connection, transport: Zerolink, name: str, size_bytes: int) -> None:
    from zerolink_mp._memory import start_new_family

    start_new_family()  # a pool of its own, as an unrelated program has
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    transport.mp.publish(name, torch.ones(size_bytes, dtype=torch.uint8))
    for others in orders(control):
        for number in range(others):
            transport.mp.publish(f"{name} {number}", number)
        control.send("done")


def attach(transport: Zerolink, effort: Effort, size_bytes: int, others: int) -> Figures:
    """Attach a tensor and drop it: alone, and then beside other names, each of which is also an open descriptor."""
    name, mp = f"benchmark {os.urandom(8).hex()}", transport.mp
    transport.audit_tensors([transport.shared_allocator()(1)])

    def run_pass(count: int) -> None:
        for _ in range(count):
            mp.attach(name)

    with helper(transport, _publish, transport, name, size_bytes) as control:
        if mp.attach(name).sum() != size_bytes:
            raise RuntimeError("the attached tensor is not the published one")
        alone = seconds_per_operation(run_pass, effort)
        control.send(others)
        control.recv()
        return {"alone": alone, "crowded": seconds_per_operation(run_pass, effort)}
