"""New tensors on any Device. Each is described by a template: a tensor on the meta device, which has no memory."""

import torch

from .._compat.tensors import without_overrides
from . import devices, layouts


def template_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    if not layouts.is_dense(tensor):
        raise ValueError("empty_like() takes a dense tensor. For other kinds, use share(torch.empty_like(input)).")
    with without_overrides():
        return torch.empty_like(tensor, dtype=dtype, device="meta")


def allocate(template: torch.Tensor, device: torch.device, pin_memory: bool = False) -> torch.Tensor:
    """In the pool if it can be, and otherwise as shareable as torch can make it."""
    if pin_memory and device.type != "cpu":
        raise ValueError(f"only host memory can be pinned, not that of {device}. Leave out pin_memory or device.")
    where = devices.named("pinned" if pin_memory else device.type)
    if (storage := where.new_storage(template.nbytes, devices.ordinal_of(device))) is not None:
        return layouts.view(storage, template.dtype, 0, template.shape, template.stride())
    tensor = torch.empty_like(template, device=device, pin_memory=pin_memory)
    return tensor.share_memory_() if device.type == "cpu" and tensor.numel() and not pin_memory else tensor
