"""Storages in GPU slabs, and stream work on them that needs no kernel, so that one test serves every tier.

On the driver tier torch has no CUDA. There `stand_in_for_torch` supplies what the package asks of torch's runtime, and
a storage over device memory is one that torch takes for a host storage.
"""

import contextlib
import ctypes
import os
import threading

import torch
from support import kept, mp, wait_until

from zerolink_mp._memory import native
from zerolink_mp.cuda import _driver, _placement, _streams, _torch

REAL_TORCH = os.environ.get("ZEROLINK_TEST_CUDA", "driver") != "driver"
_thread = threading.local()


def _current_stream(ordinal):
    return getattr(_thread, "streams", {}).get(ordinal, 0)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))
def _get_stream(ordinal, stream):
    stream[0] = _current_stream(ordinal)
    return 0


def stand_in_for_torch():
    _torch.DLPACK_DEVICE_TYPE = 1
    _torch.initialise = _driver.api
    _torch.current_stream = _current_stream
    _torch.stream_getter = lambda: ctypes.cast(_get_stream, ctypes.c_void_p).value
    torch.UntypedStorage.is_cuda = property(lambda storage: ordinal_of(storage) >= 0)
    torch.cuda.is_initialized = lambda: _driver._bindings is not None and not _driver.forked()
    torch.cuda.current_device = lambda: 0
    torch.cuda.empty_cache = lambda: None


def ordinal_of(storage):
    lease = native.lease_of(storage)
    return -1 if lease is None else lease.ordinal


class Stream:
    """A side stream, which is current inside a with block."""

    def __init__(self, device=0):
        self.device_index = device
        if REAL_TORCH:
            self.torch = torch.cuda.Stream(device)
            self.cuda_stream = self.torch.cuda_stream
        else:
            with _driver.context(device):
                self.cuda_stream = int(_driver.call("cuStreamCreate", 1))

    def __enter__(self):
        if REAL_TORCH:
            self._context = torch.cuda.stream(self.torch)
            self._context.__enter__()
        else:
            self._before = getattr(_thread, "streams", {})
            _thread.streams = self._before | {self.device_index: self.cuda_stream}
        return self

    def __exit__(self, *exception):
        if REAL_TORCH:
            self._context.__exit__(*exception)
        else:
            _thread.streams = self._before

    def declare(self, storage):
        if REAL_TORCH:
            mp.cuda.record_stream(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), self.torch)
        else:
            native.lease_of(storage).streams.add((self.device_index, self.cuda_stream))

    @contextlib.contextmanager
    def capturing(self):
        """The end fails if anything has invalidated the capture."""
        with self:
            if REAL_TORCH:
                (graph := torch.cuda.CUDAGraph()).capture_begin()
                yield
                graph.capture_end()
            else:
                stream = self.device_index, self.cuda_stream
                _streams.call_on(stream, "cuStreamBeginCapture", _driver.api().CUstreamCaptureMode(0))
                yield
                _streams.call_on(stream, "cuStreamEndCapture")


def new(nbytes, byte=None, device=0):
    storage = _placement.new_storage(nbytes, device)
    if byte is not None:
        fill(storage, byte)
    return storage


def fill(storage, byte):
    """Queued on the current stream."""
    ordinal, handle = _streams.current(ordinal_of(storage))
    with _driver.context(ordinal):
        _driver.call("cuMemsetD8Async", storage.data_ptr(), byte, storage.nbytes(), handle)


def copy(target, source):
    """Queued on the current stream."""
    _streams.copy(target.data_ptr(), source.data_ptr(), source.nbytes(), _streams.current(ordinal_of(target)))


def values(storage):
    """The distinct bytes, read in the order of the current stream."""
    stream, host = _streams.current(ordinal_of(storage)), torch.empty(storage.nbytes(), dtype=torch.uint8)
    _streams.copy(host.data_ptr(), storage.data_ptr(), storage.nbytes(), stream)
    _streams.synchronise([stream])
    return [host[0].item()] if host.min() == host.max() else host.unique().tolist()


def read(name):
    return values(kept[name])


def wait_for_live_bytes(expected, device=0):
    wait_until(lambda: mp.stats(device).live_bytes == expected, 15, describe=lambda: mp.stats(device))
