"""Joins the layers at import. This is the one place that decides whether the pool is on."""

import multiprocessing.context

import torch

from . import _memory
from ._base import tracing
from ._codec import arrays, attributes, encoding, kinds, parts, routes, standard
from ._compat import hooks, storages
from ._tensors import devices, files, kind, rebuild, sending


def _load_cuda(name: str) -> devices.Device:
    if torch.version.hip:  # a ROCm build calls its GPUs "cuda" too, but they have no slabs
        return devices.Device()
    from .cuda import _devices

    return _devices.Gpus() if name == "cuda" else _devices.Pinned()


def _pool_tensors() -> None:
    from ._tensors import addresses, host, patches

    if storages.any_dlpack() is None or storages.storage_identity() is None:
        devices.choose(host.HostMemory())
        return
    devices.choose(host.Host(), cuda=lambda: _load_cuda("cuda"), pinned=lambda: _load_cuda("pinned"))
    patches.install()
    addresses.install()


def _use_pool() -> multiprocessing.context.BaseContext:
    from ._channels import queues, sent_queues
    from ._data import worker
    from ._workers import contexts

    _pool_tensors()
    arrays.install()
    standard.install()
    queues.install()
    sent_queues.install()
    kinds.free_buffers = storages.free_without_gil
    routes.find = worker.find_route
    hooks.follow_profiler(tracing.follow_mirror)
    hooks.exempt_from_compiler(attributes, encoding, parts, standard, files, rebuild, sending)
    # Tried here so that the parent gives any warning, and not each of a DataLoader's workers.
    hooks.collation(), hooks.worker_loop()
    return contexts.DefaultContext()


kind.install()
tracing.is_mirroring, tracing.mirrored_span = hooks.is_profiling, torch.profiler.record_function

# The default context, and the modules in which `zerolink_mp.queue` and `zerolink_mp.pool` find their classes.
if _memory.start():
    context, queue_module, pool_module = _use_pool(), "zerolink_mp._channels.queues", "zerolink_mp._workers.pool"
    simple_queue_module = "zerolink_mp._channels.simple_queue"
    executor_module = "zerolink_mp._workers.executor"
else:
    from ._workers import switched_off

    context = switched_off.DefaultContext()
    queue_module, pool_module = "torch.multiprocessing.queue", switched_off.__name__
    simple_queue_module = queue_module
    executor_module = "zerolink_mp._workers.standard_executor"

Queue, JoinableQueue, SimpleQueue = context.Queue, context.JoinableQueue, context.SimpleQueue
Lock, RLock, Semaphore, BoundedSemaphore = context.Lock, context.RLock, context.Semaphore, context.BoundedSemaphore
Event, Condition, Barrier = context.Event, context.Condition, context.Barrier
Value, Array, RawValue, RawArray = context.Value, context.Array, context.RawValue, context.RawArray
Pipe, Pool, get_context = context.Pipe, context.Pool, context.get_context
