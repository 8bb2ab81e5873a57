"""Who may know the address of a CUDA storage. A move changes it, which torch's own sharing never does.

These notes must be taken from import on, long before the first CUDA tensor is sent. Taking them makes no CUDA call.
"""

import functools
import gc
import threading
from collections.abc import Callable
from typing import Any

import torch

from .._base import forks
from .._base.extension import native
from .._compat import storages, tensors
from . import layouts
from .patches import patch

gate = threading.RLock()
"""Held around GPU housekeeping and moves. A capture passes through it, so none begins in the middle of those."""

capture_streams: set[tuple[int, int]] = set()
"""The ordinal and the handle of each stream on which torch has begun a capture, and not ended it."""

_has_captured = _imported_late = False


def keep_in_place(storage: torch.UntypedStorage) -> None:
    storage._zerolink_stays = True  # type: ignore[attr-defined]


@functools.cache
def _had_graphs_at_import() -> bool:
    return _imported_late and any(issubclass(type(obj), torch.cuda.CUDAGraph) for obj in gc.get_objects())


def all_may_be_kept() -> bool:
    """A graph may have recorded any address."""
    return storages.cuda_export() is None or _has_captured or _had_graphs_at_import()


def may_be_kept(storage: torch.UntypedStorage) -> bool:
    """A storage that cannot be resized is not from torch's allocator, so it has another owner."""
    return not storage.resizable() or hasattr(storage, "_zerolink_stays")


def _noting_capture(original: Callable[..., Any]) -> Callable[..., Any]:
    def capture_begin(*args: Any, **kwargs: Any) -> Any:
        global _has_captured
        with gate:
            stream, _has_captured = torch.cuda.current_stream(), True
            capture_streams.add((stream.device_index, stream.cuda_stream))
            return original(*args, **kwargs)

    return capture_begin


def _noting_end(original: Callable[..., Any]) -> Callable[..., Any]:
    """The stream may be another library's, which may destroy it. The driver can then crash on its handle."""

    def capture_end(*args: Any, **kwargs: Any) -> Any:
        stream = torch.cuda.current_stream()
        try:
            return original(*args, **kwargs)
        finally:
            with gate:
                capture_streams.discard((stream.device_index, stream.cuda_stream))

    return capture_end


def _noting_export(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def export(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        with tensors.without_overrides():
            if self.is_cuda and layouts.has_storage(self):
                keep_in_place(self.untyped_storage())
        return result

    return export


def _noting_ipc(original: Callable[..., Any]) -> Callable[..., Any]:
    def share(self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        with gate:
            if self.is_cuda and native.lease_of(self) is not None:
                raise RuntimeError(
                    "torch's own CUDA sharing cannot send a storage that is in a zerolink_mp slab. Send it through "
                    "ForkingPickler or a queue, send a clone(), or set ZEROLINK_CUDA=torch."
                )
            keep_in_place(self)
        return original(self, *args, **kwargs)

    return share


@forks.in_child
def _renew_gate() -> None:
    global gate
    gate = threading.RLock()


def install() -> None:
    global _imported_late
    if not torch.backends.cuda.is_built():
        return
    _imported_late = torch.cuda.is_initialized()
    tensor: Any = torch.Tensor
    patch(torch.cuda.CUDAGraph, "capture_begin", _noting_capture)
    patch(torch.cuda.CUDAGraph, "capture_end", _noting_end)
    patch(tensor, "__dlpack__", _noting_export)
    tensor.__cuda_array_interface__ = property(_noting_export(tensor.__cuda_array_interface__.fget))
    if (share := storages.cuda_export()) is not None:
        patch(torch.UntypedStorage, share, _noting_ipc)
