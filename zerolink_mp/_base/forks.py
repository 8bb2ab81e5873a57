"""Resetting a module's state in a forked child."""

import os
from collections.abc import Callable


def in_child(reset: Callable[[], object]) -> None:
    """Runs `reset` in each forked child, on a system that has fork. It can be used as a decorator."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
