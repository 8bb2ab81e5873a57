"""What ``bench`` measures, and who takes part."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

KIB = 1 << 10
MIB = 1 << 20

# Queue bounds, the same for every contestant. The short one keeps large messages from piling up in memory.
LONG_QUEUE = 64
SHORT_QUEUE = 8


@dataclass(frozen=True)
class Contestant:
    name: str
    factory: str
    """``module:class`` of its ``workloads.transports.Transport``."""
    own_workloads: str | None = None
    """For a contestant that is not a queue: a module with its own version of each workload, by the same name."""
    launcher: tuple[str, ...] = ()
    """A command to start the interpreter under."""
    single_round: bool = False
    """Measure it only once unless rounds are asked for, because it is slow to start."""


@dataclass(frozen=True)
class Figure:
    """One number that a workload returns. Lower is always better."""

    label: str
    key: str = "seconds"
    unit: Literal["seconds", "ratio", "cores", "bytes"] = "seconds"


TORCH = Contestant("torch", "workloads.transports:Torch")
OURS = Contestant("zerolink_mp", "workloads.transports:Zerolink")


@dataclass(frozen=True)
class Row:
    name: str
    workload: str
    """``module:function``, called with a transport, the effort and ``parameters``."""
    figures: tuple[Figure, ...]
    parameters: Mapping[str, int | str] = field(default_factory=dict)
    contestants: tuple[str, ...] = (TORCH.name, OURS.name)
    single_round: bool = False
    """Measure it only once unless rounds are asked for."""


def _stream(name: str, label: str, size_bytes: int, depth: int) -> Row:
    parameters = {"size_bytes": size_bytes, "depth": depth}
    return Row(name, "workloads.queues:stream", (Figure(f"Queue, {label} tensors"),), parameters)


STREAMS = (
    _stream("queue-4k", "4 KiB", 4 * KIB, LONG_QUEUE),
    _stream("queue-1m", "1 MiB", MIB, SHORT_QUEUE),
    _stream("queue-16m", "16 MiB", 16 * MIB, SHORT_QUEUE),
)
DATALOADER = Row("dataloader", "workloads.loader:epoch", (Figure("DataLoader, 37 MiB batches"),))
FRAGMENTATION = Row(
    "fragmentation",
    "workloads.fragmentation:churn",
    (
        Figure("Held per byte in use, after churn and empty_cache()", "pool", "ratio"),
        Figure("The same tensors in power-of-two blocks (computed)", "power_of_two", "ratio"),
    ),
    contestants=(OURS.name,),
    single_round=True,  # The churn is seeded, so more rounds would only repeat it.
)
ROWS = (*STREAMS, DATALOADER, FRAGMENTATION)


def _cuda_streams(prefix: str, label: str, size_bytes: int, **extra: int) -> list[Row]:
    return [
        Row(
            f"{prefix}-{mode}",
            "workloads.cuda:stream",
            (Figure(f"Queue, {label}, ZEROLINK_CUDA={mode}"),),
            {"size_bytes": size_bytes, "depth": SHORT_QUEUE, "mode": mode, **extra},
        )
        for mode in ("sync", "vmm")
    ]


CUDA_ROWS = (
    *_cuda_streams("cuda", "1 MiB CUDA tensors", MIB),
    # This shows what a send costs by waiting for the GPU, which torch's does not.
    *_cuda_streams("cuda-busy", "1 MiB CUDA tensors, busy sender", MIB, work_ms=5),
    # This is torch's best case: while a receiver has any tensor of a segment, it need not open that segment again.
    *_cuda_streams("cuda-4k", "4 KiB CUDA tensors, the last kept", 4 * KIB, kept=1),
    *_cuda_streams("cuda-16m", "16 MiB CUDA tensors", 16 * MIB),
)
