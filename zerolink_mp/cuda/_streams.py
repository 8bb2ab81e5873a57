"""Streams and events within one process. A stream is the pair of its GPU's ordinal and its handle."""

import ctypes
import functools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .._tensors import addresses
from . import _driver, _torch, vmm

Stream = tuple[int, int]

EVERY = -1
"""In place of a handle: all the streams of the GPU. Only a `Mark` takes it."""

# Torch's handle 0 is the legacy default stream. We name that stream outright, because an environment variable can make
# the bindings read 0 as the per-thread default stream.
_LEGACY = 1
_NON_BLOCKING = 1
_DISABLE_TIMING = 2
_CAPTURE_IMPLICIT = 906
_DESTROYED = (400, 709)
_CAPTURE_POLL_SECONDS = 0.002

_spare_events: defaultdict[int, list[Any]] = defaultdict(list)


def current(ordinal: int) -> Stream:
    return ordinal, _torch.current_stream(ordinal)


@functools.cache
def private(ordinal: int) -> Stream:
    """A stream that waits for no other, and is never captured."""
    return ordinal, int(_driver.call_in(ordinal, "cuStreamCreate", _NON_BLOCKING))


def call_on(stream: Stream, name: str, *arguments: Any) -> Any:
    """For the driver functions whose first argument is a stream."""
    return _driver.call_in(stream[0], name, stream[1] or _LEGACY, *arguments)


def copy(target: int, source: int, nbytes: int, stream: Stream) -> None:
    _driver.call_in(stream[0], "cuMemcpyAsync", target, source, nbytes, stream[1] or _LEGACY)


def copy_each(copies: Iterable[tuple[int, int, int]], stream: Stream) -> None:
    """Each is a target, a source and a size."""
    with _driver.context(stream[0]):
        for target, source, nbytes in copies:
            _driver.call("cuMemcpyAsync", target, source, nbytes, stream[1] or _LEGACY)


def copy_to_peer(target: int, to: int, source: int, nbytes: int, stream: Stream) -> None:
    """`stream` is on the source's GPU."""
    there, here = _driver.primary_context(to), _driver.primary_context(stream[0])
    _driver.call_in(stream[0], "cuMemcpyPeerAsync", target, there, source, here, nbytes, stream[1] or _LEGACY)


def is_capturing(stream: Stream) -> bool:
    try:
        return bool(int(call_on(stream, "cuStreamIsCapturing")))
    except _driver.DriverError as error:
        if error.code not in (_CAPTURE_IMPLICIT, *_DESTROYED):
            raise
        return error.code == _CAPTURE_IMPLICIT


@functools.cache
def capture_query() -> int:
    """The address of the driver's function for `is_capturing`, for a thread that may not have the GIL."""
    return ctypes.cast(ctypes.CDLL("libcuda.so.1").cuStreamIsCapturing, ctypes.c_void_p).value or 0


def torch_is_capturing() -> bool:
    """Whether torch is capturing a graph on any thread. No capture can begin while the caller has `addresses.gate`."""
    return any(map(is_capturing, tuple(addresses.capture_streams)))


@contextmanager
def between_captures() -> Iterator[None]:
    """Waits until torch is not capturing, and keeps `addresses.gate` so that no capture begins in the with statement.

    The thread that is capturing must not call this: it would wait for good.
    """
    while True:
        with addresses.gate:
            try:
                capturing = torch_is_capturing()
            except _driver.CudaUnavailableError:  # torch works without the bindings, but we cannot ask the driver
                capturing = False
            if not capturing:
                yield
                return
        time.sleep(_CAPTURE_POLL_SECONDS)


def refuse_capture(action: str, streams: Iterable[Stream]) -> None:
    if any(map(is_capturing, streams)):
        raise _driver.CudaError(
            f"Cannot {action} while a CUDA graph is being captured: captured work has not run, and a graph holds no "
            "lease. The capture is still valid. Do this before it begins or after it ends."
        )


@contextmanager
def relaxed() -> Iterator[None]:
    """Lets this thread make calls that would otherwise invalidate a capture that they have nothing to do with."""
    mode = _driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = _driver.call("cuThreadExchangeStreamCaptureMode", mode)
    try:
        yield
    finally:
        _driver.call("cuThreadExchangeStreamCaptureMode", previous)


def synchronise(streams: Iterable[Stream]) -> None:
    with relaxed():
        for stream in streams:
            call_on(stream, "cuStreamSynchronize")


def busy(streams: Iterable[Stream]) -> list[Stream]:
    found = []
    with relaxed():
        for ordinal, handle in streams:
            with _driver.context(ordinal):
                if not _driver.is_done("cuStreamQuery", handle or _LEGACY):
                    found.append((ordinal, handle))
    return found


def finish(streams: Iterable[Stream]) -> None:
    """As `synchronise`, for streams that may well be idle."""
    if waiting := busy(streams):
        synchronise(waiting)


def active_ordinals() -> list[int]:
    """The GPUs on which this process has a context."""
    return [gpu.ordinal for gpu in vmm.devices() if _driver.call("cuDevicePrimaryCtxGetState", gpu.ordinal)[1]]


class Mark:
    """An event behind the work that is queued now: on one stream, or on all the streams of a GPU."""

    _event: Any = None

    def __init__(self, ordinal: int, handle: int) -> None:
        self._ordinal, self._spares, self._has_passed = ordinal, _spare_events[ordinal], False
        with _driver.context(ordinal):
            try:
                self._event = self._spares.pop()
            except IndexError:
                self._event = _driver.call("cuEventCreate", _DISABLE_TIMING)
            if handle == EVERY:
                _driver.call("cuCtxRecordEvent", _driver.primary_context(ordinal), self._event)
            else:
                _driver.call("cuEventRecord", self._event, handle or _LEGACY)

    def has_passed(self) -> bool:
        if not self._has_passed:
            with _driver.context(self._ordinal):
                self._has_passed = _driver.is_done("cuEventQuery", self._event)
        return self._has_passed

    def synchronise(self) -> None:
        if not self.has_passed():
            _driver.call_in(self._ordinal, "cuEventSynchronize", self._event)

    def hold_back(self, stream: Stream) -> None:
        call_on(stream, "cuStreamWaitEvent", self._event, 0)

    def __del__(self) -> None:
        """Recording the event again does not affect a stream that waits for it."""
        if self._event is not None:
            self._spares.append(self._event)


def join(stream: Stream, others: Iterable[Stream]) -> None:
    """Makes `stream` wait for the work that is queued on `others`."""
    for other in others:
        if other != stream:
            Mark(*other).hold_back(stream)
