"""The check of the system calls that the pool can do without. Those that it cannot are in ``_native/pool/kernel.c``."""

import ctypes
import errno
import mmap
import os
import select
import signal
import socket
import tempfile
from collections.abc import Callable

from ..._base import memfd
from ..._memory import folder
from .trial import Finding, Status

_MADV_POPULATE_WRITE = 23
_KEEP_SIZE_AND_PUNCH_HOLE = 3
_MREMAP_MAYMOVE = 1
_SLOWER = "The first use of memory is slower"
_PAGE = ctypes.c_size_t(mmap.PAGESIZE)


def _call(name: str, *arguments: object) -> ctypes.c_void_p:
    function = ctypes.CDLL(None, use_errno=True)[name]
    function.restype = ctypes.c_ssize_t if name == "mremap" else ctypes.c_int
    if (result := function(*arguments)) == -1:
        raise OSError(ctypes.get_errno(), name)
    return ctypes.c_void_p(result)


def _losses(fd: int, page: mmap.mmap) -> dict[str, dict[str, Callable[[], object]]]:
    """For each thing that may be lost, the calls of which any one saves it."""
    import fcntl
    import termios

    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
    zero = ctypes.c_size_t(0)

    def remap() -> object:
        copy = _call("mremap", address, zero, _PAGE, _MREMAP_MAYMOVE)
        return _call("remap_file_pages", copy, _PAGE, 0, zero, 0)

    def ask_for_a_signal() -> None:
        end = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        fcntl.fcntl(end, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)

    return {
        "Freed memory is reused, but goes back to the system only when the job ends": {
            "MADV_REMOVE": lambda: page.madvise(mmap.MADV_REMOVE),
            "FALLOC_FL_PUNCH_HOLE": lambda: _call("fallocate", fd, _KEEP_SIZE_AND_PUNCH_HOLE, zero, _PAGE),
        },
        _SLOWER: {"MADV_POPULATE_WRITE": lambda: page.madvise(_MADV_POPULATE_WRITE)},
        "A core dump includes the pool": {"MADV_DONTDUMP": lambda: page.madvise(mmap.MADV_DONTDUMP)},
        "A process that has closed all its descriptors may get an error for a new tensor": {
            "mremap with remap_file_pages": remap
        },
        "An asynchronous put raises when it has to wait for room": {
            "F_SETPIPE_SZ": lambda: fcntl.fcntl(os.pipe()[0], fcntl.F_SETPIPE_SZ, 2 * mmap.PAGESIZE)
        },
        "Only the pool's limit keeps the writer of a two-way Pipe from running far ahead": {
            "TIOCOUTQ": lambda: fcntl.ioctl(socket.socketpair()[0].detach(), termios.TIOCOUTQ, bytes(4))
        },
        "A worker outlives its killed parent for as long as one of its calls keeps the GIL": {
            "F_SETOWN with F_SETSIG": ask_for_a_signal
        },
        "Our DataLoader cannot start workers, and GPU tensors cannot be pooled": {"eventfd": lambda: os.eventfd(0)},
        "A queue's fileno() raises": {"epoll_create1": select.epoll},
        f"GPU tensors cannot be pooled with {folder.VARIABLE}": {"flock": lambda: fcntl.flock(fd, fcntl.LOCK_EX)},
    }


def _refusal(name: str, call: Callable[[], object]) -> str:
    try:
        call()
    except OSError as error:
        return f"{name} ({errno.errorcode.get(error.errno or 0, error.errno)})"
    return ""


def optional_calls() -> Finding:
    """What the trials leave open ends with the check's process."""
    if parent := folder.shared():
        fd, path = tempfile.mkstemp(dir=parent)
        os.unlink(path)
    else:
        fd = memfd.create("trial")
    os.ftruncate(fd, mmap.PAGESIZE)
    lost = {}
    for loss, calls in _losses(fd, mmap.mmap(fd, mmap.PAGESIZE)).items():
        if all(refusals := [_refusal(name, call) for name, call in calls.items()]):
            lost[loss] = f"{loss}, for lack of {' and '.join(refusals)}."
    if not lost:
        return Finding(Status.OK, "The kernel allows the system calls that the pool uses.")
    status = Status.FALLBACK if set(lost) == {_SLOWER} else Status.WARNING
    return Finding(status, " ".join(lost.values()), "If that matters, allow the calls, or use Linux 5.14 or later.")
