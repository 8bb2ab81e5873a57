"""Copying a storage into a new block on its own device, and leaving the storage as it is.

Another thread's first send of the storage would free its memory in mid-copy, so each copy takes the turn that such a
send takes.
"""

from __future__ import annotations

import threading
import time

import torch

from .._memory import native
from .._tensors import addresses


def on_host(storage: torch.UntypedStorage) -> native.Lease:
    thread = threading.get_ident()
    if native.moving.get(storage) == thread:  # a signal handler has interrupted that send, which cannot go on meanwhile
        return native.copy_of(storage)
    try:
        while native.moving.setdefault(storage, thread) != thread:
            time.sleep(0.001)
        return native.copy_of(storage)
    finally:
        if native.moving.get(storage) == thread:
            del native.moving[storage]


def on_gpu(storage: torch.UntypedStorage) -> native.Lease:
    """Waits for the copy, so that no reader depends on work that the publisher's death could cut short."""
    from ..cuda import _placement, _progress, _streams, _torch

    ordinal = storage.device.index
    if (copy := _placement.new_storage(ordinal, storage.nbytes())) is None:
        raise no_pool_on(storage.device)
    lease, stream = native.lease_of(copy), _streams.current(ordinal)
    assert lease is not None
    try:
        with addresses.gate:
            source = native.lease_of(storage)
            writers = _streams.named(_torch.declared_streams(storage) if source is None else source.streams)
            _streams.refuse_capture("publish a CUDA tensor", writers)
            _streams.join(stream, writers)
            _streams.copy(lease.address, storage.data_ptr(), lease.nbytes, stream)
            _streams.synchronise([stream])
        _progress.raise_for_losses(storage)
        return lease
    finally:
        del lease, copy  # or a traceback would hold the block


def no_pool_on(device: torch.device) -> RuntimeError:
    return RuntimeError(
        f"cannot publish a tensor on {device}: zerolink_mp has no pool on that device, and torch's own sharing would "
        "not outlive the publisher. Publish a copy on the CPU, and let each reader move it."
    )
