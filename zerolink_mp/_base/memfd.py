"""Anonymous files in memory."""

import ctypes
import errno
import os

_MFD_CLOEXEC = 1


def create(name: str) -> int:
    """A Python that was built against an old C library, as conda-forge's is, lacks ``os.memfd_create``."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, _MFD_CLOEXEC)
    if (call := getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)) is None:
        raise OSError(errno.ENOSYS, "the C library has no memfd_create, which came with glibc 2.27")
    fd: int = call(os.fsencode(name), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
