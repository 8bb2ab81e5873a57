"""The Devices that need CUDA: GPU memory, and pinned host memory."""

from __future__ import annotations

import torch
from torch.utils.data import get_worker_info

from .._base.calls import Call, Reduced
from .._base.extension import native
from .._codec import Owner
from .._memory import collect, home, slabs, statistics
from .._tensors import devices, layouts, sending
from . import _allocator, _driver, _gpus, _moving, _pinning, _placement, _reaper, _segments, _transfer


class Gpus(devices.Device):
    """The memory of all GPUs. Each is tried at its first use, and if slabs do not work on it, it is left to torch."""

    has_pool = pools_tensors = True

    new_storage = staticmethod(_placement.new_storage)
    lease_of = staticmethod(native.lease_of)
    contains = staticmethod(_placement.contains)
    share = staticmethod(_placement.share)
    move_in = staticmethod(_placement.move_in)
    copy_in = staticmethod(_placement.copy_in)
    reduce_if_ordinary = staticmethod(_transfer.reduce_if_ordinary)
    order_send = staticmethod(_transfer.order_send)
    checksum = staticmethod(_transfer.checksum)
    receive = staticmethod(_transfer.receive)
    reserve = staticmethod(_allocator.reserve)

    def was_moved_for(self, owner: Owner, storage: torch.UntypedStorage) -> bool:
        return storage in _placement.prepare(owner).moved

    def reduce_unpooled(self, storage: torch.UntypedStorage) -> Reduced:
        """Torch's CUDA sharing takes only tensors, so the storage goes as a tensor of bytes.

        That tensor is reduced here and now. If it were left to the pickler, our own reducer would get it.
        """
        function, arguments = sending.reduce_by_torch(layouts.bytes_of(storage))
        return torch.Tensor.untyped_storage, (Call(function, *arguments),)

    def configure(self, fields: dict[str, int], ordinal: int) -> None:
        slabs.change_limits(home(), number := _gpus.number_of(ordinal), **fields)
        slabs.give_back(home(), [number], everything=False)

    def stats(self, ordinal: int) -> statistics.Stats:
        collect()
        return statistics.of_gpu(home(), slabs.record(home(), _gpus.number_of(ordinal)))

    def empty_cache(self, ordinal: int | None) -> None:
        collect()
        numbers = list(dict(slabs.gpus(home()))) if ordinal is None else [_gpus.number_of(ordinal)]
        if not _driver.forked():
            _allocator.wait_for_dropped(numbers)
            _segments.empty_cache()
            _moving.free_old_memory()
        slabs.give_back(home(), numbers, everything=True)


class Pinned(devices.Device):
    """Pinned host memory. This Device only allocates and pins it: the host's Device sends the storages."""

    has_pool = pools_tensors = True

    map = staticmethod(_pinning.pin)

    def new_storage(self, nbytes: int, ordinal: int) -> torch.UntypedStorage:
        """Starts CUDA, as torch does for pinned memory, except in a DataLoader worker, which only fills the storage."""
        if get_worker_info() is None:
            _pinning.prepare()
        return native.storage_over(slabs.allocate_pinned(home(), nbytes)) if nbytes else torch.UntypedStorage(0)

    def empty_cache(self, ordinal: int | None) -> None:
        """Only waits for the dropped blocks. The host's Device gives their slabs back."""
        _reaper.wait_for_dropped()
