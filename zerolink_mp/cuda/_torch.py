"""All that the slabs and their ordering need from torch's CUDA runtime."""

import ctypes
import os
from typing import Any

import torch

from .._compat import tensors
from .._tensors import devices, layouts, patches
from ._driver import CudaUnavailableError

DLPACK_DEVICE_TYPE = 2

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


def ordinal_of(device: torch.device | str | int) -> int:
    if (parsed := torch.device("cuda", device) if isinstance(device, int) else torch.device(device)).type != "cuda":
        raise ValueError(f"{device!r} is not a CUDA device. Name one as 'cuda:0' or by its number.")
    return devices.ordinal_of(parsed)


def stream_getter() -> int:
    """The address of a C function that does what `current_stream` does, for a thread that may not have the GIL."""
    try:
        function = ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD).aoti_torch_get_current_cuda_stream
    except (OSError, AttributeError) as error:
        raise CudaUnavailableError(f"This build of torch does not tell C its current stream ({error}).") from error
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def declared_streams(storage: torch.UntypedStorage) -> set[tuple[int, int]]:
    """The streams given to `record_stream` for a storage that has no block yet. Its first send passes them on."""
    return vars(storage).setdefault("_zerolink_streams", set())  # type: ignore[no-any-return]


def _declare(tensor: torch.Tensor, stream: Any, even_if_unpooled: bool) -> None:
    with tensors.without_overrides():
        if not (tensor.is_cuda and layouts.has_storage(tensor)):
            return
        storage = tensor.untyped_storage()
    if (lease := devices.of(storage).lease_of(storage)) is None and not even_if_unpooled:
        return
    if not hasattr(stream, "cuda_stream"):
        stream = torch.cuda.Stream(
            stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
        )
    (declared_streams(storage) if lease is None else lease.streams).add((stream.device_index, stream.cuda_stream))


def record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """Declares that `stream` uses a CUDA tensor.

    A later send then comes after that stream's work, and once the tensor is dropped its memory waits for that work.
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
        _declare(component, stream, even_if_unpooled=True)


def forward_record_stream() -> None:
    """Makes ``Tensor.record_stream`` declare the stream to us too.

    Torch ignores that call for memory that it did not allocate, which includes any tensor that a send has moved.
    """
    patches.patch(torch.Tensor, "record_stream", _declaring)


def _declaring(original: patches.Method) -> patches.Method:
    def record_stream(self: torch.Tensor, s: Any) -> None:
        original(self, s)
        if not torch.compiler.is_dynamo_compiling():
            _declare(self, s, even_if_unpooled=False)

    return record_stream
