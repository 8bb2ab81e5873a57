"""The two ends of sending a CUDA storage: ordering the receiver after the sender, and mapping what has arrived."""

from __future__ import annotations

import ctypes
import zlib
from typing import Any

import torch

from .._base.extension import lib, native
from .._codec import Owner
from .._memory.fallbacks import Fallback, count_fallback
from . import _gpus, _mappings, _progress, _reaper, _streams, _torch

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


def _order_before_receipt(owner: Owner, lease: native.Lease, on_host: bool) -> bytes | None:
    """Waits for the GPU work on the block, or returns a promise that the receiver can wait for (see `_progress`)."""
    gpu, stream = _gpus.usable(lease.ordinal), _streams.current(lease.ordinal)
    streams = {stream, *_streams.named(lease.streams)}
    if not (delegated := owner.is_delegated()):
        _streams.refuse_capture("send a CUDA tensor", streams)
    lease.streams.add(stream)
    if gpu is not None and gpu.has_counters and not (on_host or delegated):
        _streams.join(stream, streams)
        if (promise := _progress.promise(owner, stream)) is not None:
            return promise
    if _gpus.mode() == "vmm" and not on_host:
        count_fallback(Fallback.cuda_host_wait)
    if delegated:
        _streams.synchronise_devices_of(streams)
    else:
        _streams.synchronise(streams)
    return None


def order_send(lease: native.Lease, storage: torch.UntypedStorage, owner: Owner, wait: bool) -> bytes | None:
    # A received storage may be sent on before its first sender's work has run. If that sender then died, our stream's
    # wait would be ended, and our own counter written although the data is incomplete. So in that case the host waits.
    if (pending := _progress.is_pending(storage)) and not wait:
        count_fallback(Fallback.cuda_host_wait)
    promise = _order_before_receipt(owner, lease, on_host=wait or pending)
    _progress.raise_for_losses(storage)
    _reaper.try_to_drain()
    return promise


def receive(handle: bytes, promise: bytes | None) -> torch.UntypedStorage:
    lease: Any = native.claim(handle, lib.ZL_DEVICE_DATA)
    board = storage = None
    try:
        board = None if promise is None else native.claim(promise, lib.ZL_PROGRESS)
        _torch.initialise()
        _mappings.locate(lease)
        storage = native.storage_over(lease)
        lease, stream = native.lease_of(storage), _streams.current(lease.ordinal)
        if not _streams.is_capturing(stream):
            lease.streams.add(stream)
        if promise is not None and board is not None:
            _progress.wait(promise, board, storage, stream)
        _progress.raise_for_losses()
        _reaper.try_to_drain()
        return storage
    finally:
        del lease, board, storage  # or a traceback would hold the block
