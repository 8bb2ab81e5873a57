"""The route on which a DataLoader's worker returns its batches."""

from __future__ import annotations

import collections
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import get_worker_info

from .._base.extension import lib, native
from .._codec import survey
from .._compat import hooks
from .._tensors import creation, layouts

_LARGE_BYTES = 64 << 10
_SMALL_SHARE = 4


class _Results:
    def __init__(self, worker: Any) -> None:
        self.worker, self.queue = worker, hooks.find_result_queue()

    @functools.cached_property
    def scope(self) -> native.Lease:
        """A loop that stops early leaves batches unread. With this scope as their owner, they end with the worker."""
        return native.allocate(0, lib.ZL_SCOPE)

    def substitute_in(self, item: Any) -> Callable[[Any], Any]:
        return substitute_slices(item)

    def report_of_failure(self, item: Any) -> object:
        """An item is a batch's number and the batch. With no answer for that number, the loader would hang."""
        wrap_error: Any = hooks.worker_loop()
        return item[0], wrap_error(where=f"in DataLoader worker process {self.worker.id}")


_routes: dict[int, _Results] = {}


def find_route(queue: object) -> _Results | None:
    """Serves as `routes.find`."""
    if (worker := get_worker_info()) is None:
        return None
    # Two feeder threads may come here together. Replacing one's route would end its scope, and the batches in that.
    results = _routes.get(id(worker)) or _routes.setdefault(id(worker), _Results(worker))
    if queue is None:
        return results if threading.current_thread() is getattr(results.queue, "_thread", None) else None
    return results if queue is results.queue else None


def substitute_slices(item: Any) -> Callable[[Any], Any]:
    """A small slice of a large private storage is sent as a copy of itself alone."""
    separable: list[set[int]] = []  # found at the first such slice, since most batches have none

    def substitute(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is not torch.Tensor or not _is_small_slice(tensor):
            return tensor
        if not separable:
            separable.append(_separable_slices(item))
        if id(tensor) not in separable[0]:
            return tensor
        copy = creation.allocate(creation.template_like(tensor), tensor.device).copy_(tensor)
        vars(copy).update(vars(tensor))
        return copy

    return substitute


def _is_small_slice(tensor: torch.Tensor) -> bool:
    if not (tensor.is_cpu and layouts.is_dense(tensor)) or tensor.requires_grad:
        return False
    storage = tensor.untyped_storage()
    return storage.nbytes() >= max(_LARGE_BYTES, _SMALL_SHARE * tensor.nbytes) and not storage.is_shared()


def _separable_slices(batch: object) -> set[int]:
    """The ids of the small slices that can be copied out without losing an overlap with another tensor of the batch."""
    by_storage = collections.defaultdict(list)
    for tensor in survey(batch, torch.Tensor) or []:
        if tensor.is_cpu and layouts.is_strided(tensor) and not layouts.is_wrapper(tensor):
            by_storage[tensor.untyped_storage()].append(tensor)
    separable: set[int] = set()
    for tensors in by_storage.values():
        spans = sorted(map(layouts.byte_span, tensors))
        if all(map(_is_small_slice, tensors)) and all(a[1] <= b[0] for a, b in itertools.pairwise(spans)):
            separable.update(map(id, tensors))
    return separable
