"""Making the kernel refuse system calls, to this thread and to all that it starts, for good."""

import ctypes
import errno
import os
import struct

# Each call's number on x86-64 and on aarch64.
_NUMBERS = {
    "epoll_create1": (291, 20),
    "eventfd2": (290, 19),
    "fallocate": (285, 47),
    "fcntl": (72, 25),
    "flock": (73, 32),
    "fstatfs": (138, 44),
    "ioctl": (16, 29),
    "madvise": (28, 233),
    "memfd_create": (319, 279),
    "mknodat": (259, 33),
    "mremap": (25, 216),
    "remap_file_pages": (216, 234),
    "sched_yield": (24, 124),
    "set_robust_list": (273, 99),
    "statfs": (137, 43),
}
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
IS_SUPPORTED = os.uname().machine in _MACHINES

# A call, the index of an argument and its value, or else None to refuse the whole call, and the error.
RULES = {
    "MADV_DONTNEED": ("madvise", (2, 4), errno.EPERM),
    "MADV_REMOVE": ("madvise", (2, 9), errno.ENOSYS),
    "MADV_DONTFORK": ("madvise", (2, 10), errno.EINVAL),
    "MADV_DOFORK": ("madvise", (2, 11), errno.EINVAL),
    "MADV_HUGEPAGE": ("madvise", (2, 14), errno.EINVAL),
    "MADV_DONTDUMP": ("madvise", (2, 16), errno.EINVAL),
    "MADV_POPULATE_READ": ("madvise", (2, 22), errno.EINVAL),
    "MADV_POPULATE_WRITE": ("madvise", (2, 23), errno.EINVAL),
    "MADV_COLLAPSE": ("madvise", (2, 25), errno.EINVAL),
    "FALLOC_FL_PUNCH_HOLE": ("fallocate", (1, 3), errno.EOPNOTSUPP),
    "F_SETOWN": ("fcntl", (1, 8), errno.EINVAL),
    "F_SETSIG": ("fcntl", (1, 10), errno.EINVAL),
    "F_OFD_GETLK": ("fcntl", (1, 36), errno.EINVAL),
    "F_OFD_SETLK": ("fcntl", (1, 37), errno.EINVAL),
    "F_SETPIPE_SZ": ("fcntl", (1, 1031), errno.EPERM),
    "TIOCOUTQ": ("ioctl", (1, 0x5411), errno.ENOTTY),
    "FIONREAD": ("ioctl", (1, 0x541B), errno.ENOTTY),
    "epoll_create1": ("epoll_create1", None, errno.ENOSYS),
    "eventfd": ("eventfd2", None, errno.ENOSYS),
    "fallocate": ("fallocate", None, errno.EPERM),
    "flock": ("flock", None, errno.ENOSYS),
    "fstatfs": ("fstatfs", None, errno.ENOSYS),
    "memfd_create": ("memfd_create", None, errno.ENOSYS),
    "mknodat": ("mknodat", None, errno.EPERM),
    "mremap": ("mremap", None, errno.ENOSYS),
    "remap_file_pages": ("remap_file_pages", None, errno.ENOSYS),
    "sched_yield": ("sched_yield", None, errno.ENOSYS),
    "set_robust_list": ("set_robust_list", None, errno.ENOSYS),
    "statfs": ("statfs", None, errno.ENOSYS),
}

_LOAD, _SKIP_UNLESS_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2


def _instruction(code, operand, skip=0):
    return struct.pack("HBBI", code, 0, skip, operand)


def _program(call, argument, error):
    """Fails the call if all of some words of its description have the wanted values."""
    column, architecture = _MACHINES[os.uname().machine]
    words = [(_ARCHITECTURE_AT, architecture), (_NUMBER_AT, _NUMBERS[call][column])]
    if argument:
        words.append((_ARGUMENTS_AT + 8 * argument[0], argument[1]))
    program = [_instruction(_RETURN, _FAIL | error), _instruction(_RETURN, _ALLOW)]
    for offset, value in words:
        program[:0] = _instruction(_LOAD, offset), _instruction(_SKIP_UNLESS_EQUAL, value, len(program) - 1)
    return program


def refuse(*names):
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    for name in names:
        program = _program(*RULES[name])
        code = ctypes.create_string_buffer(b"".join(program))
        header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
        if prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(
            _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header), 0, 0
        ):
            raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")
