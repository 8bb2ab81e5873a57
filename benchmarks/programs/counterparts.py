"""What a user of stock torch would write in place of the names that two of the examples take from zerolink_mp.

Torch's queues have no names, so one parent makes them and forks the other processes. Nothing here outlasts a kill.
"""

import asyncio
import contextlib
import importlib
import queue
import sys
from pathlib import Path

import torch.multiprocessing

FORK = torch.multiprocessing.get_context("fork")
_EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
_queues = []


def _inherited_queue(number):
    return _queues[number]


class Queue:
    """Torch's queue, with the calls that it lacks. It cannot be sent, so a message has its number instead."""

    def __init__(self, maxsize=0):
        self._queue, self._number = FORK.Queue(maxsize), len(_queues)
        self.put, self.put_nowait, self.get = self._queue.put, self._queue.put_nowait, self._queue.get
        _queues.append(self)

    def __reduce__(self):
        return _inherited_queue, (self._number,)

    def get_many(self, most):
        items = [self.get()]
        with contextlib.suppress(queue.Empty):
            while len(items) < most:
                items.append(self.get(block=False))
        return items

    async def put_async(self, item):
        self.put_nowait(item)

    async def get_async(self):
        return await asyncio.to_thread(self.get)


class SharedWeights:
    """In place of a Topic: one state_dict in shared memory, which is written and copied out under a lock."""

    def __init__(self, model):
        self._state = model.share_memory().state_dict()
        self._version, self._seen, self._changed = FORK.RawValue("q", -1), -1, FORK.Condition()

    def publish(self, item):
        with self._changed:
            self._version.value, state = item
            for name, tensor in state.items():
                self._state[name].copy_(tensor)
            self._changed.notify_all()

    def subscribe(self, depth=None):
        return self

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def get(self, block=True):
        with self._changed:
            if not self._changed.wait_for(lambda: self._version.value != self._seen, None if block else 0):
                raise queue.Empty
            self._seen = self._version.value
            return self._seen, {name: tensor.clone() for name, tensor in self._state.items()}

    def get_nowait(self):
        return self.get(block=False)


def load_example(name, mp=None):
    """An example, as a module. With `mp`, the example gets that object when it imports zerolink_mp."""
    sys.path.append(str(_EXAMPLES))
    if mp is None:
        return importlib.import_module(name)
    sys.modules["zerolink_mp"] = mp
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["zerolink_mp"]
