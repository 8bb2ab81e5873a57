"""What is different about the batches that a DataLoader worker returns."""

from __future__ import annotations

import collections
import functools
import itertools
import threading
from typing import Any

import torch

from .._memory import lib, native
from . import placement, survey, torch_compat
from .reduce import Envelope, Reduced

_LARGE_BYTES = 64 << 10
_SMALL_SHARE = 4


class Worker:
    def __init__(self, info: Any) -> None:
        self.info = info
        self.result_queue = torch_compat.find_worker_result_queue()

    @functools.cached_property
    def scope(self) -> native.Lease:
        """Owns the tickets of batches on a standard queue. Each `break` strands some, so they end with the worker."""
        return native.allocate(0, lib.ZL_SCOPE)

    def is_feeder_thread(self) -> bool:
        return threading.current_thread() is getattr(self.result_queue, "_thread", None)

    def report_of_failure(self, result: Any) -> tuple[Any, object]:
        """Stands in for a result that could not be sent. Without it the loader would wait for that batch for good."""
        return result[0], torch_compat.wrap_current_exception(f"in DataLoader worker process {self.info.id}")


_current: Worker | None = None


def current() -> Worker | None:
    global _current
    if (info := torch_compat.worker_info()) is None:
        return None
    if _current is None or _current.info is not info:
        _current = Worker(info)
    return _current


def _is_small_slice(tensor: torch.Tensor) -> bool:
    if not placement.is_strided_on_host(tensor) or tensor.requires_grad or tensor.is_quantized:
        return False
    storage = tensor.untyped_storage()
    return storage.nbytes() >= max(_LARGE_BYTES, _SMALL_SHARE * tensor.nbytes) and not storage.is_shared()


def _separable_slices(batch: object) -> set[int]:
    """The ids of the small slices that can be copied out without losing an overlap with another tensor of the batch."""
    by_storage = collections.defaultdict(list)
    for tensor in survey.tensors_in(batch) or []:
        if placement.is_strided_on_host(tensor) and not torch_compat.is_wrapper(tensor):
            by_storage[tensor.untyped_storage()].append(tensor)
    separable: set[int] = set()
    for tensors in by_storage.values():
        spans = sorted(map(placement.byte_span, tensors))
        if all(map(_is_small_slice, tensors)) and all(a[1] <= b[0] for a, b in itertools.pairwise(spans)):
            separable.update(map(id, tensors))
    return separable


class SliceTrimmer:
    """Sends a small slice of a large private storage as a copy of itself alone."""

    def __init__(self, envelope: Envelope, batch: object) -> None:
        self._envelope, self._batch = envelope, batch
        self._separable: set[int] | None = None

    def reduce_tensor(self, tensor: torch.Tensor) -> Reduced:
        if type(tensor) is torch.Tensor and _is_small_slice(tensor):
            if self._separable is None:
                self._separable = _separable_slices(self._batch)
            if id(tensor) in self._separable:
                dense = torch.empty_like(tensor, device="meta")
                copy = placement.new_tensor(dense.shape, dense.stride(), dense.dtype).copy_(tensor)
                vars(copy).update(vars(tensor))
                tensor = copy
        return self._envelope.reduce_tensor(tensor)
