"""The Device of the host."""

from __future__ import annotations

import zlib

import torch
from torch.multiprocessing import reductions as torch_reductions
from torch.utils.data import get_worker_info

from .._base.calls import Reduced
from .._base.extension import lib, native
from .._codec import Owner, kinds
from .._compat import allocator, fields, storages
from .._memory import births, collect, growth, home, slabs, statistics
from .._memory.fallbacks import Fallback, count_fallback
from . import devices, files, layouts, placement

# The dtypes of a plain tensor, by their DLPack type code.
_PLAIN_DTYPES = {
    2: (torch.float32, torch.float16, torch.float64),
    4: (torch.bfloat16,),
    0: (torch.int64, torch.int32, torch.int16, torch.int8),
    1: (torch.uint8,),
    6: (torch.bool,),
}


class HostMemory(devices.Device):
    """The host's pool with no tensors in it. It is the host's Device if torch lacks what `Host` needs."""

    has_pool = True

    def copy_in(self, storage: torch.UntypedStorage) -> native.Lease:
        self.storage_over(lease := native.allocate(storage.nbytes(), lib.ZL_DATA)).copy_(storage)
        return lease

    def configure(self, fields: dict[str, int], ordinal: int) -> None:
        home().change_settings(**fields)

    def stats(self, ordinal: int) -> statistics.Stats:
        collect()
        return statistics.of_host(home())

    def reserve(self, nbytes: int, ordinal: int) -> None:
        growth.reserve(nbytes)

    def empty_cache(self, ordinal: int | None) -> None:
        """The slabs of every GPU are recorded in the host's pool, so retiring them needs no CUDA."""
        collect()
        slabs.give_back(home(), slabs.devices(home()) if ordinal is None else [lib.ZL_PINNED], everything=True)
        lib.zl_empty_cache(home().c)
        native.trim_heap()


class Host(HostMemory):
    pools_tensors = True
    _has_allocator = False

    def __init__(self) -> None:
        """Hands the C code what it needs of torch, and takes some of its functions as methods."""
        torch.UntypedStorage._zerolink_lease = None  # type: ignore[attr-defined]
        rows = tuple(
            (dtype, code, dtype.itemsize, fields.dtype_field(dtype))
            for code, dtypes in _PLAIN_DTYPES.items()
            for dtype in dtypes
        )
        native.bind_tensors(storages.any_dlpack(), rows, storages.own_references())
        native.bind(**storages.storage_identity() or {}, swap=storages.any_swap(), use_count=storages.use_counts())
        native.bind(tensor_type=torch.Tensor, view=layouts.view, pool_unusual=placement.pool_tensor)
        native.bind(reducers=kinds.forking_table, tensor_reducer=kinds.entries[torch.Tensor])
        native.bind(allocate_pinned=_allocate_pinned, pin=_pin)
        if (resizing := storages.resize_fields()) is not None:
            native.bind_resizing(*resizing)
        if (places := fields.tensor_fields()) is not None:
            native.bind_fields(*places)
        vars(self).update(
            storage_over=native.storage_over,
            lease_of=native.lease_of,
            stop_serving=native.stop_serving,
            empty_if_plain=native.empty_if_plain,
            stack_if_plain=native.stack_if_plain,
            describe_if_plain=native.describe,
            receive_plain=native.rebuild,
        )

    def new_storage(self, nbytes: int, ordinal: int) -> torch.UntypedStorage:
        return placement.new_storage(nbytes)

    def start_serving(self) -> bool:
        if not self._has_allocator:
            self._has_allocator = (install := allocator.host_allocator()) is not None and install()
        births.start()
        return self._has_allocator

    def move_in(
        self, item: torch.Tensor | torch.UntypedStorage, owner: Owner | None = None, keep_old_buffer: bool = False
    ) -> native.Lease | None:
        if owner is None and placement.is_lent(layouts.storage_of(item)):
            return None  # a move would cut off its NumPy views, which `resizable` does not reveal
        pool = 0 if owner is None else owner.destination()
        if isinstance(item, torch.Tensor):
            return placement.pool_tensor(item, keep_old_buffer, pool)
        return placement.pool_storage(item, None, keep_old_buffer, pool)

    def copy_in(self, storage: torch.UntypedStorage) -> native.Lease:
        return placement.copy_on_host(storage)

    def checksum(self, lease: native.Lease, start: int, end: int) -> int:
        return zlib.crc32(memoryview(lease)[start:end])

    def receive(self, handle: bytes, promise: bytes | None) -> torch.UntypedStorage:
        return native.storage_over(native.claim(handle, lib.ZL_DATA))

    def reduce_unpooled(self, storage: torch.UntypedStorage) -> Reduced:
        if storage.filename is not None:
            count_fallback(Fallback.file_backed)
            return files.reduce(storage)
        count_fallback(Fallback.torch_shared if storages.in_torch_shared_memory(storage) else Fallback.unmovable)
        return torch_reductions.reduce_storage(storage)  # type: ignore[no-any-return]


def _allocate_pinned(nbytes: int) -> native.Lease | None:
    """The C code asks this first for each new host storage while the `pin` setting is on. Only workers pin theirs."""
    return slabs.allocate_pinned(home(), nbytes) if nbytes and get_worker_info() is not None else None


def _pin(lease: native.Lease) -> None:
    """The C code calls this before it makes a storage over a block of a pinned slab. It never starts CUDA."""
    if torch.cuda.is_initialized():
        devices.named("pinned").map(lease)
