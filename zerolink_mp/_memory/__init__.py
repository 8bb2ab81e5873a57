"""The pool: members, leases, limits and statistics. It knows bytes, not tensors."""

import atexit
import os
import warnings

from . import arguments, discovery, family, growth, slabs, statistics
from .extension import LOADED, ffi, lib, native
from .failures import error_for
from .family import home, start_new_family

__all__ = ["ENABLED", "check", "collect", "home", "lib", "native", "start_new_family"]


def _install() -> bool:
    try:
        family.install()
    except OSError as error:
        warnings.warn(
            f"zerolink_mp cannot make a pool here, so it behaves as torch.multiprocessing: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    native.bind(home=lambda: home().address, grow=growth.grow, join=discovery.join, error=error_for)
    os.register_at_fork(after_in_parent=statistics.log_fork)
    atexit.register(statistics.log_causes)
    return True


ENABLED = LOADED and _install()
"""False where the package only stands in for torch.multiprocessing. Nothing below may be called then."""


def collect() -> None:
    """Takes back what ended processes held, and leaves the pools of other programs that we no longer use."""
    arguments.settle()
    lib.zl_close_idle_pools()
    home().sweep()
    slabs.give_back(home(), slabs.devices(home()), everything=False)
    statistics.log_causes()


def check() -> None:
    """Runs the invariant checker on the home pool."""
    if fault := lib.zl_check(home().c):
        raise AssertionError(f"a pool invariant does not hold: {ffi.string(fault).decode()}")
