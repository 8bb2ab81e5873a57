"""Letting the allocators of torch and NumPy take blocks, on one thread.

They cannot call Python to ask how much memory is free, so they are told beforehand how far the pool may grow.
"""

import math
import time

from .._base.extension import lib, native
from . import family, machine
from .fallbacks import COUNTER_OFFSETS, Fallback

_RENEW_SECONDS = 1
_renew_at = -math.inf


def start() -> None:
    """Has the allocators take blocks on this thread, until the matching ``native.stop_serving()``."""
    global _renew_at
    if (now := time.monotonic()) >= _renew_at:
        family.usable_home()
        # Only half of what is free, since other things take memory too before the next look.
        native.allow_growth(machine.headroom()[0] // 2, lib.ZL_FALLBACKS + COUNTER_OFFSETS[Fallback.born_private])
        _renew_at = now + _RENEW_SECONDS
    native.start_serving()
