"""The DataLoader hook."""

import functools
from collections.abc import Callable

from ._memory import ENABLED
from ._tensors import worker


def worker_init_fn(worker_id: int) -> None:
    """Makes a DataLoader's workers collate into the pool: ``DataLoader(..., worker_init_fn=mp.worker_init_fn)``.

    Most of its work is done by the time that it runs: a spawned worker has had to import this package to find it.
    """
    if ENABLED:
        worker.current()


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
