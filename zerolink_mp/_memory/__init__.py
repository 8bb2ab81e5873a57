"""The pool: members, leases, limits, statistics, names and the locker. It deals in bytes, not tensors."""

import atexit
import os

from .._base.extension import ffi, lib, native
from .._base.log import warn_once
from . import arguments, discovery, fallbacks, family, growth, loans, slabs
from .failures import error_for
from .family import home, start_new_family

__all__ = ["block_with", "check", "collect", "home", "start", "start_new_family"]


def start() -> bool:
    """Gives this process a pool to allocate from. If that fails it returns False, and nothing here may be called."""
    if native is None:
        return False
    from . import waiting

    native.bind(error=error_for, lock_wait=waiting.between_sleeps)
    try:
        family.install()
    except OSError as error:
        warn_once("cannot make a pool here, so it behaves as torch.multiprocessing", error)
        return False
    native.bind(home=lambda: home().address, grow=growth.grow, join=discovery.join)
    waiting.install()
    os.register_at_fork(after_in_parent=fallbacks.log_fork)
    atexit.register(fallbacks.log_causes)
    return True


def block_with(data: bytes | memoryview) -> "native.Lease":
    """A new block with a copy of `data`."""
    lease = native.allocate(len(data), lib.ZL_DATA)
    memoryview(lease)[:] = data
    return lease


def collect() -> None:
    """Ends the holds of dead processes, and unmaps the pools of other programs that this one no longer uses."""
    arguments.settle()
    loans.settle(thorough=True)
    lib.zl_close_idle_pools()
    home().sweep()
    slabs.give_back(home(), slabs.devices(home()), everything=False)
    fallbacks.log_causes()


def check() -> None:
    """Runs the invariant checker on the home pool."""
    if fault := lib.zl_check(home().c):
        raise AssertionError(f"a pool invariant does not hold: {ffi.string(fault).decode()}")
