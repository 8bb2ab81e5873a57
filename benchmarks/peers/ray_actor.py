"""Ray: a driver and one actor, passing NumPy views of the tensors, which Ray reads without a copy."""

import ctypes
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
import psutil
import ray
from extra_workloads.latency import idle_seconds
from ray.dag import InputNode
from workloads.payloads import NewTensor
from workloads.timing import Effort, Figures, seconds_per_operation
from workloads.transports import Transport, UnfairMeasurementError

_OBJECT_STORE_BYTES = 1 << 30


def _array_bytes(array: np.ndarray) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)


class Ray(Transport):
    def __init__(self) -> None:
        if psutil.net_if_addrs().keys() != {"lo"}:
            raise UnfairMeasurementError(
                "Ray calls cloud metadata addresses, so it starts only in a network namespace that has nothing "
                "but loopback. Start it through benchmarks/run.py."
            )
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", PYTHONPATH=os.pathsep.join(sys.path))
        ray.init(
            address="local",
            num_cpus=1,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address="127.0.0.1",
            _temp_dir=tempfile.gettempdir(),
        )

    def close(self) -> None:
        ray.shutdown()


@ray.remote
class _Receiver:
    def __init__(self, size_bytes: int) -> None:
        payload = NewTensor(size_bytes)
        self._make, self._check = payload.maker(), payload.checker(_array_bytes)

    def take(self, message: tuple[np.ndarray, int]) -> None:
        self._check(*message)

    def answer(self, message: tuple[np.ndarray, int]) -> np.ndarray:
        self._check(*message)
        return self._make(message[1] + 1).numpy()


def _caller(method: Any, size_bytes: int, depth: int) -> Callable[[Any], Any]:
    """Call through a compiled graph, which reuses its buffers and beats ``method.remote()`` at every size."""
    with InputNode() as message:
        graph = method.bind(message)
    return graph.experimental_compile(_buffer_size_bytes=size_bytes + 4096, _max_inflight_executions=depth).execute


def stream(transport: Ray, effort: Effort, size_bytes: int, depth: int) -> Figures:
    receiver = _Receiver.remote(size_bytes)
    call, make = _caller(receiver.take, size_bytes, depth), NewTensor(size_bytes).maker()

    def run_pass(count: int) -> None:
        pending: deque[Any] = deque()
        for index in range(count):
            if len(pending) == depth:
                ray.get(pending.popleft())
            pending.append(call((make(index).numpy(), index)))
        while pending:
            ray.get(pending.popleft())

    return {"seconds": seconds_per_operation(run_pass, effort, min_count=depth)}


def round_trip(transport: Ray, effort: Effort, size_bytes: int, depth: int) -> Figures:
    payload, receiver = NewTensor(size_bytes), _Receiver.remote(size_bytes)
    call, make, check = _caller(receiver.answer, size_bytes, depth), payload.maker(), payload.checker(_array_bytes)

    def run_pass(count: int) -> None:
        for index in range(count):
            check(ray.get(call((make(index).numpy(), index))), index + 1)

    return {"seconds": seconds_per_operation(run_pass, effort)}


def idle(transport: Ray, effort: Effort, size_bytes: int) -> Figures:
    """The share of a core that the driver, the actor and Ray's own services use between calls."""
    receiver = _Receiver.remote(size_bytes)
    ray.get(receiver.take.remote((NewTensor(size_bytes).maker()(0).numpy(), 0)))
    time.sleep(idle_seconds(effort))  # The services are still starting when the first call returns.
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    start, cpu_start = perf_counter(), cpu_seconds()
    time.sleep(idle_seconds(effort))
    return {"cores": (cpu_seconds() - cpu_start) / (perf_counter() - start)}
