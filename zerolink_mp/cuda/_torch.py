"""All that the slabs and their ordering need from torch's CUDA runtime."""

import functools
from collections.abc import Set
from typing import Any

import torch

from .._base.extension import native
from .._compat import storages, tensors
from .._tensors import devices, layouts
from ._driver import CudaUnavailableError

DLPACK_DEVICE_TYPE = 2
_NO_STREAMS: Set[tuple[int, int]] = frozenset()

current_stream = tensors.current_cuda_stream


def require_cuda_build() -> None:
    if not torch.backends.cuda.is_built():
        raise CudaUnavailableError(f"torch {torch.__version__} was not built for CUDA. Install a CUDA build of it.")


def initialise() -> None:
    require_cuda_build()
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise CudaUnavailableError(f"torch cannot use CUDA: {error}") from error
    _allow_resizing()


@functools.cache
def _allow_resizing() -> None:
    """A storage over a block gets torch's allocator, so that a resize takes it out of the pool."""
    if storages.resize_fields() is not None and (allocator := storages.cuda_allocator()) is not None:
        native.bind_gpu_allocator(allocator.value)


def ordinal_of(device: torch.device | str | int) -> int:
    if (parsed := torch.device("cuda", device) if isinstance(device, int) else torch.device(device)).type != "cuda":
        raise ValueError(f"{device!r} is not a CUDA device. Name one as 'cuda:0' or by its number.")
    return devices.ordinal_of(parsed)


def stream_getter() -> int:
    """The address of a C function that does what `current_stream` does, for a thread that may not have the GIL."""
    if (address := storages.stream_getter()) is None:
        raise CudaUnavailableError("This build of torch does not tell C its current stream.")
    return address


def declared_streams(storage: torch.UntypedStorage) -> Set[tuple[int, int]]:
    """The streams given to `record_stream` for a storage that has no block yet. Its first send passes them on."""
    return getattr(storage, "_zerolink_streams", _NO_STREAMS)


def _declare(tensor: torch.Tensor, stream: Any) -> None:
    with tensors.without_overrides():
        if not (tensor.is_cuda and layouts.has_storage(tensor)):
            return
        storage = tensor.untyped_storage()
    if not hasattr(stream, "cuda_stream"):
        with torch.cuda.stream(stream):
            stream = torch.cuda.current_stream(stream.device)
    if (lease := devices.of(storage).lease_of(storage)) is None:
        storage._zerolink_streams = {*declared_streams(storage), (stream.device_index, stream.cuda_stream)}  # type: ignore[attr-defined]
    else:
        lease.streams.add((stream.device_index, stream.cuda_stream))


def record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """Declares that `stream` uses a CUDA tensor, so that a later send comes after that stream's work.

    It also does what ``Tensor.record_stream`` does. A pooled tensor needs neither for its memory's sake.
    """
    if not isinstance(tensor, torch.Tensor) or not isinstance(stream, torch.Stream):
        kinds = f"{type(tensor).__name__} and {type(stream).__name__}"
        raise TypeError(f"record_stream() takes a tensor and a torch.cuda.Stream, not {kinds}")
    if not tensor.is_cuda or stream.device.type != "cuda":
        raise ValueError(
            f"record_stream() takes a CUDA tensor and stream, not those of {tensor.device} and {stream.device}. "
            "A pinned tensor needs no declaration: its memory waits for every stream."
        )
    for component in layouts.components(tensor):
        component.record_stream(stream)
        _declare(component, stream)
