"""The pools of other processes that this one has received from.

Each Ray worker has a pool of its own. A pool's members clean up after a dead one only when they allocate from the pool
or read its figures. A receiver does neither, so a killed actor's memory would stay for as long as a receiver had its
pool mapped. A thread therefore watches these pools.

They are also kept mapped while no block of theirs is held. A receiver that took turns between two senders would
otherwise leave one pool to join the other, and fault in every page again.
"""

from __future__ import annotations

import os
import threading
import time
from typing import NamedTuple

from .._base import forks
from .._base.extension import lib
from .._memory import home
from .._memory.pool import MemoryPool

_MAX_KEPT = 32  # half of the pools that a process can be in
_LOOK_INTERVAL_S = 0.5


class _Neighbour(NamedTuple):
    pool: MemoryPool
    maker_pid: int


_kept: dict[int, _Neighbour] = {}  # by pool id, the most recent last; `zl_use_pool` keeps each mapped
_lock = threading.Lock()
_watching = False


def makers(addresses: set[int]) -> dict[int, int]:
    """The pid of the process that made each pool, by pool id, where it is known. The caller has a lease in each."""
    known = {pool_id: neighbour.maker_pid for pool_id, neighbour in _kept.copy().items()} | {home().id: os.getpid()}
    return {pool_id: known[pool_id] for address in addresses if (pool_id := MemoryPool(address).id) in known}


def keep(addresses: set[int], maker_pids: dict[int, int]) -> None:
    """Keeps the pools at these addresses mapped and watched. The caller has a lease in each."""
    global _watching
    with _lock:
        for pool in map(MemoryPool, addresses - {home().address}):
            if pool.id not in maker_pids:
                continue
            if _kept.pop(pool.id, None) is None:
                lib.zl_use_pool(pool.c)
            _kept[pool.id] = _Neighbour(pool, maker_pids[pool.id])
        while len(_kept) > _MAX_KEPT:
            _let_go(next(iter(_kept)))
        if _kept and not _watching:
            threading.Thread(target=_watch, name="zerolink_mp.ray", daemon=True).start()
            _watching = True


def _let_go(pool_id: int) -> None:
    lib.zl_unuse_pool(_kept.pop(pool_id).pool.c)


def _look_at(pool_id: int) -> None:
    pool, maker_pid = _kept[pool_id]
    pool.sweep()
    if not lib.zl_has_member(pool.c, maker_pid):
        # Nobody will allocate here again, so each page goes back to the system as soon as it is free.
        pool.change_settings(cache_limit_bytes=0, reserved_bytes=0)
        lib.zl_empty_cache(pool.c)
        _let_go(pool_id)


def _watch() -> None:
    while True:
        time.sleep(_LOOK_INTERVAL_S)
        for pool_id in _kept.copy():
            with _lock:
                if pool_id in _kept:
                    _look_at(pool_id)
        lib.zl_close_idle_pools()


@forks.in_child
def _after_fork() -> None:
    global _lock, _watching
    _lock, _watching = threading.Lock(), False
