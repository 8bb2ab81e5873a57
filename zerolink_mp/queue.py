"""As ``torch.multiprocessing.queue``."""

from typing import TYPE_CHECKING

from torch.multiprocessing.queue import ConnectionWrapper

from ._memory import ENABLED

if TYPE_CHECKING or ENABLED:
    from ._channels.queues import Queue, SimpleQueue
else:
    from torch.multiprocessing.queue import Queue, SimpleQueue

__all__ = ["ConnectionWrapper", "Queue", "SimpleQueue"]
