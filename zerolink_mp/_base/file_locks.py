"""Locks on bytes of a file, which belong to an open file description.

Such a lock passes to a forked child with the descriptor, and ends when the last copy is closed, however that happens.
It names no process, so it means the same in every PID namespace. A length of 0 stands for all bytes from the start on.
"""

import contextlib
import os
import struct

with contextlib.suppress(ImportError):  # on Windows, where this module must still import
    import fcntl

_FLOCK = struct.Struct("hhqqi4x")
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # a Python that was built against an old C library lacks the names


def take(fd: int, start: int, length: int, *, shared: bool) -> bool:
    """False if another description has a lock in the way."""
    request = _FLOCK.pack(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
    try:
        fcntl.fcntl(fd, _F_OFD_SETLK, request)
    except BlockingIOError:
        return False
    return True


def release(fd: int, start: int, length: int) -> None:
    fcntl.fcntl(fd, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, start, length, 0))


def find(fd: int, start: int, length: int) -> int | None:
    """Where one of the locks begins that other descriptions have on those bytes."""
    answer = fcntl.fcntl(fd, _F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0))
    kind, _, begins, _, _ = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else int(begins)


def above_standard_streams(fd: int) -> int:
    """If a standard stream was closed, output that is meant for it would land in the file that has its number."""
    if fd > 2:
        return fd
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(fd)
