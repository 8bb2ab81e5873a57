"""CUDA storages on their way through a pickle. Pickles name the functions that rebuild them."""

from __future__ import annotations

import ctypes
import struct
import zlib
from collections.abc import Callable
from typing import Any

import torch

from .._errors import HandleError, IntegrityError
from .._memory import ENABLED, home, lib, native
from .._memory.family import Call
from .._memory.statistics import Fallback, count, count_fallback
from .._tensors import placement, rebuild, torch_compat
from .._tensors.reduce import Envelope, Reduced
from . import _gpus, _mappings, _placement, _progress, _reaper, _streams, _torch

_SEAL = struct.Struct("<QQI")  # the start and the end of a range of the block, and its CRC-32
_SEAL_CHUNK_BYTES = 16 << 20


def _seal(lease: native.Lease, start: int, end: int) -> bytes:
    """The work that fills the block must be done."""
    buffer = ctypes.create_string_buffer(min(end - start, _SEAL_CHUNK_BYTES))
    stream, checksum = _streams.private(lease.ordinal), 0
    for at in range(start, end, _SEAL_CHUNK_BYTES):
        nbytes = min(end - at, _SEAL_CHUNK_BYTES)
        with _streams.relaxed():
            _streams.copy(ctypes.addressof(buffer), lease.address + at, nbytes, stream)
        _streams.synchronise([stream])
        checksum = zlib.crc32(memoryview(buffer)[:nbytes], checksum)
    return _SEAL.pack(start, end, checksum)


def _order_before_receipt(envelope: Envelope, lease: native.Lease, on_host: bool) -> bytes | None:
    """Waits for the block's work, or returns a promise that the receiver can wait for."""
    gpu, stream = _gpus.usable(lease.ordinal), _streams.current(lease.ordinal)
    streams = {stream, *_streams.named(lease.streams)}
    if not (for_another_thread := _placement.is_pickling_for_another_thread()):
        _streams.refuse_capture("send a CUDA tensor", streams)
    lease.streams.add(stream)
    if gpu is not None and gpu.has_counters and not (on_host or for_another_thread):
        _streams.join(stream, streams)
        if (promise := _progress.promise(envelope, stream)) is not None:
            return promise
    if _gpus.mode() == "vmm" and not on_host:
        count_fallback(Fallback.cuda_host_wait)
    if for_another_thread:
        _streams.synchronise_devices_of(streams)
    else:
        _streams.synchronise(streams)
    return None


def _reduce(
    envelope: Envelope, storage: torch.UntypedStorage, lease: native.Lease, span: tuple[int, int], copied: bool
) -> Reduced:
    verify = bool(home().settings().verify)
    # If the storage's sender died, our stream would be let go and would keep our promise over incomplete data.
    if (pending := _progress.is_pending(storage)) and not verify:
        count_fallback(Fallback.cuda_host_wait)
    promise = _order_before_receipt(envelope, lease, on_host=verify or pending)
    _progress.raise_for_losses(storage)
    handle = envelope.offer(lease, b"")
    count(lib.ZL_TENSORS_SENT)
    count(lib.ZL_BYTES_NOT_COPIED, 0 if copied else span[1] - span[0])
    _reaper.try_to_drain()
    return rebuild_storage, (handle, promise, _seal(lease, *span) if verify else None)


def reduce_storage(envelope: Envelope, storage: torch.UntypedStorage) -> Reduced:
    if not storage.nbytes():
        return _empty_storage, (storage.device,)
    address = storage.data_ptr()
    if (lease := _placement.pool(storage)) is None:
        # Torch sends only tensors. The tensor is reduced here and now, or it would come back to us.
        whole = torch_compat.view_on_device(storage, torch.uint8, 0, [storage.nbytes()], [1])
        function, arguments = torch.multiprocessing.reductions.reduce_tensor(whole)
        return torch.Tensor.untyped_storage, (Call(function, *arguments),)
    return _reduce(envelope, storage, lease, (0, lease.nbytes), lease.address != address)


def reduce_tensor(envelope: Envelope, tensor: torch.Tensor) -> Reduced | None:
    """For a leaf. None, and counted, if it must go torch's way."""
    if tensor.is_nested or tensor.is_quantized or torch_compat.is_wrapper(tensor):
        count_fallback(Fallback.device)
        return None
    if tensor.layout != torch.strided:
        return _reduce_sparse(tensor)
    span, address = placement.checked_span(tensor), tensor.untyped_storage().data_ptr()
    if not tensor.untyped_storage().nbytes() or (lease := _placement.pool(tensor)) is None:
        return None
    torch.utils.hooks.warn_if_has_hooks(tensor)
    function, arguments = _reduce(envelope, tensor.untyped_storage(), lease, span, lease.address != address)
    layout = rebuild.Layout.of(tensor)
    parameter = type(tensor) is torch.nn.Parameter
    return rebuild_tensor, (Call(function, *arguments), layout, parameter, tensor.requires_grad)


def _reduce_sparse(tensor: torch.Tensor) -> Reduced:
    """The pickler brings each part back to us. Torch's reducer would not, and cannot send a part that is in a slab."""
    coalesced = tensor.is_coalesced() if tensor.layout == torch.sparse_coo else None
    return rebuild_sparse, (torch_compat.parts(tensor), tensor.shape, tensor.layout, coalesced)


def rebuild_sparse(
    parts: list[torch.Tensor], shape: torch.Size, layout: torch.layout, coalesced: bool | None
) -> torch.Tensor:
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=coalesced, check_invariants=False)
    make: Callable[..., torch.Tensor] = torch.sparse_compressed_tensor
    return make(*parts, shape, layout=layout, device=parts[0].device, check_invariants=False)


def _empty_storage(device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(0, device=device)


def rebuild_storage(handle: bytes, promise: bytes | None, seal: bytes | None) -> torch.UntypedStorage:
    lease: Any = rebuild.lease(handle, lib.ZL_DEVICE_DATA if ENABLED else 0)
    board = storage = None
    try:
        board = None if promise is None else rebuild.lease(promise, lib.ZL_PROGRESS)
        _torch.initialise()
        _mappings.locate(lease)
        storage = native.storage_over(lease)
        lease, stream = native.lease_of(storage), _streams.current(lease.ordinal)
        if not _streams.is_capturing(stream):
            lease.streams.add(stream)
        if promise is not None and board is not None:
            _progress.wait(promise, board, storage, stream)
        if seal is not None:
            _check(lease, seal)
        _progress.raise_for_losses()
        _reaper.try_to_drain()
        return storage
    finally:
        del lease, board, storage  # or a traceback would hold the block


def _check(lease: native.Lease, seal: bytes) -> None:
    start, end, _ = _SEAL.unpack(seal)
    if not start <= end <= lease.nbytes:
        raise HandleError("cannot receive a CUDA tensor: its checksum is damaged. Pass pickled bytes on whole.")
    if _seal(lease, start, end) != seal:
        count(lib.ZL_INTEGRITY_FAILURES)
        del lease
        raise IntegrityError(
            f"a CUDA tensor of {end - start} bytes changed between its send and its receipt. A sent tensor is the same "
            "memory on both sides, so do not refill it after put(): send a clone(), or make a new one each time."
        )


def rebuild_tensor(
    over: torch.UntypedStorage, layout: rebuild.Layout, parameter: bool, requires_grad: bool
) -> torch.Tensor:
    tensor = torch_compat.view_on_device(over, *layout)
    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)
