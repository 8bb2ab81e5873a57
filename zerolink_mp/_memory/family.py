"""The home pool: the one that a process allocates from, and shares with its parent and its children."""

from __future__ import annotations

import multiprocessing.spawn
import operator
import os
import sys
import threading
from multiprocessing import context, reduction
from typing import Any

from .extension import lib, native
from .pool import Pool

# Where a child that was not forked finds the descriptor. It is on `sys` because the child may never import us.
_INHERITED = "_zerolink_mp_pool_fd"

_home: Pool | None = None
_settled = False
_settling = threading.RLock()


def home() -> Pool:
    """The first use decides. Until then an inherited pool wins over one that a fork server made for itself."""
    global _home, _settled
    if not _settled:
        with _settling:
            if not _settled and (fd := getattr(sys, _INHERITED, None)) is not None:
                _home = Pool.open(os.dup(fd))
                delattr(sys, _INHERITED)
                os.close(fd)
            _settled = True
    assert _home is not None
    return _home


def home_so_far() -> Pool | None:
    """As `home`, but without deciding."""
    return _home


def start_new_family() -> None:
    """Makes a new home pool, for this process and the children that it starts from now on."""
    global _home, _settled
    _home, _settled = Pool.create(), True
    native.forget_home()


def leave_if_shut_out() -> bool:
    """A daemon that closes every descriptor, or changes user, before it has used the pool gets one of its own."""
    assert _home is not None
    fd = _home.descriptor()
    if lib.zl_is_member(_home.c) or (fd is not None and os.geteuid() in (0, os.fstat(fd).st_uid)):
        return False
    settings = _home.settings()
    start_new_family()
    lib.zl_set_settings(_home.c, settings)
    return True


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Bequest:
    """Hands the descriptor to a starting child, before it imports ``__main__`` and with the standard library alone."""

    def __reduce__(self) -> tuple[Any, ...]:
        home()
        leave_if_shut_out()
        if context.get_spawning_popen() is None or (fd := home().descriptor()) is None:
            return tuple, ()
        inherited = Call(operator.methodcaller("detach"), reduction.DupFd(fd))
        child_sys = Call(__import__, "sys")
        return tuple, ([Call(os.set_inheritable, inherited, False), Call(setattr, child_sys, _INHERITED, inherited)],)


def _before_fork() -> None:
    if _home is not None and not hasattr(sys, _INHERITED):
        leave_if_shut_out()


def _after_fork() -> None:
    global _settling
    _settling = threading.RLock()


def install() -> None:
    """Makes the pool, unless one was inherited, and arranges for every kind of child to get it."""
    global _home
    if not hasattr(sys, _INHERITED):
        os.stat("/proc/self/fd")  # membership goes through it
        _home = Pool.create()

    get_preparation_data = multiprocessing.spawn.get_preparation_data

    def with_pool(name: str) -> dict[str, Any]:
        return {**get_preparation_data(name), "zerolink_mp": _Bequest()}

    multiprocessing.spawn.get_preparation_data = with_pool
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
