"""Tensors as bytes that Ray can carry, for a receiver that cannot reach the sender's pool."""

from __future__ import annotations

import pickle
import zlib
from typing import Any, NamedTuple

import torch

from .._base.errors import HandleError
from .._sharing.tensors import empty
from .._tensors import devices
from .._tensors.layouts import Layout, bytes_of, checked_span, view
from ._contents import buffer_over

_ALIGNMENT_BYTES = 64


class Piece(NamedTuple):
    """The part of one storage that the tensors cover."""

    data: Any
    """A buffer. Ray's serialiser writes it straight into the object store, and its reader gets a view."""
    gpu_uuid: str | None


class Copy(NamedTuple):
    """Tensors that shared a storage share a piece, so they are still views of each other on arrival."""

    pieces: list[Piece]
    tensors: list[tuple[int, Layout]]

    def land(self) -> list[torch.Tensor]:
        """Copies the pieces into this process's pool, and returns the tensors over them."""
        storages = [_land(piece) for piece in self.pieces]
        return [view(storages[piece], *layout) for piece, layout in self.tensors]


def copy_of(tensors: list[torch.Tensor]) -> Copy:
    """A host tensor is not copied yet: its piece points at its memory, which Ray or `Copy.land` reads later."""
    spans: dict[torch.UntypedStorage, tuple[int, int]] = {}
    for tensor in tensors:
        start, end = checked_span(tensor)
        low, high = spans.get(tensor.untyped_storage(), (start, end))
        spans[tensor.untyped_storage()] = min(low, start) // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES, max(high, end)
    index = {storage: at for at, storage in enumerate(spans)}
    return Copy(
        [Piece(pickle.PickleBuffer(_read(storage, *span)), _uuid(storage.device)) for storage, span in spans.items()],
        [(index[t.untyped_storage()], Layout.of(t, spans[t.untyped_storage()][0])) for t in tensors],
    )


def checksums(tensors: list[torch.Tensor]) -> list[int]:
    return [zlib.crc32(_read(tensor.untyped_storage(), *checked_span(tensor))) for tensor in tensors]


def _read(storage: torch.UntypedStorage, start: int, end: int) -> memoryview:
    if storage.device.type == "cuda":
        torch.cuda.synchronize(storage.device)  # This thread does not know which stream wrote it.
    return buffer_over(bytes_of(storage, start, end).cpu())


def _uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _gpu_for(uuid: str) -> torch.device:
    """The same GPU if this process sees it, and otherwise the current one."""
    if not torch.cuda.is_available():
        raise HandleError(
            "cannot receive a CUDA tensor: this process sees no GPU. Give the actor one with num_gpus, or the "
            "WorkerGroup with devices=, or send tensor.cpu()."
        )
    visible = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return next((gpu for gpu in visible if _uuid(gpu) == uuid), torch.device("cuda", torch.cuda.current_device()))


def _land(piece: Piece) -> torch.UntypedStorage:
    source = memoryview(piece.data).cast("B")
    in_pool = piece.gpu_uuid is None and devices.host.pools_tensors
    on_host = (empty if in_pool else torch.empty)(len(source), dtype=torch.uint8, device="cpu")
    buffer_over(on_host)[:] = source
    if piece.gpu_uuid is None:
        return on_host.untyped_storage()
    return empty(len(source), dtype=torch.uint8, device=_gpu_for(piece.gpu_uuid)).copy_(on_host).untyped_storage()
