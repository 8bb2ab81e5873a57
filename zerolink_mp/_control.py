"""The public calls that set, read and prepare the pool itself."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import torch

from ._memory import ENABLED, collect, growth, home, lib, settings, slabs, statistics
from ._memory.statistics import Stats
from ._sharing import Device, as_device, empty

T = TypeVar("T")
Size = int | float | str


def _ordinal(device: Device, call: str) -> int | None:
    """None for the host."""
    if (parsed := as_device(device)).type == "cpu":
        return None
    if parsed.type != "cuda":
        raise ValueError(f"{call}() knows no pool on {device!r}. Pass 'cpu' or a CUDA device, such as 'cuda:0'.")
    from .cuda import _torch

    return _torch.ordinal_of(parsed)


def _gpu_number(ordinal: int) -> int:
    from .cuda import _gpus

    return _gpus.number_of(ordinal)


def configure(
    *,
    limit: Size | None = None,
    cache_limit: Size | None = None,
    verify: bool | None = None,
    grace: float | None = None,
    pin: bool | None = None,
    device: Device = "cpu",
) -> None:
    """Changes the given settings for every process of the pool. If one value is bad, nothing changes.

    Args:
        limit: The most memory that the pool's blocks may take, such as ``"8G"``.
        cache_limit: The most free memory that stays warm for reuse.
        verify: Whether to take a checksum of each tensor at its send, and check it at its receipt.
        grace: For how many seconds an unread tensor in a pipe or a standard queue outlasts its sender.
        pin: Whether DataLoader workers make their batches in pinned slabs.
        device: Whose `limit` and `cache_limit` these are. The other settings are the same for all devices.
    """
    fields = settings.from_arguments(limit=limit, cache_limit=cache_limit, verify=verify, grace=grace, pin=pin)
    ordinal = _ordinal(device, "configure")
    if not ENABLED:
        return
    if ordinal is not None:
        limits = {name: fields.pop(name) for name in ("limit_bytes", "cache_limit_bytes") if name in fields}
        slabs.change_limits(home(), number := _gpu_number(ordinal), **limits)
        slabs.give_back(home(), [number], everything=False)
    home().change_settings(**fields)


def stats(device: Device = "cpu") -> Stats:
    """The pool's figures over all its processes, after taking back what dead ones held."""
    ordinal = _ordinal(device, "stats")
    if not ENABLED:
        return Stats()
    collect()
    if ordinal is not None:
        return statistics.gpu_snapshot(home(), slabs.record(home(), _gpu_number(ordinal)))
    return statistics.snapshot(home())


def empty_cache(device: Device = None) -> None:
    """Gives back the free memory of one device or of all, reserved memory too. It never moves a live tensor."""
    ordinal = _ordinal(device, "empty_cache")
    if not ENABLED:
        return
    collect()
    if (device is None or ordinal is not None) and (segments := sys.modules.get(f"{__package__}.cuda._segments")):
        segments.empty_cache()
    numbers = [lib.ZL_PINNED if ordinal is None else _gpu_number(ordinal)]
    slabs.give_back(home(), slabs.devices(home()) if device is None else numbers, everything=True)
    if ordinal is None:
        lib.zl_empty_cache(home().c)


def _in_background(work: Callable[[], T]) -> "Future[T]":
    """A thread for each call, so that none is left over when the program next forks."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name="zerolink_mp").start()
    return future


def reserve(nbytes: Size, device: Device = "cpu") -> "Future[None]":
    """Warms that much free memory in the background, and keeps it warm until `empty_cache`."""
    ordinal, size = _ordinal(device, "reserve"), settings.parse_size(nbytes, "nbytes")
    if ordinal is not None and ENABLED:
        from .cuda import _allocator

        return _in_background(functools.partial(_allocator.reserve, ordinal, size))
    return _in_background(lambda: growth.reserve(size) if ENABLED else None)


def empty_async(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, device: Device = None, pin_memory: bool = False
) -> "Future[torch.Tensor]":
    """`empty`, in the background."""
    chosen = dtype or torch.get_default_dtype()
    # The current GPU and stream belong to a thread, so they are read on the caller's.
    stream = torch.cuda.current_stream(as_device(device)) if as_device(device).type == "cuda" else None

    def allocate() -> torch.Tensor:
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            return empty(*size, dtype=chosen, device=device if stream is None else stream.device, pin_memory=pin_memory)

    return _in_background(allocate)
