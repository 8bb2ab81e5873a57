"""As ``torch.multiprocessing.pool``."""

from typing import TYPE_CHECKING

from torch.multiprocessing.pool import clean_worker

from ._memory import ENABLED
from .queue import SimpleQueue

if TYPE_CHECKING or ENABLED:
    from ._channels.workers import Pool
else:
    from torch.multiprocessing.pool import Pool

__all__ = ["Pool", "SimpleQueue", "clean_worker"]
