"""The DataLoader, and the switch that makes torch's own behave as it does."""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import operator
from typing import Any, TypeVar

import torch

from .._compat import loaders
from .._memory import home
from .._memory.fallbacks import Fallback, count_fallback
from .._sharing.allocating import call_in_pool
from .._tensors import devices

T_co = TypeVar("T_co", covariant=True)

_RETRIES = 2
_START_METHODS = (None, "fork", "forkserver", "spawn")

_adopts_all = False


class _Prefetch(int):
    """A loader's `prefetch_factor`, which carries its `retries`.

    Accelerate replaces a loader with one of torch's class, made from the attributes that torch knows. This is the one
    of them that can say where it came from, and still mean the same to any code that reads it.
    """

    _retries: int


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Torch's DataLoader, whose workers make their batches in the pool and are replaced if they die.

    An epoch is then the same as with no death. A batch that has killed its worker more than `retries` times raises
    `WorkerDiedError`.
    """

    __module__ = "zerolink_mp"
    retries = _RETRIES

    def __init__(self, *args: Any, retries: int = _RETRIES, **keywords: Any) -> None:
        if isinstance(retries, bool) or not hasattr(retries, "__index__"):
            raise TypeError(f"retries must be an int, not {type(retries).__name__}")
        if retries < 0:
            raise ValueError(f"retries must be at least 0, not {retries}")
        self.retries = operator.index(retries)
        super().__init__(*args, **keywords)

    @property
    def prefetch_factor(self) -> int | None:
        if not isinstance(plain := vars(self).get("prefetch_factor"), int):
            return plain
        (marked := _Prefetch(plain))._retries = self.retries
        return marked

    @prefetch_factor.setter
    def prefetch_factor(self, value: int | None) -> None:
        vars(self)["prefetch_factor"] = int(value) if isinstance(value, _Prefetch) else value


def _signature() -> inspect.Signature:
    """Lightning reads the names of the arguments from it, to make a loader again with another sampler."""
    torchs = inspect.signature(torch.utils.data.DataLoader.__init__)
    retries = inspect.Parameter("retries", inspect.Parameter.KEYWORD_ONLY, default=_RETRIES, annotation=int)
    return torchs.replace(parameters=sorted([*torchs.parameters.values(), retries], key=lambda each: each.kind))


def _staff(retries: int, loader: Any) -> tuple[loaders.Team, dict[str, Any]]:
    from .loading import shift, team

    make_process = (loader.multiprocessing_context or torch.multiprocessing).Process
    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    # What is born in the pool is not pinned. A private batch is copied once, and straight into a pinned slab.
    collate_fn = loader.collate_fn if home().settings().pin else functools.partial(call_in_pool, loader.collate_fn)
    return team.Team(make_process, loader.dataset, is_stream, retries), {
        "collate_fn": collate_fn,
        "worker_init_fn": functools.partial(shift.prepare, loader.worker_init_fn),
    }


def _iterator_for(loader: Any) -> Any:
    """None leaves the loader to torch."""
    prefetch = getattr(loader, "prefetch_factor", None)
    is_marked = isinstance(prefetch, _Prefetch)
    if not (is_marked or _adopts_all or isinstance(loader, DataLoader)):
        return None
    if not loader.num_workers or not devices.host.has_pool:
        return None
    # The children of another library's start method, such as loky's, do not inherit the pool.
    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    if method not in _START_METHODS or (iterator_class := loaders.loader_iterator()) is None:
        count_fallback(Fallback.torch_loader)
        return None
    loader.check_worker_number_rationality()
    retries = prefetch._retries if isinstance(prefetch, _Prefetch) else _RETRIES
    return iterator_class(loader, functools.partial(_staff, retries))


def adopt_all() -> None:
    """Makes every DataLoader in this process behave as ours, unless its class makes an iterator of its own."""
    global _adopts_all
    _adopts_all = True


DataLoader.__init__.__signature__ = _signature()  # type: ignore[attr-defined]
if devices.host.has_pool:
    loaders.choose_iterators(_iterator_for)
