"""The public calls that set, read and prepare the pool itself."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import torch

from ._memory import ENABLED, collect, growth, home, lib, settings, statistics
from ._memory.statistics import Stats
from ._sharing import Device, empty

T = TypeVar("T")
Size = int | float | str


def _require_host(device: Device, call: str) -> None:
    if device is not None and torch.device(device).type != "cpu":
        raise ValueError(f"{call}() knows no pool on {device!r}. Pass device='cpu'.")


def configure(
    *,
    limit: Size | None = None,
    cache_limit: Size | None = None,
    verify: bool | None = None,
    grace: float | None = None,
) -> None:
    """Changes the given settings for every process of the pool. If one value is bad, nothing changes.

    Args:
        limit: The most memory that the pool's blocks may take, such as ``"8G"``.
        cache_limit: The most free memory that stays warm for reuse.
        verify: Whether to take a checksum of each tensor at its send, and check it at its receipt.
        grace: For how many seconds an unread tensor in a pipe or a standard queue outlasts its sender.
    """
    fields = settings.from_arguments(limit=limit, cache_limit=cache_limit, verify=verify, grace=grace)
    if ENABLED:
        home().change_settings(**fields)


def stats(device: Device = "cpu") -> Stats:
    """The pool's figures over all its processes, after taking back what dead ones held."""
    _require_host(device, "stats")
    if not ENABLED:
        return Stats()
    collect()
    return statistics.snapshot(home())


def empty_cache() -> None:
    """Gives the pool's free pages back to the system, reserved ones too. It never moves a live tensor."""
    if ENABLED:
        collect()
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
    _require_host(device, "reserve")
    size = settings.parse_size(nbytes, "nbytes")
    return _in_background(lambda: growth.reserve(home(), size) if ENABLED else None)


def empty_async(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, device: Device = None
) -> "Future[torch.Tensor]":
    """`empty`, in the background."""
    chosen = dtype or torch.get_default_dtype()
    return _in_background(lambda: empty(*size, dtype=chosen, device=device))
