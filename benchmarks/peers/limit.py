"""The physical limit: make the tensor and copy it once into warm memory, with no receiver."""

import ctypes

from workloads.payloads import NewTensor
from workloads.timing import Effort, Figures, seconds_per_operation
from workloads.transports import Transport


def stream(transport: Transport, effort: Effort, size_bytes: int, depth: int) -> Figures:
    make, copy = NewTensor(size_bytes).maker(), ctypes.memmove
    destination = make(0)
    address = destination.data_ptr()

    def run_pass(count: int) -> None:
        for index in range(count):
            tensor = make(index)
            copy(address, tensor.data_ptr(), size_bytes)
            del tensor  # The next one can then reuse memory that is still in the cache.

    return {"seconds": seconds_per_operation(run_pass, effort, min_count=depth)}
