"""The public calls that set, read and prepare the pool itself."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import torch

from .._base import settings
from .._memory.statistics import Stats
from .._tensors import devices
from .._tensors.devices import DeviceLike
from .tensors import empty

T = TypeVar("T")
Size = int | float | str
_LIMITS = ("limit_bytes", "cache_limit_bytes")


def _find(device: DeviceLike, call: str) -> tuple[devices.Device, int]:
    if (parsed := devices.parse(device)).type not in ("cpu", "cuda"):
        raise ValueError(f"{call}() knows no pool on {device!r}. Pass 'cpu' or a CUDA device, such as 'cuda:0'.")
    return devices.named(parsed.type), devices.ordinal_of(parsed)


def configure(
    *,
    limit: Size | None = None,
    cache_limit: Size | None = None,
    verify: bool | None = None,
    grace: float | None = None,
    pin: bool | None = None,
    device: DeviceLike = "cpu",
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
    found, ordinal = _find(device, "configure")
    found.configure({name: fields.pop(name) for name in _LIMITS if name in fields}, ordinal)
    devices.host.configure(fields, 0)


def stats(device: DeviceLike = "cpu") -> Stats:
    """The pool's figures over all its processes, after taking back what dead ones held."""
    found, ordinal = _find(device, "stats")
    return found.stats(ordinal)


def empty_cache(device: DeviceLike = None) -> None:
    """Gives back the free memory of one device or of all, reserved memory too. It never moves a live tensor.

    On a GPU it first waits for the work on dropped tensors, and returns once other programs can have the memory.
    """
    found, ordinal = _find(device, "empty_cache")
    for name in ("cuda", "pinned") if device is None else ():
        if name in devices.loaded:
            devices.loaded[name].empty_cache(None)
    found.empty_cache(None if device is None else ordinal)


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


def reserve(nbytes: Size, device: DeviceLike = "cpu") -> "Future[None]":
    """Warms that much free memory in the background, and keeps it warm until `empty_cache`."""
    (found, ordinal), size = _find(device, "reserve"), settings.parse_size(nbytes, "nbytes")
    return _in_background(lambda: found.reserve(size, ordinal))


def empty_async(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, device: DeviceLike = None, pin_memory: bool = False
) -> "Future[torch.Tensor]":
    """`empty`, in the background."""
    chosen = dtype or torch.get_default_dtype()
    # The current GPU and stream belong to a thread, so they are read on the caller's.
    stream = None
    if (where := devices.parse(device)).type == "cuda":
        with torch.cuda.device(where):
            stream = torch.cuda.current_stream()

    def allocate() -> torch.Tensor:
        if stream is not None:  # never undone, since going back to the new thread's GPU 0 would make a context there
            torch.cuda.set_stream(stream)
        return empty(*size, dtype=chosen, device=device if stream is None else stream.device, pin_memory=pin_memory)

    return _in_background(allocate)
