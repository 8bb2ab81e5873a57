"""Whether this process's CUDA tensors go into slabs or are left to torch, decided for each GPU at its first use."""

import functools
import os
from typing import NamedTuple

from .._base.extension import lib
from .._base.log import warn_once
from .._memory import home, slabs
from .._memory.locker import LockerError
from .._tensors import addresses, devices
from . import _driver, _reaper, _torch, _trials, vmm

_MODES = ("vmm", "sync", "torch")
_NO_COUNTERS = "waits on the host for CUDA tensors, as with ZEROLINK_CUDA=sync"


class Gpu(NamedTuple):
    properties: vmm.Device
    number: int
    """The GPU's number in this process's own pool. Unlike its ordinal, that is the same for every member."""
    has_counters: bool
    """Whether streams can wait for each other through the counters of `_progress`, so that the host need not."""


@functools.cache
def mode() -> str:
    """ZEROLINK_CUDA. The default is ``sync``, the only mode in which a sent tensor no longer needs its sender."""
    chosen = os.environ.get("ZEROLINK_CUDA", "").strip().lower() or "sync"
    if chosen not in _MODES:
        raise ValueError(f"ZEROLINK_CUDA must be one of {', '.join(_MODES)}, not {chosen!r}")
    return chosen


def number_of(ordinal: int) -> int:
    """The home pool's number for a GPU. This makes no context on it."""
    properties = vmm.device(ordinal)
    return slabs.add_gpu(home(), properties.uuid, properties.total_bytes)


@functools.cache
def _try(ordinal: int, pool_address: int) -> Gpu | None:
    """Sets a GPU up for slabs, or warns and returns None. `pool_address` only keys the cache: a new pool tries anew."""
    try:
        _torch.initialise()
        _trials.sharing(ordinal)
        lib.zl_note_gpu_use(home().c)
        slabs.locker(home()).pid()
        _reaper.start()
    except (vmm.CudaError, LockerError) as error:
        if isinstance(error, vmm.DriverError) and error.code == _driver.OUT_OF_MEMORY:
            raise
        warn_once("leaves CUDA tensors to torch's own sharing", error)
        return None
    properties, number = vmm.device(ordinal), number_of(ordinal)
    return Gpu(properties, number, mode() == "vmm" and _trials.passes(_trials.counters, ordinal, _NO_COUNTERS))


def usable(ordinal: int) -> Gpu | None:
    """None if this process does not use slabs on the GPU, and leaves its new tensors to torch."""
    if not devices.named("cuda").pools_tensors or mode() == "torch" or _driver.forked():
        return None
    with addresses.gate:
        try:
            return _try(ordinal, home().address)
        except vmm.DriverError as error:  # out of memory: that may pass, so it is not cached
            warn_once("leaves CUDA tensors to torch's own sharing while the GPU is full", error)
            return None
