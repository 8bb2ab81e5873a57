"""What a receiver runs. Pickles name these functions.

Keep the names of `plain_tensor`, `plain_parameter`, `strided_tensor` and `storage`. A receiver of another release then
gets as far as the handle, and can say that its version differs.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import torch

from .._base.errors import IntegrityError
from .._base.extension import native
from .._compat.tensors import apply_lazy_bits
from .._memory import handles
from .._memory.fallbacks import count_integrity_failure
from . import devices, layouts

_SEAL = struct.Struct("<QQI")  # the start and the end of a range of the block, and its CRC-32


def seal(device: devices.Device, lease: native.Lease | Any, start: int, end: int) -> bytes:
    """What follows a storage's handle when ``verify`` is on."""
    return _SEAL.pack(start, end, device.checksum(lease, start, end))


def plain_tensor(handle: bytes) -> torch.Tensor:
    return devices.host.receive_plain(handle)


def plain_parameter(handle: bytes, requires_grad: bool) -> torch.nn.Parameter:
    return torch.nn.Parameter(devices.host.receive_plain(handle), requires_grad)


def storage(handle: bytes, device_name: str = "cpu", promise: bytes | None = None) -> torch.UntypedStorage:
    device = devices.named(device_name)
    received = device.receive(handle, promise)
    if sent := handle[handles.SIZE_BYTES :]:
        start, end, _ = _SEAL.unpack(sent)
        if seal(device, device.lease_of(received), start, end) != sent:
            count_integrity_failure()
            del received  # or the traceback would hold the block
            raise IntegrityError(
                f"a {'CUDA ' * (device_name == 'cuda')}tensor of {end - start} bytes changed between its send and its "
                "receipt. A sent tensor is the same memory on both sides, so do not refill it after put(): send a "
                "clone(), or make a new one each time."
            )
    return received


def empty_storage(device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(0, device=device)


def strided_tensor(over: torch.UntypedStorage, layout: layouts.Layout, parameter: bool, requires_grad: bool) -> Any:
    tensor = layouts.view(over, *layout)
    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


def sparse(components: list[torch.Tensor], shape: torch.Size, layout: torch.layout, coalesced: bool) -> torch.Tensor:
    options: dict[str, Any] = {"size": shape, "device": components[-1].device, "check_invariants": False}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(components[0], components[1], is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(components[0], components[1], components[2], layout=layout, **options)


def detached(bare: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return bare.detach().requires_grad_(requires_grad)


def with_lazy_bits(rebuild: Callable[..., torch.Tensor], arguments: tuple[Any, ...], conj: bool, neg: bool) -> Any:
    return apply_lazy_bits(rebuild(*arguments), conj, neg)


def set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
