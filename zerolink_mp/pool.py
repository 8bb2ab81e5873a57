"""As ``torch.multiprocessing.pool``."""

import importlib
from typing import TYPE_CHECKING

from torch.multiprocessing.pool import clean_worker

from . import _wiring
from .queue import SimpleQueue

if TYPE_CHECKING:
    from ._workers.pool import Pool
else:
    Pool = importlib.import_module(_wiring.pool_module).Pool

__all__ = ["Pool", "SimpleQueue", "clean_worker"]
