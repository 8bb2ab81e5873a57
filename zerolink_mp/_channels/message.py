"""Pickling one item for a queue in the pool."""

from __future__ import annotations

import pickle
import queue
import sys
from typing import Any

from .._memory import ENABLED, native
from .._tensors import pickling, worker
from .._tensors.reduce import Envelope
from .._tensors.survey import registered_reducers

_OWNING_ARRAY_BYTES = 1000  # NumPy's own threshold


class _Message(Envelope):
    """Also the pickler's file. Protocol 5 hands large buffers to it as they are, so they are copied only once."""

    def __init__(self, pool: int) -> None:
        super().__init__()
        self.pool = pool
        self.leases: list[native.Lease] = []
        self.parts: list[Any] = []
        self.write = self.parts.append

    def offer(self, lease: native.Lease, extra: bytes) -> bytes:
        if lease.pool != self.pool:
            return super().offer(lease, extra)
        self.leases.append(lease)
        return lease.name(extra)


class _Pickler(pickle.Pickler):
    """Pickles as ForkingPickler does, without copying its table for each message."""

    message: _Message
    trimmer: worker.SliceTrimmer | None = None

    def reducer_override(self, obj: Any) -> Any:
        reducer = registered_reducers.get(type(obj))
        if reducer is None:
            numpy = sys.modules.get("numpy")
            # Unlike the standard queue's protocol, 5 keeps an array read-only, and a small one from owning its data.
            if numpy and type(obj) is numpy.ndarray and (obj.nbytes <= _OWNING_ARRAY_BYTES or not obj.flags.writeable):
                return obj.__reduce__()
            return NotImplemented
        method = pickling.ENVELOPE_METHODS.get(reducer)
        if method is None:
            return reducer(obj)
        return getattr(self.trimmer if self.trimmer and method == "reduce_tensor" else self.message, method)(obj)


def send(channel: native.Channel, item: object, timeout: float | None, trim_slices: bool = False) -> None:
    message = _Message(channel.lease.pool)
    pickler = _Pickler(message, 5)
    pickler.message = message
    if trim_slices:
        pickler.trimmer = worker.SliceTrimmer(message, item)
    try:
        pickler.dump(item)
        channel.put_pickle(message.parts, message.leases, timeout)
    except Exception:  # not Ctrl-C, which may come when the message is already in the queue
        message.discard()
        raise
    finally:
        message.leases.clear()  # a traceback would keep them


if ENABLED:
    native.bind(reducers=registered_reducers, tensor_reducer=pickling.reduce_tensor)
    native.bind(loads=pickle.loads, empty_error=queue.Empty, full_error=queue.Full)
