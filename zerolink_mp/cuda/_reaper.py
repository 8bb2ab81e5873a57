"""Keeping a block until this process's queued GPU work on it is done, without making the host wait.

A dropped storage's deleter only puts its block on a list. Any stream may still have work on it: NCCL and other C++ code
tell only torch's allocator which streams they use. So `drain` places a fence on each GPU in use, and releases the block
once those have passed. Sends, receipts and allocations call `drain` on their own thread. A background thread calls it
for a process that is idle, and runs the other modules' periodic `chores`.
"""

import atexit
import ctypes
import itertools
import os
import select
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from .._base import forks
from .._base.extension import native
from .._base.log import warn_once
from .._memory import slabs
from .._memory.locker import LockerError
from .._tensors import addresses
from . import _driver, _fences, _streams, _torch
from ._streams import Mark, Stream

T = TypeVar("T")

_BUSY_SECONDS = 0.002
_CHORE_SECONDS = 0.2


def outlive_interpreter(container: T) -> T:
    """Leaks a reference, so that what the GPU may still use is freed by the process's end, not Python's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(container))
    return container


@dataclass
class _Job:
    """An object to keep alive until the work that was queued before is done."""

    kept: object
    captured: Stream | None = None
    """The stream on which it was dropped, if that may be in a capture. A fence must wait for the capture's end."""
    fences: list[Mark] | None = None


chores: list[Callable[[], None]] = []
"""Run now and then, under `addresses.gate`, and never during a graph capture."""

has_pinned = False
"""Until this process pins a slab, a dropped host block need not wait: the driver reads unpinned memory at the call."""

_dropped: list[Any] = outlive_interpreter([])
_jobs: list[_Job] = outlive_interpreter([])
_bell: int | None = None  # an eventfd, by which a deleter wakes the background thread
_draining = False
_stopped = False


def start() -> None:
    """Starts deferring releases. Call it before making the first storage over a mapped or pinned slab."""
    global _bell
    with addresses.gate:
        if _bell is not None:
            return
        _fences.require_driver()
        _fences.allowed_in_background()  # a bad setting must raise here, and not on the background thread
        getter, bell = _torch.stream_getter(), os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        native.defer_releases(bell, getter, _streams.capture_query(), _torch.DLPACK_DEVICE_TYPE)
        _bell = bell
        slabs.settle = settle
        atexit.register(_stop)
        threading.Thread(target=_run, args=(bell,), name="zerolink-cuda", daemon=True).start()


def keep(kept: object) -> None:
    """Keeps an object alive until all queued work is done."""
    with addresses.gate:
        _jobs.append(_Job(kept))


def drain(*, with_chores: bool = False, in_background: bool = False) -> None:
    """Releases the dropped blocks whose GPU work is done. `in_background` says that the program is not the caller."""
    global _draining
    native.take_dropped(_dropped)
    if not (_dropped or _jobs or with_chores):
        return
    with addresses.gate:
        # A finalizer may send a tensor in the middle of a drain, and so call this again on the same thread.
        if _draining or _stopped or _streams.torch_is_capturing():
            return
        try:
            _draining = True
            with _streams.relaxed():
                _queue_dropped()
                if not in_background or _fences.allowed_in_background():
                    _place_fences()
                _release_idle()
                for chore in chores if with_chores else ():
                    chore()
        finally:
            _draining = False


def try_to_drain(with_chores: bool = False, in_background: bool = False) -> bool:
    """As `drain`, but a failure only warns and returns False. The blocks stay held, and the caller can carry on."""
    try:
        drain(with_chores=with_chores, in_background=in_background)
    except (_driver.CudaError, LockerError, OSError) as error:
        warn_once("cannot release GPU memory for now", error)
        return False
    return True


def settle() -> None:
    if not _driver.forked():
        try_to_drain(with_chores=True)


def wait_for_dropped() -> None:
    """Waits for the GPU work on the blocks that are dropped by now, without holding up other threads' sends."""
    if _bell is None:
        return
    drain()
    with addresses.gate:
        fences = next((job.fences for job in reversed(_jobs) if job.fences), [])
        capturing = _streams.torch_is_capturing()
    with _streams.relaxed():
        for fence in () if capturing else fences:
            fence.synchronise()
    drain(with_chores=True)


# A lease is added to `_jobs` before it is removed from `_dropped`, so Ctrl-C in between releases nothing early.
def _queue_dropped() -> None:
    taken = _dropped[:]
    for lease, weak, ordinal, handle in taken:
        if weak is not None:
            _jobs.append(_Job(lease, (ordinal, handle) if handle else None))
            # A storage that was resized has left its block, but still has the Lease that it was known by.
            if (storage := weak()) is not None and native.lease_of(storage) is None:
                vars(storage).pop("_zerolink_lease", None)
        elif has_pinned:
            _jobs.append(_Job(lease))
    del _dropped[: len(taken)]


def _place_fences() -> None:
    if new := list(itertools.takewhile(lambda job: job.fences is None, reversed(_jobs))):
        fences = _fences.place(_streams.active_ordinals(), {job.captured for job in new if job.captured})
        for job in reversed(new):
            job.fences = fences


def _release_idle() -> None:
    """Fences pass in the order of their jobs, so the search ends at the first that has not."""
    done = 0
    for job in _jobs:
        if job.fences is None or not all(fence.has_passed() for fence in job.fences):
            break
        done += 1
    del _jobs[:done]


def _run(bell: int) -> None:
    poller, chores_due = select.poll(), 0.0
    poller.register(bell, select.POLLIN)
    while not _stopped:
        time.sleep(_BUSY_SECONDS)  # lets drops gather, so that one event serves many
        is_busy = any(job.fences or _fences.allowed_in_background() for job in _jobs[:1])
        if poller.poll(0 if is_busy else 1000 * _CHORE_SECONDS):
            os.eventfd_read(bell)
        if with_chores := time.monotonic() >= chores_due:
            chores_due = time.monotonic() + _CHORE_SECONDS
        if not try_to_drain(with_chores, in_background=True):
            time.sleep(_CHORE_SECONDS)


def _stop() -> None:
    """Torch and the driver are about to shut down, so what is dropped from here on stays until the process ends."""
    global _stopped
    if _bell is not None:
        with addresses.gate:
            _stopped = True
            native.defer_releases(_bell, 0, _streams.capture_query(), _torch.DLPACK_DEVICE_TYPE)


@forks.in_child
def _after_fork() -> None:
    """Releases the dropped blocks at once. A forked child has holds of its own on them, and no GPU work."""
    global _bell
    if _bell is not None:
        os.close(_bell)
        _bell = None
        native.take_dropped(_dropped)
        _dropped.clear()
        # Freeing one of torch's buffers would call CUDA, which a forked child must not.
        outlive_interpreter([job.kept for job in _jobs if not isinstance(job.kept, native.Lease)])
        _jobs.clear()
