"""Turning tensors and storages into what a pickle carries."""

from __future__ import annotations

from typing import Any

import torch
from torch.multiprocessing import reductions as torch_reductions

from .._memory import home, lib, native
from .._memory.family import Call
from .._memory.statistics import Fallback, count, count_fallback
from . import files, placement, rebuild, survey, torch_compat

Reduced = tuple[Any, ...]


class Envelope:
    """The tickets of one pickle. They belong to `scope`, or without one to the sender's outbox."""

    def __init__(self, scope: native.Lease | None = None) -> None:
        self.scope = scope
        self.handles: list[bytes] = []

    def offer(self, lease: native.Lease, extra: bytes) -> bytes:
        handle = lease.offer(extra, self.scope)
        self.handles.append(handle)
        return handle

    def discard(self) -> None:
        """For a pickle that nobody will read."""
        while self.handles:
            native.retire(self.handles.pop())

    def reduce_block(self, block: Block) -> Reduced:
        return rebuild.lease, (self.offer(block.lease, b""), block.kind)

    def reduce_tensor(self, tensor: torch.Tensor) -> Reduced:
        if (plain := native.describe(tensor)) is not None:
            return rebuild.plain_tensor, (self.offer(*plain),)
        reduced = self._reduce_values(tensor)
        if tensor.is_conj() or tensor.is_neg():
            reduced = rebuild.with_lazy_bits, (*reduced, tensor.is_conj(), tensor.is_neg())
        if attributes := _attributes_of(tensor):
            reduced = *reduced, attributes, None, None, rebuild.set_attributes
        return reduced

    def reduce_storage(self, storage: torch.UntypedStorage) -> Reduced:
        if storage.is_cuda:
            from ..cuda import _transfer

            return _transfer.reduce_storage(self, storage)
        if storage.device.type != "cpu":
            return torch_reductions.reduce_storage(storage)  # type: ignore[no-any-return]
        if storage.nbytes() == 0:
            return torch.UntypedStorage, ()
        was_pooled = native.lease_of(storage) is not None
        if (lease := placement.pool_storage(storage)) is not None:
            return self._reduce_pooled(lease, (0, lease.nbytes), was_pooled)
        if storage.filename is not None:
            count_fallback(Fallback.file_backed)
            return files.reduce(storage)
        count_fallback(Fallback.torch_shared if torch_compat.in_torch_shared_memory(storage) else Fallback.unmovable)
        return torch_reductions.reduce_storage(storage)  # type: ignore[no-any-return]

    def _reduce_pooled(self, lease: native.Lease, span: tuple[int, int], was_pooled: bool) -> Reduced:
        count(lib.ZL_TENSORS_SENT)
        count(lib.ZL_BYTES_NOT_COPIED, span[1] - span[0] if was_pooled else 0)
        return rebuild.storage, (self.offer(lease, rebuild.seal(lease, *span) if home().settings().verify else b""),)

    def _reduce_values(self, tensor: torch.Tensor) -> Reduced:
        """Torch's own reducer describes the rarer kinds. It leaves their storages to `reduce_storage`."""
        if tensor.is_leaf and placement.is_strided_on_host(tensor):
            if tensor.is_quantized:
                return torch_compat.reduce_quantized(tensor)
            if (reduced := self._reduce_strided(tensor)) is not None:
                return reduced
        if tensor.is_cuda and tensor.is_leaf:
            from ..cuda import _transfer

            if (reduced := _transfer.reduce_tensor(self, tensor)) is not None:
                return reduced
        reduced = torch_reductions.reduce_tensor(tensor)
        if not (tensor.is_cpu or tensor.is_meta or tensor.is_cuda):
            count_fallback(Fallback.device)
        return reduced  # type: ignore[no-any-return]

    def _reduce_strided(self, tensor: torch.Tensor) -> Reduced | None:
        span = placement.checked_span(tensor)
        was_pooled = native.lease_of(tensor.untyped_storage()) is not None
        if (lease := placement.pool_tensor(tensor)) is None:
            return None
        torch.utils.hooks.warn_if_has_hooks(tensor)
        rebuild_storage, arguments = self._reduce_pooled(lease, span, was_pooled)
        layout = rebuild.Layout.of(tensor)
        parameter = type(tensor) is torch.nn.Parameter
        return rebuild.strided_tensor, (Call(rebuild_storage, *arguments), layout, parameter, tensor.requires_grad)


class Block:
    """Unpickles as a lease on a block that is not a tensor's, such as a queue."""

    def __init__(self, lease: native.Lease, kind: int) -> None:
        self.lease, self.kind = lease, kind


def _attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Torch drops all attributes, so one that cannot be pickled must not fail the send."""
    attributes = {}
    for name, value in vars(tensor).items():
        if survey.can_be_sent(value):
            attributes[name] = value
        else:
            count_fallback(Fallback.attribute_dropped)
    return attributes
