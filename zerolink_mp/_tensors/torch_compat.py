"""Every use that our Python makes of a private part of torch."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import worker as _worker

_CPU = torch.device("cpu")

swap_data_pointers = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
"""None before torch 2.12."""

dlpack_exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

TensorBase, StorageBase = torch._C.TensorBase, torch._C.StorageBase
"""_native/python/glue.h lists what C asks of them."""

is_torch_shared = StorageBase.is_shared  # type: ignore[attr-defined]
"""Torch's own answer, which is true of every storage that it has mapped from a file."""

storage_use_count = torch._C._storage_Use_Count
storage_from_weak = torch.UntypedStorage._new_with_weak_ptr
free_weak_storage = torch.UntypedStorage._free_weak_ref
has_storage = torch._C._has_storage
without_overrides = torch._C.DisableTorchFunction

default_collators, collate_tensors = _collate.default_collate_fn_map, _collate.collate_tensor_fn

MOVES_OUT = ("_share_fd_cpu_", "_share_filename_cpu_")
NEW_SHARED = "_new_shared"
SHARE_CUDA = "_share_cuda_"


def in_torch_shared_memory(storage: torch.UntypedStorage) -> bool:
    if not is_torch_shared(storage):
        return False
    try:
        return bool(storage._get_shared_fd() >= 0)  # type: ignore[attr-defined]
    except RuntimeError:  # kept by torch_shm_manager
        return True


def tensor_count(storage: torch.UntypedStorage) -> int:
    """How many tensors use the storage. A NumPy view keeps a tensor of its own."""
    return int(storage_use_count(storage._cdata)) - 1


def view(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, offset, shape, strides)


def view_on_device(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def version(tensor: torch.Tensor) -> int:
    """Counts the in-place operations on a tensor and its views."""
    return int(tensor._version)


def current_cuda_stream(ordinal: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(ordinal))


def repoint(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> None:
    """``set_``, unseen by autograd."""
    if tensor.is_inference():
        with torch.inference_mode():
            tensor.set_(storage, offset, shape, strides)
    else:
        with torch.no_grad(), torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor):
            tensor.set_(storage, offset, shape, strides)


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def reduce_quantized(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor._reduce_ex_internal(4)  # type: ignore[no-any-return]


REBUILD_NEWER_DTYPE = torch._utils._rebuild_tensor_v3


def rebuild_newer_dtype(storage: torch.UntypedStorage, *rest: Any) -> Any:
    """Torch pickles these tensors with an untyped storage, and counts on ``torch.load`` to hand back a typed one."""
    return REBUILD_NEWER_DTYPE(torch.TypedStorage(wrap_storage=storage, dtype=torch.uint8, _internal=True), *rest)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor only stands for others, and has no memory of its own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and hasattr(
        tensor, "__tensor_flatten__"
    )


def parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The strided tensors whose storages hold this tensor's data."""
    if is_wrapper(tensor):
        return [part for name in tensor.__tensor_flatten__()[0] for part in parts(getattr(tensor, name))]  # type: ignore[attr-defined]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return [tensor.detach().values() if tensor.is_nested else tensor]


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def follow_profiler(tell: Callable[[bool], None]) -> None:
    """Calls `tell` whenever torch's profiler starts or stops recording."""
    set_enabled = torch.autograd.profiler._set_is_profiler_enabled

    def set_and_tell(enable: bool) -> None:
        set_enabled(enable)
        tell(enable)

    torch.autograd.profiler._set_is_profiler_enabled = set_and_tell
    tell(is_profiling())


def worker_info() -> object:
    return _worker._worker_info


def find_worker_result_queue() -> object:
    """The queue on which this DataLoader worker returns batches. Torch keeps it only in a local variable."""
    for top in sys._current_frames().values():
        frame: Any = top
        while frame is not None and frame.f_code.co_name != "_worker_loop":
            frame = frame.f_back
        if frame is not None and "data_queue" in (variables := frame.f_locals):
            if isinstance(variables, dict):  # before Python 3.13 a snapshot, which would keep the batch alive
                variables.pop("data", None)
            return variables["data_queue"]
    return None


def wrap_current_exception(where: str) -> object:
    """What a DataLoader takes in place of a batch, and raises in the training loop."""
    return torch._utils.ExceptionWrapper(where=where)
