"""The slabs that this process has mapped or pinned. Each is set up once, and stays so until the slab is retired."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from .._base import forks
from .._base.errors import HandleError
from .._base.extension import lib, native
from .._memory import home, slabs
from .._memory.pool import MemoryPool
from .._tensors import addresses
from . import _reaper, _streams, vmm

# A slab of another program's pool is unmapped after this long unused. The mapping would keep that pool alive for good.
_FOREIGN_IDLE_SECONDS = 5.0


@dataclass
class Mapped:
    slab: native.Lease
    ordinal: int
    """-1 for a pinned slab."""
    address: int
    """0 for a slab that the driver refused to pin."""
    close: Callable[[], None]
    mapping: vmm.Mapping | None = None
    peers: set[int] = field(default_factory=set)
    used_at: float = field(default_factory=time.monotonic)

    def grant(self, peer: int) -> bool:
        """Lets another GPU reach the slab, if it can."""
        if peer not in self.peers and self.mapping is not None:
            with contextlib.suppress(vmm.CudaError):
                self.mapping.set_access([peer])
                self.peers.add(peer)
        return peer in self.peers


_mapped: dict[tuple[int, int], Mapped] = _reaper.outlive_interpreter({})
_retirements_seen = 0


def add(mapped: Mapped) -> Mapped:
    import resource  # not on Windows, where this module must still import

    lib.zl_note_gpu_use(MemoryPool(mapped.slab.pool).c)
    _reaper.start()
    _mapped[mapped.slab.pool, mapped.slab.block] = mapped
    # We keep a copy of each slab's descriptor only to refill the locker process if that is killed. With very many
    # slabs, do without the copy rather than run out of descriptors.
    if mapped.ordinal >= 0 and len(_mapped) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
        slabs.locker(MemoryPool(mapped.slab.pool)).forget(slabs.key_of(mapped.slab))
    return mapped


def find(pool: int, slab: int) -> Mapped | None:
    """Call it under `addresses.gate`, and while holding a block of the slab, so that it cannot be unmapped."""
    if (mapped := _mapped.get((pool, slab))) is not None:
        mapped.used_at = time.monotonic()
    return mapped


def on_gpus() -> list[Mapped]:
    return [mapped for mapped in tuple(_mapped.values()) if mapped.ordinal >= 0]


def map_allocation(slab: native.Lease, allocation: vmm.Allocation) -> Mapped:
    """Maps a slab for every GPU that can reach it, since torch's copies assume peer access wherever it is possible."""
    owner = allocation.device
    with contextlib.ExitStack() as undo:
        reservation = undo.enter_context(vmm.reserve(owner, allocation.size_bytes))
        mapping = reservation.map(allocation)
        mapping.set_access([owner])
        mapped = Mapped(slab, owner.ordinal, mapping.address, reservation.close, mapping, {owner.ordinal})
        for peer in vmm.devices():
            mapped.grant(peer.ordinal)
        undo.pop_all()
    return mapped


def _import(slab: native.Lease) -> Mapped:
    pool, info = MemoryPool(slab.pool), slabs.info(slab)
    owner = vmm.find_device(slabs.uuid_of(slabs.record(pool, info.device)))
    try:
        fd = slabs.locker(pool).get(slabs.key_of(slab))
    except KeyError:
        raise HandleError(
            "cannot receive a CUDA tensor: its memory is gone, because the locker process was killed while no living "
            "process had its slab mapped. Leave the locker running; it ends by itself with the job."
        ) from None
    try:
        with _streams.relaxed(), vmm.import_allocation(owner, fd, info.size_bytes) as allocation:
            return add(map_allocation(slab, allocation))
    finally:
        os.close(fd)


def locate(lease: native.Lease) -> Mapped:
    """Gives the lease on a GPU block its address in this process, mapping the block's slab if need be."""
    with addresses.gate:
        mapped = find(lease.pool, lease.slab) or _import(native.slab_of(lease.pool, lease.block))
    native.locate(lease, mapped.address, mapped.ordinal)
    return mapped


def _is_idle_and_foreign(mapped: Mapped) -> bool:
    if mapped.slab.pool == home().address or time.monotonic() - mapped.used_at < _FOREIGN_IDLE_SECONDS:
        return False
    mapped.used_at = time.monotonic()
    return not lib.zl_slab_has_blocks_here(MemoryPool(mapped.slab.pool).c, mapped.slab.block)


def _close_if_unused(mapped: Mapped) -> None:
    """Unmaps a slab that is retired, or that is another program's and idle.

    No queued GPU work can touch such a slab: a block stays held, and its slab in service, until its work is done.
    """
    slab, pool = mapped.slab, MemoryPool(mapped.slab.pool)
    retired = not slabs.info(slab).in_service
    if not (retired or _is_idle_and_foreign(mapped)):
        return
    mapped.close()
    del _mapped[slab.pool, slab.block]
    if mapped.ordinal >= 0:
        (slabs.locker(pool).drop if retired else slabs.locker(pool).forget)(slabs.key_of(slab))
    if slab.pool != home().address and all(address != slab.pool for address, _ in _mapped):
        slabs.close_locker(pool)


def _close_unused() -> None:
    global _retirements_seen
    pool, before, retirements = home(), len(_mapped), 0
    for device in slabs.devices(pool):
        slabs.trim(pool, device)
        retirements += slabs.record(pool, device).retirements
    # The C code retires slabs without telling the locker, which would keep their descriptors. Look only if a GPU has
    # retired one: a job that uses only pinned slabs has no locker, and a request would start one.
    if retirements != _retirements_seen and any(record.retirements for _, record in slabs.gpus(pool)):
        slabs.drop_unwanted_descriptors(pool)
    for key in [key for key in _mapped if key[0] != pool.address or retirements != _retirements_seen]:
        _close_if_unused(_mapped[key])
    _retirements_seen = retirements
    if len(_mapped) < before:
        lib.zl_close_idle_pools()


_reaper.chores.append(_close_unused)
forks.in_child(_mapped.clear)
