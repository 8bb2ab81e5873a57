"""``import zerolink_mp as mp``: torch.multiprocessing, with tensors passed through pooled shared memory."""

import importlib as _importlib
import typing as _typing
from multiprocessing import (
    AuthenticationError,
    BufferTooShort,
    Manager,
    Process,
    ProcessError,
    TimeoutError,
    active_children,
    allow_connection_pickling,
    cpu_count,
    current_process,
    freeze_support,
    get_all_start_methods,
    get_logger,
    get_start_method,
    log_to_stderr,
    parent_process,
    reducer,
    set_executable,
    set_forkserver_preload,
    set_start_method,
)

import torch.multiprocessing as _torch_multiprocessing
from torch.multiprocessing import get_all_sharing_strategies, get_sharing_strategy, set_sharing_strategy

from . import reductions
from ._base.errors import HandleError, IntegrityError, LeaseExpiredError, PoolExhaustedError, WorkerDiedError
from ._data.loader import with_worker_init, worker_init_fn
from ._memory.statistics import Stats
from ._sharing.allocating import use_pool
from ._sharing.arrays import empty_array
from ._sharing.control import configure, empty_async, empty_cache, reserve, stats
from ._sharing.tensors import empty, empty_like, is_pooled, share
from ._wiring import (
    Array,
    Barrier,
    BoundedSemaphore,
    Condition,
    Event,
    JoinableQueue,
    Lock,
    Pipe,
    Pool,
    Queue,
    RawArray,
    RawValue,
    RLock,
    Semaphore,
    SimpleQueue,
    Value,
    get_context,
)
from ._wiring import executor_module as _executor_module
from .reductions import init_reductions
from .spawn import (
    ENV_VAR_PARALLEL_START,
    ProcessContext,
    ProcessExitedException,
    ProcessRaisedException,
    SpawnContext,
    spawn,
    start_processes,
)

if _typing.TYPE_CHECKING:
    from ._channels.named_queues import open_queue
    from ._channels.topics import Topic
    from ._data.cached import CachedDataset
    from ._data.dataloader import DataLoader
    from ._data.shared_list import SharedList
    from ._install.switch import install
    from ._sharing.publishing import Publication, attach, publish
    from ._workers.executor import ProcessPoolExecutor

__all__ = [
    "ENV_VAR_PARALLEL_START",
    "Array",
    "AuthenticationError",
    "Barrier",
    "BoundedSemaphore",
    "BufferTooShort",
    "CachedDataset",
    "Condition",
    "DataLoader",
    "Event",
    "HandleError",
    "IntegrityError",
    "JoinableQueue",
    "LeaseExpiredError",
    "Lock",
    "Manager",
    "Pipe",
    "Pool",
    "PoolExhaustedError",
    "Process",
    "ProcessContext",
    "ProcessError",
    "ProcessExitedException",
    "ProcessPoolExecutor",
    "ProcessRaisedException",
    "Publication",
    "Queue",
    "RLock",
    "RawArray",
    "RawValue",
    "Semaphore",
    "SharedList",
    "SimpleQueue",
    "SpawnContext",
    "Stats",
    "TimeoutError",
    "Topic",
    "Value",
    "WorkerDiedError",
    "active_children",
    "allow_connection_pickling",
    "attach",
    "configure",
    "cpu_count",
    "current_process",
    "empty",
    "empty_array",
    "empty_async",
    "empty_cache",
    "empty_like",
    "freeze_support",
    "get_all_sharing_strategies",
    "get_all_start_methods",
    "get_context",
    "get_logger",
    "get_sharing_strategy",
    "get_start_method",
    "init_reductions",
    "install",
    "is_pooled",
    "log_to_stderr",
    "open_queue",
    "parent_process",
    "publish",
    "reducer",
    "reductions",
    "reserve",
    "set_executable",
    "set_forkserver_preload",
    "set_sharing_strategy",
    "set_start_method",
    "share",
    "spawn",
    "start_processes",
    "stats",
    "use_pool",
    "with_worker_init",
    "worker_init_fn",
]


_LAZY_SUBMODULES = ("cuda", "metrics", "pool", "profiler", "queue", "ray")
_LAZY_NAMES = dict.fromkeys(("Publication", "attach", "publish"), "_sharing.publishing") | {
    "CachedDataset": "_data.cached",
    "DataLoader": "_data.dataloader",
    "install": "_install.switch",
    "SharedList": "_shared_list",
    "Topic": "_channels.topics",
    "open_queue": "_channels.named_queues",
    "ProcessPoolExecutor": _executor_module.removeprefix("zerolink_mp."),
}


def __dir__() -> list[str]:
    """Leaves out submodules that are not loaded yet. A tool that fetches every name would fail on a missing extra."""
    return sorted({*globals(), *_LAZY_NAMES})


def __getattr__(name: str) -> _typing.Any:
    """What loads on first use, and whatever else this version of torch.multiprocessing has."""
    if name in _LAZY_SUBMODULES:
        return _importlib.import_module(f".{name}", __name__)
    if name in _LAZY_NAMES:
        globals()[name] = getattr(_importlib.import_module(f".{_LAZY_NAMES[name]}", __name__), name)
        return globals()[name]
    if not name.startswith("__") and hasattr(_torch_multiprocessing, name):
        return getattr(_torch_multiprocessing, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
