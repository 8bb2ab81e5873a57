"""Counting what did not take the usual path, and logging each cause once in a job.

The counters are in the pool. The C code cannot log, so it only counts. Python logs those causes later, at moments that
are slow anyway, such as when the pool grows.
"""

import enum
import logging

from .._base.extension import lib, native
from .._base.log import logger
from . import family
from .pool import MemoryPool


class Fallback(enum.Enum):
    """Why something did not take the usual path. The order is part of the shared layout: add at the end."""

    fork_without_membership = "a forked child could not join the pool, so what it inherited stays until the job ends"
    device = "a tensor on a device that the pool does not serve went torch's own way"
    torch_shared = "a storage that was in torch's own shared memory went torch's own way"
    file_backed = "a storage that maps a file was sent by the file's path"
    unmovable = "a storage went torch's own way, because this torch's storages cannot be moved"
    attribute_dropped = "an attribute of a tensor could not be pickled, and was left behind as torch leaves it"
    cuda_unavailable = "a CUDA tensor went torch's own way, because this process cannot use slabs on its GPU"
    cuda_address_kept = "a CUDA storage went torch's own way, because a graph or another owner may know its address"
    cuda_no_room = "a CUDA storage went torch's own way, because its copy would not fit"
    cuda_host_wait = "the host waited for a CUDA tensor, because its stream could not be made to"
    cuda_not_pinned = "a pinned slab could not be pinned in this process, so torch copies its tensors"
    cuda_through_host = "a tensor moved between GPUs through pinned memory, because they have no peer access"
    cuda_being_written = "a CUDA storage went torch's own way, because another thread kept writing to it"
    ray_carried = "tensors came through Ray's object store, because their sender's pool was out of reach"
    ray_copied = "a storage that could not be moved was copied into the pool for Ray"
    bare_dump = "a storage went torch's own way, because a program pickled it with ForkingPickler(file).dump()"
    item_not_pooled = "a large item went around the pool, which had no room for it or is not its pipe's reader's"
    standard_primitive = "a lock, an event or a shared value is a standard one, because the pool could not take it"
    cuda_busy = "a CUDA storage went torch's own way, because other streams had unfinished work that might write to it"
    # The C code counts this one, and knows it by its place.
    pages_kept = "the kernel refuses to take freed memory back, so the pool stays at its peak size until the job ends"
    use_pool_unavailable = "use_pool() did nothing, because it cannot replace this torch's allocator"
    born_private = "memory that was asked for under use_pool() is private, because the pool had no room or was locked"
    array_not_mapped = "a batch's array was copied out of the pool, because its receiver could not map any more"
    cache_no_room = "a CachedDataset stopped short of its limit, or gave memory back, because the job needs the room"
    other_pool = "shared memory was sent from outside its channel's pool, so a host tensor went with a spare copy"
    other_pool_gone = "a spare copy or an empty queue was received, because the original was gone or out of reach"
    torch_loader = "a DataLoader ran as torch's does, because of its start method or a change in torch"
    topic_copied = "a storage that could not be moved into the pool was published on a topic as a copy"


COUNTER_OFFSETS = {reason: offset for offset, reason in enumerate(Fallback)}
"""Where each reason is counted, from ``ZL_FALLBACKS`` on."""


def count_fallback(reason: Fallback) -> None:
    if family.exists():
        native.count(lib.ZL_FALLBACKS + COUNTER_OFFSETS[reason], 1)
        _log_fallback(family.home(), reason)


def count_integrity_failure() -> None:
    if family.exists():
        native.count(lib.ZL_INTEGRITY_FAILURES, 1)


def _log_once(pool: MemoryPool, counter: int, level: int, message: str) -> None:
    """Logs if the counter is above 0 and no process has logged it yet.

    If this process's logging would discard the message, it leaves the message to another process.
    """
    heard = logger.isEnabledFor(level) and (level >= logging.WARNING or logger.hasHandlers())
    if heard and lib.zl_first_to_log(pool.c, counter):
        logger.log(level, message)


def _log_fallback(pool: MemoryPool, reason: Fallback) -> None:
    # These two reasons cost memory. The others cost only speed.
    level = logging.WARNING if reason in (Fallback.fork_without_membership, Fallback.pages_kept) else logging.INFO
    message = f"{reason.value} (counted in stats() as {reason.name})"
    _log_once(pool, lib.ZL_FALLBACKS + COUNTER_OFFSETS[reason], level, message)


def log_fork() -> None:
    """Runs in the parent after a fork. It checks one counter only, since each page it writes to now must be copied."""
    if (pool := family.home_so_far()) is not None:
        _log_fallback(pool, Fallback.fork_without_membership)


def log_causes() -> None:
    """Logs what was counted in C, or in a process with no logging set up."""
    if (pool := family.home_so_far()) is not None:
        # These are routine, so not warnings: workers often end while they hold tensors, and Pool.terminate() kills
        # them at any point.
        recovered = "recovered the leases of a process that ended while it held tensors (counted as leases_recovered)"
        repaired = "repaired the pool after a process died in the middle of a change, which was undone"
        _log_once(pool, lib.ZL_LEASES_RECOVERED, logging.INFO, recovered)
        _log_once(pool, lib.ZL_REPAIRS, logging.INFO, f"{repaired} (counted as repairs)")
        for reason in Fallback:
            _log_fallback(pool, reason)
