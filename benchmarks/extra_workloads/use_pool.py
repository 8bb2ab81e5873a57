"""A stream of new tensors that our sender makes under use_pool(). The other contestants have no such call."""

from collections.abc import Callable

import torch
from workloads.payloads import NewTensor
from workloads.queues import seconds_per_message
from workloads.timing import Effort, Figures
from workloads.transports import Transport, Zerolink


class _BornTensor(NewTensor):
    def maker(self) -> Callable[[int], torch.Tensor]:
        from zerolink_mp import use_pool

        make = super().maker()

        def make_in_pool(index: int) -> torch.Tensor:
            with use_pool():
                return make(index)

        return make_in_pool


def stream(transport: Transport, effort: Effort, size_bytes: int, depth: int) -> Figures:
    payload = _BornTensor if isinstance(transport, Zerolink) else NewTensor
    return {"seconds": seconds_per_message(transport, effort, payload(size_bytes), depth)}
