"""Blocks on a GPU: from a slab that has room, from a new slab, or after giving empty slabs back."""

from __future__ import annotations

import contextlib
import os
import time

import torch

from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._base.settings import format_size
from .._memory import arguments, growth, home, slabs
from .._tensors import addresses
from . import _driver, _fences, _gpus, _mappings, _reaper, _streams, vmm
from ._gpus import Gpu

# A block that another process has just dropped is free only once that process has seen its GPU work on it finish.
_RELEASE_PATIENCE_SECONDS = 0.1
# Each slab costs every process an import, but one live block keeps the whole of it.
_LARGEST_SHARED_SLAB_BYTES = 256 << 20

slabs_made = 0


def _add_slab(gpu: Gpu, size_bytes: int, use: int, first_bytes: int) -> native.Lease | int:
    """Makes a slab, and returns a first block of `first_bytes` from it. With 0, or on failure, it returns a status.

    The slab's descriptor goes to the locker process before any block is handed out, since receivers fetch it there.
    """
    global slabs_made
    pool = home()
    record = slabs.record(pool, gpu.number)
    if record.resident_bytes + size_bytes > record.limit_bytes:
        return int(lib.ZL_LIMIT)
    slab = native.allocate(lib.ZL_SLAB_RECORD_BYTES, lib.ZL_SLAB)
    with addresses.gate, _streams.relaxed(), contextlib.ExitStack() as undo:
        try:
            with vmm.create(gpu.properties, size_bytes) as allocation, allocation.export() as descriptor:
                mapped = _mappings.map_allocation(slab, allocation)
                undo.callback(mapped.close)
                undo.callback(slabs.locker(pool).drop, slabs.key_of(slab))
                slabs.locker(pool).put(slabs.key_of(slab), descriptor.fileno())
        except vmm.DriverError as error:
            if error.code != _driver.OUT_OF_MEMORY:
                raise
            return int(lib.ZL_NO_MEMORY)
        # Other processes may use the slab once it is open, so from here on Ctrl-C must not drop its descriptor.
        unused = undo.pop_all()
        result = native.slab_open(slab, gpu.number, size_bytes, use, first_bytes)
        if isinstance(result, int) and result != lib.ZL_OK:
            unused.close()
        else:
            _mappings.add(mapped)
            slabs_made += 1
        return result


def _grow(gpu: Gpu, plans: list[tuple[int, int]], first_bytes: int) -> native.Lease | int:
    """Looks again for room in the present slabs, then tries each plan: the size and the use of a new slab."""
    if first_bytes and not isinstance(lease := native.slab_allocate(gpu.number, first_bytes, False), int):
        return lease
    for size_bytes, use in plans:
        if (result := _add_slab(gpu, size_bytes, use, first_bytes)) not in (lib.ZL_LIMIT, lib.ZL_NO_MEMORY):
            break
    return result


def empty_torchs_cache() -> None:
    """Waits for whole GPUs. Torch would make a context on the thread's current one, so one in use is made current."""
    if not _streams.torch_is_capturing() and (active := _streams.active_ordinals()):
        with _driver.context(active[0]), _streams.relaxed():
            torch.cuda.empty_cache()


def wait_for_dropped(numbers: list[int]) -> None:
    """Waits until the blocks that this process has dropped are free, and briefly for those that others may have."""
    _reaper.wait_for_dropped()
    deadline = time.monotonic() + _RELEASE_PATIENCE_SECONDS
    while time.monotonic() < deadline and any(
        holder.pid != os.getpid() for number in numbers for holder in home().holders(number)
    ):
        time.sleep(0.005)
    _reaper.settle()


def _grow_or_defragment(gpu: Gpu, plans: list[tuple[int, int]], first_bytes: int, patient: bool) -> native.Lease | int:
    """Grows the pool. If there is no room for that, frees what it can and tries again. No live block moves.

    Empty slabs that are each too small go back to the driver, which can make one large slab of their memory.
    """
    pool = home()
    arguments.settle()
    pool.sweep()
    _reaper.settle()
    if (result := _grow(gpu, plans, first_bytes)) not in (lib.ZL_LIMIT, lib.ZL_NO_MEMORY):
        return result
    if patient:
        _reaper.wait_for_dropped()
    deadline = time.monotonic() + (_RELEASE_PATIENCE_SECONDS if patient else 0)
    while True:
        if first_bytes and not isinstance(lease := native.slab_allocate(gpu.number, first_bytes, True), int):
            return lease
        if slabs.trim(pool, gpu.number, everything=True):
            deadline = time.monotonic() + slabs.UNMAP_PATIENCE_SECONDS
        _reaper.settle()
        if result == lib.ZL_NO_MEMORY and (patient or _fences.all_gpus_are_idle()):
            empty_torchs_cache()
        result = _grow(gpu, plans, first_bytes)
        if result not in (lib.ZL_LIMIT, lib.ZL_NO_MEMORY) or time.monotonic() > deadline:
            return result
        time.sleep(0.02)


def allocate(gpu: Gpu, nbytes: int, patient: bool = True, following_bytes: int = 0) -> native.Lease:
    """A block that is mapped in this process, so that its lease has an address.

    With `patient`, a full GPU makes it wait for the work on dropped blocks, as torch's allocator would. A send must
    not, and leaves the tensor to torch instead. `following_bytes` are about to be allocated in no larger blocks.
    """
    lease = native.slab_allocate(gpu.number, nbytes, False)
    if isinstance(lease, int):
        plans = slabs.plans(nbytes, gpu.properties.granularity_bytes)
        if plans[0][1] == lib.ZL_SLAB_SHARED and nbytes + following_bytes > slabs.SLAB_BYTES:
            size_bytes = gpu.properties.round_up(min(nbytes + following_bytes, _LARGEST_SHARED_SLAB_BYTES))
            plans.insert(0, (size_bytes, lib.ZL_SLAB_SHARED))
        lease = _grow_or_defragment(gpu, plans, nbytes, patient)
    if isinstance(lease, int):
        raise _refusal(gpu, nbytes, lease)
    _mappings.locate(lease)
    return lease


def reserve(nbytes: int, ordinal: int) -> None:
    """Reserves the bytes as one slab, which can then serve a single tensor of that size as well as many small ones."""
    if not nbytes or (gpu := _gpus.usable(ordinal)) is None:
        return
    plan = gpu.properties.round_up(nbytes), lib.ZL_SLAB_SHARED
    if result := _grow_or_defragment(gpu, [plan], 0, patient=True):
        assert isinstance(result, int)
        raise _refusal(gpu, nbytes, result)


def _refusal(gpu: Gpu, nbytes: int, status: int) -> Exception:
    pool, name = home(), f"cuda:{gpu.properties.ordinal}"
    record = slabs.record(pool, gpu.number)
    if status == lib.ZL_LIMIT:
        cause = f"the pool's limit there is {format_size(record.limit_bytes)}"
        remedy = f"raise the limit with zerolink_mp.configure(limit=..., device={name!r})."
    elif status == lib.ZL_NO_MEMORY:
        cause, remedy = f"the GPU has only {format_size(gpu.properties.free_bytes())} free", "free other GPU memory."
    else:
        return slabs.refusal_of_records(pool, status)
    shares = "".join(f", {growth.describe(holder)}" for holder in pool.holders(gpu.number)[:5])
    return PoolExhaustedError(
        f"cannot allocate {format_size(nbytes)} on {name}: {cause}, and {format_size(record.live_bytes)} is leased in "
        f"{format_size(record.resident_bytes)} of slabs{shares}.\n{growth.REMEDY}{remedy}"
    )
