"""Finding or starting the cluster, and the actor options that put a worker on its device."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import ray
import torch

Devices = str | torch.device | Sequence[int | str | torch.device] | None

_SHARES_OF_A_GPU = 1000
# No CPU is reserved, so that a group may have more workers than the cluster has cores. But Ray places an actor that
# asks for nothing at random, so a token amount of memory makes it take the nodes in turn.
_SPREAD = {"num_cpus": 0, "memory": 1 << 20, "scheduling_strategy": "SPREAD"}

_lock = threading.Lock()
_users = 0  # how many groups use a connection to Ray that `connect` made


def connect() -> bool:
    """Connects to Ray if need be. False if the program itself had connected: the caller must then not `disconnect`."""
    global _users
    with _lock:
        if not ray.is_initialized():
            ray.init(include_dashboard=False)
        elif not _users:
            return False
        _users += 1
        return True


def disconnect() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            ray.shutdown()


class Seat(NamedTuple):
    """Where one worker runs. A worker that replaces a dead one takes its seat."""

    gpu: int | None
    """The worker's current CUDA device, as the worker numbers them."""
    options: dict[str, Any]


def parse_devices(devices: Devices) -> list[torch.device] | None:
    if devices is None:
        return None
    remedy = "Pass 'cpu', 'cuda', or a list of GPUs such as [0, 1] or ['cuda:0', 'cuda:1']."
    listed = [devices] if isinstance(devices, str | torch.device) else devices
    try:
        parsed = [torch.device("cuda", one) if type(one) is int else torch.device(one) for one in listed]
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"devices={devices!r} does not name devices. {remedy}") from error
    if not parsed or any(device.type not in ("cpu", "cuda") for device in parsed):
        raise ValueError(f"devices={devices!r} names no device that a worker can use. {remedy}")
    return parsed


def seats(num_workers: int, devices: list[torch.device] | None) -> list[Seat]:
    gpus = int(ray.cluster_resources().get("GPU", 0))
    devices = devices or [torch.device("cuda" if gpus else "cpu")]
    chosen = [devices[index % len(devices)] for index in range(num_workers)]
    on_gpus = sum(device.type == "cuda" for device in chosen)
    if on_gpus and not gpus:
        raise ValueError("devices= asks for GPUs, and the Ray cluster has none. Pass devices='cpu', or leave it out.")
    return [Seat(None, _SPREAD) if d.type == "cpu" else _gpu_seat(d.index, math.ceil(on_gpus / gpus)) for d in chosen]


def _gpu_seat(index: int | None, workers_per_gpu: int) -> Seat:
    if index is None:
        return Seat(0, _SPREAD | {"num_gpus": max(1, _SHARES_OF_A_GPU // workers_per_gpu) / _SHARES_OF_A_GPU})
    # Ask for the smallest share of a GPU, only so that Ray picks a node that has some. The variable stops Ray from
    # hiding the others, so `index` is the node's own number for the GPU.
    variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    return Seat(index, _SPREAD | {"num_gpus": 1 / _SHARES_OF_A_GPU, "runtime_env": {"env_vars": variables}})
