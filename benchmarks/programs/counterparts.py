"""What a user of stock torch would write in place of the names that two of the examples take from zerolink_mp.

Torch's queues have no names, so one parent makes them and forks the other processes. Nothing here outlasts a kill.
"""

import asyncio
import contextlib
import importlib
import queue
import sys
from pathlib import Path

import numpy
import torch.multiprocessing

_FORK = torch.multiprocessing.get_context("fork")
_EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
_queues = []


def fork(target, *arguments):
    """Both sides start their processes in this way, so that both import torch once."""
    (process := _FORK.Process(target=target, args=arguments)).start()
    return process


def _inherited_queue(number):
    return _queues[number]


class Queue:
    """Torch's queue, with the calls that it lacks. It cannot be sent, so a message has its number instead."""

    def __init__(self, maxsize=0):
        self._queue, self._number = _FORK.Queue(maxsize), len(_queues)
        _queues.append(self)

    def __reduce__(self):
        return _inherited_queue, (self._number,)

    def put(self, item, block=True):
        self._queue.put(item, block)

    def put_nowait(self, item):
        self.put(item, block=False)

    def get(self, block=True):
        return self._queue.get(block)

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


class ArrayQueue(Queue):
    """The usual cure for torch's cost per tensor: the small tensors of a tuple travel as NumPy arrays."""

    def put(self, item, block=True):
        super().put([part.numpy() if torch.is_tensor(part) else part for part in item], block)

    def get(self, block=True):
        return [torch.from_numpy(part) if isinstance(part, numpy.ndarray) else part for part in super().get(block)]


class SharedWeights:
    """In place of a Topic: one state_dict in shared memory, which is written and copied out under a lock."""

    def __init__(self, model):
        self._state = model.share_memory().state_dict()
        self._version, self._seen, self._changed = _FORK.RawValue("q", -1), -1, _FORK.Condition()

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
