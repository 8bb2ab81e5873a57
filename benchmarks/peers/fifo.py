"""faster-fifo, with serializers that avoid torch's pickling and every copy that can be avoided."""

import ctypes
import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import faster_fifo
from extra_workloads.messages import TensorDict
from workloads.payloads import NewTensor, Payload, tensor_bytes
from workloads.transports import Transport

_PATIENCE_SECONDS = 600.0
_SPARE_BYTES = 1 << 20
# A batch is copied out under the queue's lock, which for large messages stalls the sender more than it saves.
_LARGEST_BATCHED_BYTES = 1 << 20


def _view(buffer: memoryview) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * len(buffer)).from_buffer(buffer)


def _dump_dict(message: dict[str, Any]) -> bytes:
    return pickle.dumps({key: tensor_bytes(tensor).raw for key, tensor in message.items()})


@dataclass(frozen=True)
class _Channel:
    queue: faster_fifo.Queue
    batch: int

    def sender(self) -> Callable[[Any], object]:
        return partial(self.queue.put, timeout=_PATIENCE_SECONDS)

    def receiver(self) -> Callable[[], Any]:
        """Take waiting messages in batches, for one lock operation, and hand them out one by one."""
        get_many = partial(self.queue.get_many, True, _PATIENCE_SECONDS, self.batch)
        return itertools.chain.from_iterable(iter(get_many, None)).__next__

    @staticmethod
    def bytes_of(data: Any) -> Any:
        return data


class FasterFifo(Transport):
    def channel(self, payload: Payload, depth: int) -> _Channel:
        if isinstance(payload, NewTensor):
            size_bytes, dumps, loads = payload.size_bytes, tensor_bytes, _view
        elif isinstance(payload, TensorDict):
            size_bytes, dumps, loads = payload.entries * payload.entry.size_bytes, _dump_dict, pickle.loads
        else:
            size_bytes, dumps, loads = 0, pickle.dumps, pickle.loads
        queue = faster_fifo.Queue(depth * size_bytes + _SPARE_BYTES, maxsize=depth, dumps=dumps, loads=loads)
        return _Channel(queue, batch=depth if size_bytes <= _LARGEST_BATCHED_BYTES else 1)
