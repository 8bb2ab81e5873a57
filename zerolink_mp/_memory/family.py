"""The home pool: the one that a process allocates from, and shares with its parent and its children.

The processes that have the same home pool are a family.
"""

from __future__ import annotations

import atexit
import multiprocessing.spawn
import operator
import os
import sys
import threading
from multiprocessing import context, reduction
from typing import Any

from .._base import forks
from .._base.calls import Call
from .._base.extension import lib, native
from . import pool_files
from .pool import MemoryPool

# The attribute of `sys` in which a child of spawn or forkserver finds the pool's descriptor. It is not in this module
# because the child may never import the package.
_INHERITED = "_zerolink_mp_pool_fd"

_home: MemoryPool | None = None
_installed = _settled = False
_settling = threading.RLock()


def home() -> MemoryPool:
    """The home pool. It is chosen at the first call, and not at import.

    A fork server that preloads this package makes a pool of its own. Its children start with that one, and only then
    receive the descriptor of their real parent's pool, which must win.
    """
    global _home, _settled
    if not _settled:
        with _settling:
            if not _settled and (fd := getattr(sys, _INHERITED, None)) is not None:
                has_path = os.fstat(fd).st_nlink > 0
                _home = MemoryPool.open(os.open(f"/proc/self/fd/{fd}", os.O_RDWR) if has_path else os.dup(fd))
                delattr(sys, _INHERITED)
                os.close(fd)
            _settled = True
    assert _home is not None
    return _home


def exists() -> bool:
    """Whether this process has a home pool. It has none when the package falls back to torch.multiprocessing."""
    return _installed


def home_so_far() -> MemoryPool | None:
    """The pool that this process has now, if any. Unlike `home`, this lets an inherited pool still replace it."""
    return _home


def start_new_family() -> None:
    """Makes a new home pool, for this process and the children that it starts from now on."""
    global _home, _settled
    _home, _settled = MemoryPool.create(), True
    native.forget_home()


def leave_if_shut_out() -> bool:
    """Starts a new home pool with the same settings if this process can no longer join its present one.

    That happens to a daemon that closes every descriptor, or changes user, before it has used the pool. Returns whether
    the pool was replaced.
    """
    assert _home is not None
    fd = _home.descriptor()
    if lib.zl_is_member(_home.c) or (fd is not None and os.geteuid() in (0, os.fstat(fd).st_uid)):
        return False
    settings = _home.settings()
    start_new_family()
    lib.zl_set_settings(_home.c, settings)
    return True


def usable_home() -> MemoryPool:
    """The home pool, which is a new one if this process has been shut out of the last."""
    home()
    leave_if_shut_out()
    return home()


class _PoolForChild:
    """Unpickling this in a starting child stores the pool's descriptor in the child's `sys`.

    That happens before the child imports ``__main__``. The pickle names only the standard library, so that it does not
    make the child import this package or torch.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        pool = usable_home()
        if context.get_spawning_popen() is None or pool.descriptor() is None:
            return tuple, ()
        fd = lib.zl_descriptor_for_child(pool.c)
        inherited = Call(operator.methodcaller("detach"), reduction.DupFd(fd))
        child_sys = Call(__import__, "sys")
        return tuple, ([Call(os.set_inheritable, inherited, False), Call(setattr, child_sys, _INHERITED, inherited)],)


def _before_fork() -> None:
    if _home is not None and not hasattr(sys, _INHERITED):
        leave_if_shut_out()


@forks.in_child
def _renew_lock() -> None:
    global _settling
    _settling = threading.RLock()


def install() -> None:
    """Makes the pool, unless one was inherited, and arranges for every kind of child to get it."""
    global _home, _installed
    if not hasattr(sys, _INHERITED):
        os.stat("/proc/self/fd")  # raises without /proc, through which a process becomes a member
        _home = MemoryPool.create()

    get_preparation_data = multiprocessing.spawn.get_preparation_data

    def with_pool(name: str) -> dict[str, Any]:
        return {**get_preparation_data(name), "zerolink_mp": _PoolForChild()}

    multiprocessing.spawn.get_preparation_data = with_pool
    os.register_at_fork(before=_before_fork)
    atexit.register(pool_files.sweep)
    _installed = True
