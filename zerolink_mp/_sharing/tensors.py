"""The public calls that make tensors in the pool, or put them there."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from .._tensors import creation, devices, layouts
from .._tensors.devices import DeviceLike

T = TypeVar("T")


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, device: DeviceLike = None, pin_memory: bool = False
) -> torch.Tensor:
    """As ``torch.empty``, but born in the pool, so that sending it copies nothing. The default device is the CPU."""
    on_host = device in (None, "cpu") and not pin_memory
    if on_host and (tensor := devices.host.empty_if_plain(size, dtype or torch.get_default_dtype())) is not None:
        return tensor
    template = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    return creation.allocate(template, devices.parse(device), pin_memory)


def empty_like(
    input: torch.Tensor, *, dtype: torch.dtype | None = None, device: DeviceLike = None, pin_memory: bool = False
) -> torch.Tensor:
    """As ``torch.empty_like``, but born in the pool."""
    if not isinstance(input, torch.Tensor):
        raise TypeError(f"empty_like() takes a tensor, not {type(input).__name__}")
    template = creation.template_like(input, dtype)
    return creation.allocate(template, input.device if device is None else devices.parse(device), pin_memory)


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
    on_gpus: list[torch.Tensor | torch.UntypedStorage] = []
    seen = {}  # keeps the objects too, so that no id comes twice
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            for component in layouts.components(item):
                if component.is_cpu and component.untyped_storage().nbytes():
                    component.share_memory_()
                elif component.is_cuda and not component.is_quantized and component.untyped_storage().nbytes():
                    on_gpus.append(component)
        elif isinstance(item, torch.UntypedStorage):
            if item.share_memory_().is_cuda and item.nbytes():
                on_gpus.append(item)
        else:
            pending.extend(_contents(item) or ())
    if on_gpus:
        devices.named("cuda").share(on_gpus)
    return obj


def is_pooled(t: torch.Tensor | torch.UntypedStorage) -> bool:
    """Whether the memory of a tensor or a storage is in a pool. An empty one has none, and never is."""
    if isinstance(t, torch.UntypedStorage):
        storages = [t]
    elif isinstance(t, torch.Tensor):
        storages = [
            component.untyped_storage() for component in layouts.components(t) if layouts.has_storage(component)
        ]
    else:
        raise TypeError(f"is_pooled() takes a tensor or an untyped storage, not {type(t).__name__}")
    filled = [storage for storage in storages if storage.nbytes()]
    return bool(filled) and all(devices.of(storage).contains(storage) for storage in filled)
