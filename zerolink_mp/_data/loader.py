"""The DataLoader hook."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._compat import hooks
from .._tensors import devices


def _collate_tensors(torchs_own: Callable[..., Any], batch: Any, *, collate_fn_map: Any = None) -> Any:
    stacked = devices.host.stack_if_plain(batch)
    return torchs_own(batch, collate_fn_map=collate_fn_map) if stacked is None else stacked


def worker_init_fn(worker_id: int) -> None:
    """Makes a DataLoader's workers collate into the pool: ``DataLoader(..., worker_init_fn=mp.worker_init_fn)``.

    A spawned worker has to import this package to find the hook, and that alone puts its batches in the pool.
    """
    if devices.host.pools_tensors and torch.utils.data.get_worker_info() and (collation := hooks.collation()):
        collators, torchs_own = collation
        if collators.get(torch.Tensor) is torchs_own:
            collators[torch.Tensor] = functools.partial(_collate_tensors, torchs_own)


def _run_both(fn: Callable[[int], object], worker_id: int) -> None:
    worker_init_fn(worker_id)
    fn(worker_id)


def with_worker_init(fn: Callable[[int], object] | None) -> Callable[[int], None]:
    """A hook that runs ours and then `fn`. It can be pickled if `fn` can."""
    if fn is None:
        return worker_init_fn
    if not callable(fn):
        raise TypeError(f"with_worker_init() takes a function of the worker's id, not {type(fn).__name__}")
    return functools.partial(_run_both, fn)


# A program may pickle the hook with its settings, so its name stays the same in every release.
worker_init_fn.__module__ = _run_both.__module__ = "zerolink_mp._loader"
