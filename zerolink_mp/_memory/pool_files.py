"""Pools whose files lie in ``ZEROLINK_DIR``, where programs that cannot see each other's /proc can open them.

A memfd could cross to another container only if some process were awake to hand it over. A file needs nobody. Each
process that has the pool locks a byte of it. The last to leave removes it (``pool/file.c``), and if that one was
killed, the next sweep does.
"""

import contextlib
import errno
import os

from .._base import file_locks
from .._base.extension import lib
from .._base.settings import format_size
from . import folder

PREFIX, LOCKER_SUFFIX = "pool-", ".locker"
# The records are written through a mapping, where a full file system would mean SIGBUS.
_LEAST_ROOM_BYTES = 12 << 20


def _name(pool_id: int) -> str:
    return f"{PREFIX}{pool_id:016x}"


def _open(directory: int, name: str, flags: int = 0) -> int:
    return os.open(name, flags | os.O_RDWR | os.O_NOFOLLOW | os.O_CLOEXEC, folder.FILE_MODE, dir_fd=directory)


def _open_and_keep(directory: int, pool_id: int, flags: int = 0) -> int | None:
    """None if the file or the folder is gone, or another process is removing it."""
    try:
        fd = _open(directory, _name(pool_id), flags)
    except FileNotFoundError:
        return None
    if file_locks.take(fd, lib.ZL_PRESENT_BYTE, 1, shared=True) and os.fstat(fd).st_nlink:
        return fd
    os.close(fd)
    return None


def room() -> tuple[int, int] | None:
    """The free and the total bytes of the shared folder's file system, if there is one and it has a limit."""
    if (parent := folder.shared()) is not None:
        with contextlib.suppress(OSError):
            if (found := os.statvfs(parent)).f_blocks:
                return found.f_bavail * found.f_frsize, found.f_blocks * found.f_frsize
    return None


def create(parent: str, pool_id: int) -> int:
    sweep()
    if (space := room()) is not None and space[0] < _LEAST_ROOM_BYTES:
        raise folder.unusable(parent, OSError(errno.ENOSPC, f"it has only {format_size(space[0])} free"))
    while True:
        directory = folder.find_or_make(parent)
        try:
            if (fd := _open_and_keep(directory, pool_id, os.O_CREAT)) is not None:
                return fd
        finally:
            os.close(directory)


def find(pool_id: int) -> int | None:
    if (parent := folder.shared()) is None or (directory := folder.find(parent)) is None:
        return None
    try:
        return _open_and_keep(directory, pool_id)
    finally:
        os.close(directory)


def _remove_if_unused(directory: int, name: str) -> None:
    try:
        fd = _open(directory, name.removesuffix(LOCKER_SUFFIX))
    except FileNotFoundError:
        os.unlink(name, dir_fd=directory)  # the socket of a locker that was killed
        return
    try:
        # Another sweep may have removed this file meanwhile, and its maker may have made a new one of that name.
        if file_locks.take(fd, 0, 0, shared=False) and os.fstat(fd).st_nlink:
            os.unlink(name, dir_fd=directory)
    finally:
        file_locks.release(fd, 0, 0)  # another thread may have forked, so closing may not be enough
        os.close(fd)


def sweep() -> None:
    """Removes the files of pools that no process has, which gives their memory back."""
    with contextlib.suppress(OSError):
        if (parent := folder.shared()) is None or (directory := folder.find(parent)) is None:
            return
        try:
            for name in os.listdir(directory):
                if name.startswith(PREFIX):
                    with contextlib.suppress(FileNotFoundError):
                        _remove_if_unused(directory, name)
        finally:
            os.close(directory)
        folder.remove_if_empty(parent)
