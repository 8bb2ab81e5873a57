"""As ``torch.multiprocessing.queue``."""

import importlib
from typing import TYPE_CHECKING

from torch.multiprocessing.queue import ConnectionWrapper

from . import _wiring

if TYPE_CHECKING:
    from ._channels.queues import Queue
    from ._channels.simple_queue import SimpleQueue
else:
    Queue = importlib.import_module(_wiring.queue_module).Queue
    SimpleQueue = importlib.import_module(_wiring.simple_queue_module).SimpleQueue

__all__ = ["ConnectionWrapper", "Queue", "SimpleQueue"]
