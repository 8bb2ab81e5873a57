"""Stand-ins for NVIDIA's driver and runtime libraries, so that the real bindings and torch run without a GPU.

They follow the documented contract. They show what our code, the bindings and torch do, never what a GPU does.
Device memory is host memory underneath: the CPU can read a mapping once any device has access to it.

The functions here act on the calling process. These variables act on every process that has them, and are read at each
call:

CUDA_STANDIN_MEMORY_BYTES   the memory of each device, 1 GiB by default
CUDA_STANDIN_PEER_ACCESS    0 disconnects the two devices
CUDA_STANDIN_LACKS          device attributes to deny, by number: "102" for VMM, "99,122" for pinning and 64-bit words
CUDA_STANDIN_FAIL           one call that always fails, and its code: "cuMemCreate=2"
CUDA_STANDIN_SKIP_KERNELS   if set, launching a kernel does nothing, where it would otherwise fail
CUDA_STANDIN_EXPORTERS_ORDINAL  if set, imported memory gives its device by the exporter's number
"""

import collections
import contextlib
import ctypes
import functools
import itertools

UUIDS = (b"\xa0" * 16, b"\xa1" * 16)
_KINDS = {"handles": 0, "reservations": 1, "mappings": 2, "registrations": 16}


@functools.cache
def _library():
    library = ctypes.CDLL("libcuda.so.1")
    library.standin_call.restype = ctypes.c_char_p
    library.standin_resources.restype = ctypes.c_long
    library.standin_used_bytes.restype = ctypes.c_size_t
    library.standin_copying_seconds.restype = ctypes.c_double
    return library


def _control(function, stream, device, *arguments):
    if hasattr(stream, "cuda_stream"):
        stream, device = stream.cuda_stream, stream.device_index
    selection = (None, -1) if stream is None else (ctypes.c_void_p(int(stream)), device)
    if function(*selection, *arguments):
        raise ValueError(f"{stream!r} is not an open stream of the stand-in")


def hold(stream=None, device=0):
    """Keep back work on `stream`, or on all streams, until `run`, `release` or a host synchronisation needs it.

    A stream is torch's, the bindings' or an integer. `device` says whose default stream 0 means.
    """
    _control(_library().standin_hold, stream, device, 1)


def release(stream=None, device=0):
    """Undo the `hold` that had the same arguments."""
    _control(_library().standin_hold, stream, device, 0)


@contextlib.contextmanager
def held(stream=None, device=0):
    hold(stream, device)
    try:
        yield
    finally:
        release(stream, device)


def run(stream=None, device=0):
    """Run queued work up to the first wait that is not met. Never blocks, and leaves holds in place."""
    _control(_library().standin_run, stream, device)


def pending(stream=None, device=0):
    """How many queued operations have not run."""
    count = ctypes.c_long()
    _control(_library().standin_pending, stream, device, ctypes.byref(count))
    return count.value


def fail(call, code, *, after=0, times=1):
    """Let `after` calls of that name pass, then fail `times` of them (None: all) with `code`."""
    times = -1 if times is None else times
    _library().standin_fail(call.encode(), int(code), ctypes.c_long(after), ctypes.c_long(times))


def calls():
    """Calls since `reset`, by name. A runtime call counts under its own name only. Subtract two for an interval."""
    counts, count = collections.Counter(), ctypes.c_long()
    for index in itertools.count():
        name = _library().standin_call(index, ctypes.byref(count))
        if name is None:
            return +counts
        counts[name.decode()] = count.value


def resources():
    """How many handles, reservations, mappings and host registrations this process has."""
    return collections.Counter({name: _library().standin_resources(kinds) for name, kinds in _KINDS.items()})


def used_bytes(board=0):
    """Memory that any process keeps alive on a device, numbered as if all were visible."""
    return _library().standin_used_bytes(board)


def copying_seconds():
    """The CPU time that this thread has spent on copies, which hardware would make without the host."""
    return _library().standin_copying_seconds()


def reset():
    """Drop holds, counts and injected errors. Return 700 if queued work had touched unmapped memory, otherwise 0."""
    return _library().standin_reset()
