"""The public calls that make tensors in the pool, or put them there."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ._memory import ENABLED, lib, native
from ._memory.extension import ffi
from ._tensors import pinned, placement, torch_compat

T = TypeVar("T")
Device = torch.device | str | int | None


def as_device(device: Device) -> torch.device:
    """The CPU by default. A bare number means that GPU."""
    if device is None:
        return torch.device("cpu")
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def _allocate(template: torch.Tensor, device: torch.device, pin_memory: bool = False) -> torch.Tensor:
    if pin_memory and device.type != "cpu":
        raise ValueError(f"only host memory can be pinned, not that of {device}. Leave out pin_memory or device.")
    if device.type == "cpu" and ENABLED:
        if pin_memory:
            return torch_compat.view(
                pinned.new_storage(template.nbytes), template.dtype, 0, template.shape, template.stride()
            )
        return placement.new_tensor(template.shape, template.stride(), template.dtype)
    if device.type == "cuda" and ENABLED and template.numel():
        from .cuda import _placement, _torch

        if (storage := _placement.new_storage(_torch.ordinal_of(device), template.nbytes)) is not None:
            return torch_compat.view_on_device(storage, template.dtype, 0, template.shape, template.stride())
    tensor = torch.empty_like(template, device=device, pin_memory=pin_memory)
    return tensor.share_memory_() if device.type == "cpu" and tensor.numel() and not pin_memory else tensor


def _share_on_gpu(item: torch.Tensor | torch.UntypedStorage) -> None:
    from .cuda import _placement

    _placement.pool(item, for_sending=False)


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, device: Device = None, pin_memory: bool = False
) -> torch.Tensor:
    """As ``torch.empty``, but born in the pool, so that sending it copies nothing. The default device is the CPU."""
    on_host = ENABLED and device in (None, "cpu") and not pin_memory
    if on_host and (tensor := native.empty_if_plain(size, dtype or torch.get_default_dtype())) is not None:
        return tensor
    template = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    return _allocate(template, as_device(device), pin_memory)


def empty_like(
    input: torch.Tensor, *, dtype: torch.dtype | None = None, device: Device = None, pin_memory: bool = False
) -> torch.Tensor:
    """As ``torch.empty_like``, but born in the pool."""
    if not isinstance(input, torch.Tensor):
        raise TypeError(f"empty_like() takes a tensor, not {type(input).__name__}")
    if input.layout != torch.strided or input.is_nested or input.is_quantized:
        raise ValueError("empty_like() takes a dense tensor. For other kinds, use share(torch.empty_like(input)).")
    with torch_compat.without_overrides():
        template = torch.empty_like(input, dtype=dtype, device="meta")
    return _allocate(template, input.device if device is None else as_device(device), pin_memory)


def _contents(obj: Any) -> Iterator[object] | None:
    if isinstance(obj, torch.nn.Module):
        return iter([*obj.parameters(), *obj.buffers(), *(p.grad for p in obj.parameters() if p.is_leaf)])
    if isinstance(obj, Mapping):
        return iter(obj.values())
    if isinstance(obj, list | tuple | set | frozenset | deque):
        return iter(obj)
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        return (getattr(obj, field.name, None) for field in dataclasses.fields(obj))
    return None


def share(obj: T) -> T:
    """Moves a tensor, a storage, a module, or all of those in a nested container into the pool, in place."""
    if not isinstance(obj, torch.Tensor | torch.UntypedStorage) and _contents(obj) is None:
        raise TypeError(
            f"share() takes a tensor, a module, or a dict, list, tuple, set or dataclass of them, not "
            f"{type(obj).__name__}. For a NumPy array, share torch.from_numpy(array) and use that tensor's numpy()."
        )
    pending: list[object] = [obj]
    seen = {}  # keeps the objects too, so that no id comes twice
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            for part in torch_compat.parts(item):
                if part.is_cpu and part.untyped_storage().nbytes():
                    part.share_memory_()
                elif part.is_cuda and ENABLED and not part.is_quantized and part.untyped_storage().nbytes():
                    _share_on_gpu(part)
        elif isinstance(item, torch.UntypedStorage):
            item.share_memory_()
            if item.is_cuda and ENABLED and item.nbytes():
                _share_on_gpu(item)
        else:
            pending.extend(_contents(item) or ())
    return obj


def _is_in_pool(storage: torch.UntypedStorage) -> bool:
    """One that was made under ``cuda.use_pool()`` is in a slab before it has a block."""
    if native.lease_of(storage) is not None:
        return True
    return storage.is_cuda and bool(lib.zl_segment_at(storage.data_ptr(), ffi.new("zl_segment_t *")))


def is_pooled(t: torch.Tensor | torch.UntypedStorage) -> bool:
    """Whether the memory of a tensor or a storage is in a pool. An empty one has none, and never is."""
    if isinstance(t, torch.UntypedStorage):
        storages = [t]
    elif isinstance(t, torch.Tensor):
        storages = [part.untyped_storage() for part in torch_compat.parts(t) if torch_compat.has_storage(part)]
    else:
        raise TypeError(f"is_pooled() takes a tensor or an untyped storage, not {type(t).__name__}")
    filled = [storage for storage in storages if storage.nbytes()]
    return ENABLED and bool(filled) and all(map(_is_in_pool, filled))
