"""iceoryx2: fixed-size samples, one copy into the loaned sample, and a receiver that polls."""

import ctypes
import os
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import iceoryx2 as iox2
import torch
from workloads.payloads import NewTensor, view_maker
from workloads.transports import Transport

# The public methods are Python wrappers that check types and then call these.
_loan = getattr(iox2.Publisher, "__loan_uninit")
_assume_init = getattr(iox2.SampleMutUninit, "__assume_init")


class _Channel:
    def __init__(self, config: Any, size_bytes: int, depth: int, readers: int = 1) -> None:
        self._config = config
        self._name = uuid.uuid4().hex
        self._size_bytes = size_bytes
        self._depth = depth
        self._readers = readers
        self._view_at = view_maker(size_bytes)

    def _service(self) -> Any:
        node = iox2.NodeBuilder.new().config(self._config).signal_handling_mode(iox2.SignalHandlingMode.Disabled)
        return (
            node.create(iox2.ServiceType.Ipc)
            .service_builder(iox2.ServiceName.new(self._name))
            .publish_subscribe(ctypes.c_uint8 * self._size_bytes)
            .payload_alignment(iox2.Alignment.new(64))
            .max_publishers(1)
            .max_subscribers(self._readers)
            .history_size(0)
            .subscriber_max_buffer_size(self._depth)
            .enable_safe_overflow(False)
            .open_or_create()
        )

    def sender(self) -> Callable[[torch.Tensor], None]:
        builder = self._service().publisher_builder()
        publisher = builder.backpressure_strategy(iox2.BackpressureStrategy.RetryUntilDelivered).create()
        copy, size_bytes = ctypes.memmove, self._size_bytes

        def put(tensor: torch.Tensor) -> None:
            sample = _loan(publisher)
            copy(sample.payload_ptr, tensor.data_ptr(), size_bytes)
            _assume_init(sample).send()

        return put

    def receiver(self) -> Callable[[], Any]:
        receive = self._service().subscriber_builder().create().receive

        def get() -> Any:
            while (sample := receive()) is None:
                pass
            return sample

        def get_in_a_crowd() -> Any:
            """Readers that only spun would keep the publisher from the cores."""
            while (sample := receive()) is None:
                os.sched_yield()
            return sample

        return get if self._readers == 1 else get_in_a_crowd

    def bytes_of(self, sample: Any) -> ctypes.Array[ctypes.c_char]:
        return self._view_at(sample.payload_ptr)


class Iceoryx2(Transport):
    """Names its shared memory with a prefix of its own, so that it can remove what iceoryx2 leaves behind."""

    def __init__(self) -> None:
        iox2.set_log_level(iox2.LogLevel.Error)
        self._prefix = f"iox2_{uuid.uuid4().hex[:12]}_"
        self._config = iox2.config.default()
        self._config.global_cfg.root_path = iox2.Path.new(tempfile.gettempdir())
        self._config.global_cfg.prefix = iox2.FileName.new(self._prefix)

    def channel(self, payload: NewTensor, depth: int) -> _Channel:
        return _Channel(self._config, payload.size_bytes, depth)

    def topic(self, payload: NewTensor, depth: int, readers: int) -> _Channel:
        return _Channel(self._config, payload.size_bytes, depth, readers)

    def close(self) -> None:
        for segment in Path("/dev/shm").glob(f"{self._prefix}*"):
            segment.unlink(missing_ok=True)
