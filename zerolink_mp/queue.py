"""As ``torch.multiprocessing.queue``."""

import importlib
from typing import TYPE_CHECKING

from torch.multiprocessing.queue import ConnectionWrapper

from . import _wiring

if TYPE_CHECKING:
    from ._channels.queues import Queue, SimpleQueue
else:
    _module = importlib.import_module(_wiring.queue_module)
    Queue, SimpleQueue = _module.Queue, _module.SimpleQueue

__all__ = ["ConnectionWrapper", "Queue", "SimpleQueue"]
