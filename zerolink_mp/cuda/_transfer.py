"""The two ends of sending a CUDA storage: ordering the receiver after the sender, and mapping what has arrived."""

from __future__ import annotations

import ctypes
import time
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


def _wait_for_another_thread(ordinal: int, streams: set[Stream]) -> None:
    """Torch would order this send after the default stream only. The caller's may be any, so all get a limited time."""
    while True:
        _streams.outwait_captures(streams)
        _streams.finish(streams)
        if not _fences.allowed_in_background():
            return
        if (fences := _fences.place([ordinal], streams)) is not None:
            break
        time.sleep(0.002)
    if not _fences.passes_soon(fences):
        warn_once(
            "sent a CUDA tensor ahead of the unfinished work of other streams, as torch does",
            "a standard queue or a process pool cannot know your stream. If that work writes to the tensor, declare "
            "its stream with zerolink_mp.cuda.record_stream, or use zerolink_mp.Queue.",
        )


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
    if message.is_delegated:
        _wait_for_another_thread(ordinal, streams)
    else:
        _streams.finish(streams)
    return None


def order_send(
    lease: native.Lease, storage: torch.UntypedStorage, owner: Owner, wait: bool, is_covered: bool = False
) -> bytes | None:
    """`is_covered` says that all work on the storage was queued before the message's first wait or promise."""
    # A received storage may be sent on before its first sender's work has run. If that sender then died, our stream's
    # wait would be ended, and our own counter written although the data is incomplete. So in that case the host waits.
    if (pending := _progress.is_pending(storage)) and not wait:
        count_fallback(Fallback.cuda_host_wait)
    message, ordinal, on_host = _placement.prepare(owner), lease.ordinal, wait or pending
    streams = frozenset((_streams.current(ordinal), *lease.streams))
    if is_covered and streams in message.promises and not (on_host and message.promises[streams]):
        promise = message.promises[streams]
    else:
        message.promises[streams] = promise = _order_before_receipt(message, ordinal, set(streams), on_host)
        _reaper.try_to_drain(in_background=message.is_delegated)
    _progress.raise_for_losses(storage)
    return promise and _progress.handle_for(owner, promise)


def reduce_if_ordinary(owner: Owner, tensor: torch.Tensor) -> Reduced | None:
    """The short way, for a tensor that was found and placed with the rest of its message."""
    message = _placement.prepare(owner)
    if message.is_verified or (found := message.found.get(id(tensor))) is None:
        return None
    with tensors.without_overrides():
        if (storage := tensor.untyped_storage()) is not found[0] or (lease := native.lease_of(storage)) is None:
            return None
        start, end = layouts.checked_span(tensor)
        # Pickling an object can write to a tensor. What the caller of a feeder thread writes is later than its send.
        promise = order_send(lease, storage, owner, False, message.is_delegated or tensors.version(tensor) == found[1])
        torch.utils.hooks.warn_if_has_hooks(tensor)
        layout = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        over = Call(rebuild.storage, owner.keep(lease), "cuda", promise)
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
