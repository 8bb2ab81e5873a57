"""Trials of the features that a GPU claims to have, and calls that pin memory. A failed trial raises `CudaError`."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable, Iterator

from .._base import memfd
from .._base.log import warn_once
from . import _driver, _streams, vmm

_PORTABLE_AND_MAPPED = 3
_PATTERN = bytes(range(256))


def register(address: int, nbytes: int, ordinal: int) -> None:
    """Pins host memory for every GPU."""
    with _streams.relaxed():
        _driver.call_in(ordinal, "cuMemHostRegister", address, nbytes, _PORTABLE_AND_MAPPED)
    # A driver may leave pinned pages out of forked children. Undo that: these pages are shared memory, which the
    # DataLoader workers of the next epoch must be able to fill.
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), mmap.MADV_DOFORK)


def unregister(address: int, ordinal: int) -> None:
    _driver.call_in(ordinal, "cuMemHostUnregister", address)


def device_pointer(address: int, ordinal: int) -> int:
    return int(_driver.call_in(ordinal, "cuMemHostGetDevicePointer", address, 0))


def passes(trial: Callable[[int], None], ordinal: int, consequence: str) -> bool:
    """Runs a trial. If it fails, a warning gives `consequence` and the reason."""
    try:
        trial(ordinal)
    except vmm.CudaError as error:
        warn_once(consequence, error)
        return False
    return True


def _require(condition: bool, ordinal: int, lack: str) -> None:
    if not condition:
        raise vmm.CudaUnavailableError(f"cuda:{ordinal} ({vmm.device(ordinal).name}) {lack}.")


def sharing(ordinal: int) -> None:
    """Writes through one mapping, and reads in stream order through another that came by way of a descriptor."""
    gpu = vmm.device(ordinal)
    _require(gpu.supports_vmm, ordinal, "does not support virtual memory management")
    _require(gpu.supports_export, ordinal, "cannot export memory as a file descriptor")
    size_bytes, stream = gpu.round_up(1), _streams.private(ordinal)
    sent, received = ctypes.create_string_buffer(_PATTERN, len(_PATTERN)), ctypes.create_string_buffer(len(_PATTERN))
    with (
        _streams.relaxed(),
        vmm.create(gpu, size_bytes) as original,
        original.export() as descriptor,
        vmm.import_allocation(gpu, descriptor, size_bytes) as imported,
        vmm.reserve(gpu, 2 * size_bytes) as reservation,
    ):
        first, second = reservation.map(original), reservation.map(imported, size_bytes)
        first.set_access([gpu])
        second.set_access([gpu])
        try:
            _streams.copy(first.address, ctypes.addressof(sent), len(_PATTERN), stream)
            _streams.copy(ctypes.addressof(received), second.address, len(_PATTERN), stream)
        finally:
            _streams.synchronise([stream])
    _require(received.raw == _PATTERN, ordinal, "gave other bytes through an imported mapping")


@contextlib.contextmanager
def _pinned_page(ordinal: int) -> Iterator[tuple[mmap.mmap, int]]:
    """Yields a pinned page and its address. It comes from a memfd, as the pool's pages do."""
    _require(vmm.device(ordinal).supports_host_register, ordinal, "cannot pin existing host memory")
    with open(memfd.create("trial"), "r+b", buffering=0) as file:
        file.truncate(mmap.PAGESIZE)
        page = mmap.mmap(file.fileno(), mmap.PAGESIZE)
    with page, _streams.relaxed():
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        register(address, len(page), ordinal)
        try:
            yield page, address
        finally:
            unregister(address, ordinal)


def counters(ordinal: int) -> None:
    """Has a stream write a word of shared host memory, and wait for it."""
    _require(vmm.device(ordinal).supports_stream_memory_ops, ordinal, "has no 64-bit stream memory operations")
    stream, value = _streams.private(ordinal), 1 << 40
    with _pinned_page(ordinal) as (page, address):
        _streams.call_on(stream, "cuStreamWriteValue64", device_pointer(address, ordinal), value, 0)
        _streams.synchronise([stream])
        _require(int.from_bytes(page[:8], "little") == value, ordinal, "did not write a counter in shared memory")
        _streams.call_on(stream, "cuStreamWaitValue64", device_pointer(address, ordinal), value, 0)
        _streams.synchronise([stream])


def marking_every_stream(ordinal: int) -> None:
    """Records one event behind all streams, which needs a driver for CUDA 12.5. It would invalidate a graph capture."""
    _streams.Mark(ordinal, _streams.EVERY)


def pinning(ordinal: int) -> None:
    """Pins a page, and records an event behind all streams, as the release of a pinned block does."""
    with _pinned_page(ordinal):
        marking_every_stream(ordinal)
