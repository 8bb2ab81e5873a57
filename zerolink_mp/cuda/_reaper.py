"""Keeping a block until this process's queued GPU work on it is done, without making the host wait.

A dropped storage's deleter only puts its block on a list. `drain` records an event on each stream that used the block,
and releases the block once the streams have passed those events. Sends, receipts and allocations call `drain` on their
own thread. A background thread calls it for a process that is idle, and runs the other modules' periodic `chores`.
"""

import atexit
import ctypes
import os
import select
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from .._base import forks
from .._base.extension import native
from .._base.log import warn_once
from .._memory import slabs
from .._memory.locker import LockerError
from .._tensors import addresses
from . import _driver, _streams, _torch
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
    """An object to keep alive until the work queued on some streams is done."""

    kept: object
    streams: frozenset[Stream] | None
    """None for pinned memory, which any stream may be copying."""
    marks: list[Mark] | None = None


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
        getter, bell = _torch.stream_getter(), os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        native.defer_releases(bell, getter, _torch.DLPACK_DEVICE_TYPE)
        _bell = bell
        slabs.settle = settle
        _torch.forward_record_stream()
        atexit.register(_stop)
        threading.Thread(target=_run, args=(bell,), name="zerolink-cuda", daemon=True).start()


def keep(kept: object, streams: Iterable[Stream]) -> None:
    """Keeps an object alive until the work that is queued on `streams` is done."""
    with addresses.gate:
        _jobs.append(_Job(kept, frozenset(streams)))


def drain(*, with_chores: bool = False, wait: bool = False) -> None:
    """Releases the dropped blocks whose GPU work is done. With `wait`, it first waits for the work on all of them."""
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
                _place_marks()
                _release_idle(wait)
                for chore in chores if with_chores else ():
                    chore()
        finally:
            _draining = False


def try_to_drain(with_chores: bool = False) -> bool:
    """As `drain`, but a failure only warns and returns False. The blocks stay held, and the caller can carry on."""
    try:
        drain(with_chores=with_chores)
    except (_driver.CudaError, LockerError, OSError) as error:
        warn_once("cannot release GPU memory for now", error)
        return False
    return True


def settle() -> None:
    if not _driver.forked():
        try_to_drain(with_chores=True)


# A lease is added to `_jobs` before it is removed from `_dropped`, so Ctrl-C in between releases nothing early.
def _queue_dropped() -> None:
    taken = _dropped[:]
    for lease, streams, ordinal, handle in taken:
        if streams is not None:
            _jobs.append(_Job(lease, frozenset((*streams, (ordinal, handle)))))
        elif has_pinned:
            _jobs.append(_Job(lease, None))
    del _dropped[: len(taken)]


def _mark(ordinal: int, handle: int) -> Mark | None:
    """None if another library is capturing the stream: the event would become part of its graph, and not be recorded.

    A capture may begin while we record, so the stream is checked both before and after.
    """
    if handle == _streams.EVERY:
        return Mark(ordinal, handle)
    if _streams.is_capturing((ordinal, handle)):
        return None
    mark = Mark(ordinal, handle)
    return None if _streams.is_capturing((ordinal, handle)) else mark


def _place_marks() -> None:
    placed: dict[Stream, Mark | None] = {}
    for job in [job for job in _jobs if job.marks is None]:
        places = job.streams or [(ordinal, _streams.EVERY) for ordinal in _streams.active_ordinals()]
        placed.update({place: _mark(*place) for place in places if place not in placed})
        marks = [placed[place] for place in places]
        if None not in marks:
            job.marks = [mark for mark in marks if mark]


def _release_idle(wait: bool) -> None:
    seen = _jobs[:]
    marks = {mark for job in seen for mark in job.marks or ()}
    for mark in marks if wait else ():
        mark.synchronise()
    passed = {mark for mark in marks if mark.has_passed()}
    _jobs[: len(seen)] = [job for job in seen if job.marks is None or not passed.issuperset(job.marks)]


def _run(bell: int) -> None:
    poller, chores_due = select.poll(), 0.0
    poller.register(bell, select.POLLIN)
    while not _stopped:
        time.sleep(_BUSY_SECONDS)  # lets drops gather, so that one event serves many
        if poller.poll(0 if _jobs else 1000 * _CHORE_SECONDS):
            os.eventfd_read(bell)
        if with_chores := time.monotonic() >= chores_due:
            chores_due = time.monotonic() + _CHORE_SECONDS
        if not try_to_drain(with_chores):
            time.sleep(_CHORE_SECONDS)


def _stop() -> None:
    """Torch and the driver are about to shut down, so what is dropped from here on stays until the process ends."""
    global _stopped
    if _bell is not None:
        with addresses.gate:
            _stopped = True
            native.defer_releases(_bell, 0, _torch.DLPACK_DEVICE_TYPE)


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
