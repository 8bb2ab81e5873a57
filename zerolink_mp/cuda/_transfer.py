"""The two ends of sending a CUDA storage: ordering the receiver after the sender, and mapping what has arrived."""

from __future__ import annotations

import ctypes
import zlib
from typing import Any

import torch

from .._base.calls import Call, Reduced
from .._base.extension import lib, native
from .._base.log import warn_once
from .._codec import Owner
from .._compat import tensors
from .._memory.fallbacks import Fallback, count_fallback
from .._tensors import layouts, rebuild
from . import _fences, _gpus, _mappings, _placement, _progress, _reaper, _streams, _torch
from ._messages import Message
from ._streams import Stream

_CHECKSUM_CHUNK_BYTES = 16 << 20


def checksum(lease: native.Lease, start: int, end: int) -> int:
    buffer = ctypes.create_string_buffer(min(end - start, _CHECKSUM_CHUNK_BYTES))
    stream, crc = _streams.private(lease.ordinal), 0
    for at in range(start, end, _CHECKSUM_CHUNK_BYTES):
        nbytes = min(end - at, _CHECKSUM_CHUNK_BYTES)
        with _streams.relaxed():
            _streams.copy(ctypes.addressof(buffer), lease.address + at, nbytes, stream)
        _streams.synchronise([stream])
        crc = zlib.crc32(memoryview(buffer)[:nbytes], crc)
    return crc


def _order_before_receipt(message: Message, ordinal: int, streams: set[Stream], on_host: bool) -> bytes | None:
    """Waits for the work on these streams, or returns a promise that the receiver can wait for (see `_progress`)."""
    gpu, stream = _gpus.usable(ordinal), _streams.current(ordinal)
    if not message.is_delegated:
        _streams.refuse_capture("send a CUDA tensor", streams)
    if gpu is not None and gpu.has_counters and not (on_host or message.is_delegated):
        _streams.join(stream, streams)
        if (promise := _progress.promise(stream)) is not None:
            return promise
    if _gpus.mode() == "vmm" and not on_host:
        count_fallback(Fallback.cuda_host_wait)
    if not message.is_delegated:
        _streams.finish(streams)
    elif not _fences.wait_for_another_thread(ordinal, streams):
        warn_once(
            "sent a CUDA tensor ahead of the unfinished work of other streams, as torch does",
            "a standard queue or a process pool cannot know your stream. If that work writes to the tensor, declare "
            "its stream with zerolink_mp.cuda.record_stream, or use zerolink_mp.Queue.",
        )
    return None


def _order(lease: native.Lease, storage: torch.UntypedStorage, message: Message, wait: bool) -> bytes | None:
    # A received storage may be sent on before its first sender's work has run. If that sender then died, our stream's
    # wait would be ended, and our own counter written although the data is incomplete. So in that case the host waits.
    if (pending := _progress.is_pending(storage)) and not wait:
        count_fallback(Fallback.cuda_host_wait)
    streams = {_streams.current(lease.ordinal), *lease.streams}
    promise = _order_before_receipt(message, lease.ordinal, streams, on_host=wait or pending)
    _progress.raise_for_losses(storage)
    _reaper.try_to_drain(in_background=message.is_delegated)
    message.orders[lease.ordinal] = streams, promise
    return promise


def order_send(lease: native.Lease, storage: torch.UntypedStorage, owner: Owner, wait: bool) -> Any:
    promise = _order(lease, storage, _placement.prepare(owner), wait)
    return promise and _progress.handle_for(owner, promise)


def reduce_if_ordinary(owner: Owner, tensor: torch.Tensor) -> Reduced | None:
    """The short way, for a tensor that was found and placed with the rest of its message, and shares their wait."""
    message = owner.prepared or _placement.prepare(owner)
    if message.is_verified or (found := message.found.get(id(tensor))) is None:
        return None
    with message.without_overrides():
        if (storage := tensor.untyped_storage()) is not found[0] or (lease := native.lease_of(storage)) is None:
            return None
        start, end = layouts.checked_span(tensor)
        streams, promise = message.orders.get(lease.ordinal) or (None, None)
        # Pickling an object can write to a tensor. What the caller of a feeder thread writes is later than its send.
        is_as_found = message.is_delegated or tensors.version(tensor) == found[1]
        if streams is None or not (is_as_found and lease.streams <= streams) or _progress.is_in_doubt(storage):
            promise = _order(lease, storage, message, wait=False)
        torch.utils.hooks.warn_if_has_hooks(tensor)
        layout = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        over = Call(rebuild.storage, owner.keep(lease), "cuda", promise and _progress.handle_for(owner, promise))
        native.count(lib.ZL_TENSORS_SENT, 1)
        if storage not in message.moved:
            native.count(lib.ZL_BYTES_NOT_COPIED, end - start)
        return rebuild.strided_tensor, (over, layout, type(tensor) is torch.nn.Parameter, tensor.requires_grad)


def receive(handle: bytes, promise: bytes | None) -> torch.UntypedStorage:
    lease: Any = native.claim(handle, lib.ZL_DEVICE_DATA)
    board = storage = None
    try:
        board = None if promise is None else native.claim(promise, lib.ZL_PROGRESS)
        _torch.initialise()
        _mappings.locate(lease)
        storage = native.storage_over(lease)
        if promise is not None and board is not None:
            _progress.wait(promise, board, storage, _streams.current(lease.ordinal))
        _progress.raise_for_losses()
        _reaper.try_to_drain()
        return storage
    finally:
        del lease, board, storage  # or a traceback would hold the block
