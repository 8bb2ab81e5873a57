"""Reducing a tensor or a storage for a channel, so that the receiver gets the same memory."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.multiprocessing import reductions as torch_reductions

from .._base.calls import Call, Reduced
from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._codec import Owner, kinds
from .._memory import home
from .._memory.fallbacks import Fallback, count_fallback
from . import devices, layouts, rebuild

_BASIC = frozenset({type(None), bool, int, float, str, bytes, torch.dtype})
_FEW = 66  # values in one attribute, containers included
_LARGE_BYTES = 64 << 10


def _find_torchs_reducer() -> Any:
    """None if a library has replaced it everywhere. A wrapper may have copied its name, but not its globals."""
    candidates = torch_reductions.reduce_tensor, kinds.forking_table.get(torch.Tensor)
    return next((found for found in candidates if getattr(found, "__globals__", None) is vars(torch_reductions)), None)


torchs_reducer = _find_torchs_reducer()
"""Torch's own ``reduce_tensor``. A wrapper that was never registered does not run under torch, so it must not here."""


def reduce_tensor(owner: Owner, sent: torch.Tensor) -> Reduced:
    if not (owner.may_pool or _is_pooled(sent)):
        return _leave_to_torch(sent)
    tensor = sent if owner.substitute is None else owner.substitute(sent)
    pool = owner.destination()
    if (plain := devices.host.describe_if_plain(tensor, pool)) is not None:
        if pool != plain[0].pool and pool:
            return rebuild.plain_tensor, (_lend_plain(owner, tensor, *plain),)
        return rebuild.plain_tensor, (owner.keep(*plain),)
    # Torch's own reducer takes the rarer kinds. It leaves their host storages to `reduce_storage`.
    reduced = tensor.is_cuda and devices.named("cuda").reduce_if_ordinary(owner, tensor)
    reduced = reduced or (tensor.is_leaf and _reduce_leaf(owner, tensor)) or reduce_by_torch(tensor)
    return with_extras(reduced, tensor, vars(tensor) and _attributes_in_line(owner, sent, vars(tensor)))


def reduce_storage(owner: Owner, storage: torch.UntypedStorage) -> Reduced:
    if not (owner.may_pool or devices.of(storage).contains(storage)):
        count_fallback(Fallback.bare_dump)
        on_host = storage.device.type == "cpu"
        return torch_reductions.reduce_storage(storage) if on_host else devices.of(storage).reduce_unpooled(storage)
    if not storage.nbytes() and devices.name_of(storage) in ("cpu", "cuda"):
        return rebuild.empty_storage, (storage.device,)
    if (reduced := _reduce_pooled(owner, storage, (0, storage.nbytes()))) is not None:
        return reduced
    if owner.many_readers and storage.filename is None:
        return _reduce_copy(owner, storage)
    return devices.of(storage).reduce_unpooled(storage)


def _refuse_many_readers(device: torch.device) -> RuntimeError:
    remedy = "Publish a NumPy array" if device.type == "cpu" else "Publish tensor.cpu()"
    return RuntimeError(
        f"cannot publish this {device} tensor: the pool cannot hold it, and torch's own sharing serves only one "
        f"reader. {remedy} instead, or run `zerolink doctor` to see what the pool can hold here."
    )


def _reduce_copy(owner: Owner, storage: torch.UntypedStorage) -> Reduced:
    """Torch's own way serves one reader. A second would find no descriptor, or GPU memory that has been reused."""
    device = devices.of(storage)
    lease = device.copy_in(storage) if device.pools_tensors else None
    if lease is None or not (reduced := _reduce_pooled(owner, native.storage_over(lease), (0, lease.nbytes))):
        raise _refuse_many_readers(storage.device)
    count_fallback(Fallback.topic_copied)
    return reduced


def reduce_sparse(tensor: torch.Tensor) -> Reduced | None:
    """As its components, which the pickler then brings back to us one by one."""
    if tensor.layout in (torch.strided, torch.jagged) or len(components := layouts.components(tensor)) < 2:
        return None
    coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
    return rebuild.sparse, (components, tensor.shape, tensor.layout, coalesced)


def with_extras(reduced: Reduced, tensor: torch.Tensor, attributes: dict[str, Any]) -> Reduced:
    """Adds what is not in a tensor's memory or its layout: its conjugate and negative flags, and its attributes."""
    if tensor.is_conj() or tensor.is_neg():
        reduced = rebuild.with_lazy_bits, (*reduced, tensor.is_conj(), tensor.is_neg())
    return (*reduced, attributes, None, None, rebuild.set_attributes) if attributes else reduced


def _lend_plain(owner: Owner, tensor: torch.Tensor, lease: native.Lease, view: bytes) -> Any:
    """A small part of a large storage, such as one row of a batch, has a spare copy of itself alone."""
    if tensor.nbytes <= lease.nbytes // 4 and lease.nbytes >= _LARGE_BYTES:
        with contextlib.suppress(PoolExhaustedError):
            return owner.lend(lease, view, devices.host.describe_if_plain(tensor.clone(), owner.destination()))
    return owner.keep(lease, view)


def _reduce_leaf(owner: Owner, tensor: torch.Tensor) -> Reduced | None:
    """None leaves the tensor to torch's reducer."""
    if (reduced := _reduce_pooled_parameter(owner, tensor)) is not None:
        return reduced
    if tensor.is_cpu and tensor.is_quantized:  # torch's reducer fails on these, and its ordinary pickle does not
        return tensor.detach().__reduce_ex__(4)  # type: ignore[no-any-return]
    if devices.of(tensor).pools_tensors:
        if layouts.is_dense(tensor) and not layouts.is_wrapper(tensor):
            return _reduce_dense(owner, tensor)
        # Torch's reducer would send the components by its own CUDA sharing, which cannot take one from a slab.
        if tensor.is_cuda and (reduced := reduce_sparse(tensor)) is not None:
            return reduced
    if not (tensor.is_cpu or tensor.is_meta):
        if owner.many_readers:
            raise _refuse_many_readers(tensor.device)
        count_fallback(Fallback.device)
    return None


def _reduce_pooled_parameter(owner: Owner, tensor: torch.Tensor) -> Reduced | None:
    """A short cut, by way of a plain view. A storage that has yet to move must not gain that second user."""
    if type(tensor) is not torch.nn.Parameter or not (tensor.is_cpu and layouts.is_dense(tensor)):
        return None
    if not devices.host.contains(tensor.untyped_storage()):
        return None
    if (plain := devices.host.describe_if_plain(tensor.data, owner.destination())) is None:
        return None
    torch.utils.hooks.warn_if_has_hooks(tensor)
    return rebuild.plain_parameter, (owner.keep(*plain), tensor.requires_grad)


def _reduce_dense(owner: Owner, tensor: torch.Tensor) -> Reduced | None:
    span = layouts.checked_span(tensor)
    if not (storage := tensor.untyped_storage()).nbytes():
        return None
    if (pooled := _reduce_pooled(owner, tensor, span)) is None and not owner.many_readers:
        return None
    # The pickler brings a storage to `reduce_storage` once, however many views it has.
    over = storage if pooled is None else Call(pooled[0], *pooled[1])
    torch.utils.hooks.warn_if_has_hooks(tensor)
    layout, parameter = layouts.Layout.of(tensor), type(tensor) is torch.nn.Parameter
    return rebuild.strided_tensor, (over, layout, parameter, tensor.requires_grad)


def _reduce_pooled(owner: Owner, item: torch.Tensor | torch.UntypedStorage, span: tuple[int, int]) -> Reduced | None:
    """Reduces the item's storage, of which the bytes in `span` matter. None if it cannot be in the pool."""
    device = devices.named(name := devices.name_of(item))
    was_pooled = device.contains(layouts.storage_of(item))
    if (lease := device.move_in(item, owner)) is None:
        return None
    verify = bool(home().settings().verify)
    promise = device.order_send(lease, layouts.storage_of(item), owner, wait=verify)
    handle = owner.keep(lease, rebuild.seal(device, lease, *span) if verify else b"")
    native.count(lib.ZL_TENSORS_SENT, 1)
    if was_pooled and not device.was_moved_for(owner, layouts.storage_of(item)):
        native.count(lib.ZL_BYTES_NOT_COPIED, span[1] - span[0])
    return rebuild.storage, (handle,) if name == "cpu" else (handle, name, promise)


def _is_sure_to_pickle(value: Any) -> bool:
    """A basic value, or a few of them in containers. More would make this check slow when many tensors share one."""
    found = [value]
    for item in found:
        if (cls := type(item)) in (tuple, list, dict, torch.Size) and len(found) + len(item) <= _FEW:
            found += (*item, *item.values()) if cls is dict else item
        elif cls not in _BASIC:
            return False
    return True


def _attributes_in_line(owner: Owner, sent: torch.Tensor, attributes: dict[str, Any]) -> dict[str, Any]:
    """Those that are sure to pickle. Torch drops all attributes, so the others are postponed, where they may fail."""
    sure = {}
    for name, value in tuple(attributes.items()):
        if _is_sure_to_pickle(value):
            sure[name] = value
        elif owner.postponed is not None:
            owner.postponed.append((sent, name, value))
        else:
            count_fallback(Fallback.attribute_dropped)
    return sure


def _is_pooled(tensor: torch.Tensor) -> bool:
    parts = filter(layouts.has_storage, layouts.components(tensor))
    return any(devices.of(part).contains(part.untyped_storage()) for part in parts)


def _leave_to_torch(tensor: torch.Tensor) -> Reduced:
    """Only a conjugate or negative view names a function of ours, because torch would give it the wrong values."""
    if not (tensor.is_cpu or tensor.is_meta):  # a host storage is counted when the pickler comes to it
        count_fallback(Fallback.bare_dump)
    reduced = tensor.detach().__reduce_ex__(4) if tensor.is_cpu and tensor.is_quantized else reduce_by_torch(tensor)
    return with_extras(reduced, tensor, {})


def reduce_by_torch(tensor: torch.Tensor) -> Reduced:
    return (torchs_reducer or torch_reductions.reduce_tensor)(tensor)  # type: ignore[no-any-return]
