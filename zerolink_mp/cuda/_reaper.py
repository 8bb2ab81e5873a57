"""Keeping a block until this process's queued GPU work on it is done, without making the host wait.

A dropped storage's deleter only puts its block on a list. `drain` marks the block's streams with events, and lets the
block go once they have passed. Sends, receipts and growth drain on their own thread; a background thread does it for a
process that is idle, and runs the chores of the other modules.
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
    """Python's shutdown must not release what the GPU may still be using. The end of the process will."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(container))
    return container


@dataclass
class _Job:
    kept: object
    streams: frozenset[Stream] | None
    """None for pinned memory, which any stream may be copying."""
    marks: list[Mark] | None = None


chores: list[Callable[[], None]] = []
"""Run now and then, under the gate, and never during a capture."""

has_pinned = False
"""Until this process has pinned a slab, the driver copies from host blocks before its calls return."""

_dropped: list[Any] = outlive_interpreter([])
_jobs: list[_Job] = outlive_interpreter([])
_bell: int | None = None
_draining = False
_stopped = False


def start() -> None:
    """Must come before the first storage over a mapped or pinned slab."""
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
    """Releases what has become idle. With `wait`, first waits for all that has been dropped to become so."""
    global _draining
    native.take_dropped(_dropped)
    if not (_dropped or _jobs or with_chores):
        return
    with addresses.gate:
        # A finalizer may send a tensor from inside a drain.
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
    """A failure keeps every block, and is no reason for an unrelated call to fail."""
    try:
        drain(with_chores=with_chores)
    except (_driver.CudaError, LockerError, OSError) as error:
        warn_once("cannot release GPU memory for now", error)
        return False
    return True


def settle() -> None:
    if not _driver.forked():
        try_to_drain(with_chores=True)


# Each step adds to the next list before it takes from the last, so Ctrl-C between them releases nothing early.
def _queue_dropped() -> None:
    taken = _dropped[:]
    for lease, streams, ordinal, handle in taken:
        if streams is not None:
            _jobs.append(_Job(lease, frozenset((*streams, (ordinal, handle)))))
        elif has_pinned:
            _jobs.append(_Job(lease, None))
    del _dropped[: len(taken)]


def _mark(ordinal: int, handle: int) -> Mark | None:
    """None during another library's capture, which would swallow the event. One may begin as we record."""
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
    """The child has holds of its own on these blocks, and no GPU work."""
    global _bell
    if _bell is not None:
        os.close(_bell)
        _bell = None
        native.take_dropped(_dropped)
        _dropped.clear()
        # Freeing one of torch's buffers would call CUDA, which a forked child must not.
        outlive_interpreter([job.kept for job in _jobs if not isinstance(job.kept, native.Lease)])
        _jobs.clear()
