"""The record of one publication: a small anonymous file that its publisher keeps open, and others find in /proc.

So a name needs no server and no place in a shared namespace, which another user could take first. It ends with its
publisher however that ends, and can be read while the publisher is busy or stopped. Who may read it is the kernel's
decision, and a reader believes only a file that its own user owns.

The first byte is the state, and JSON follows. A record is standing while it is in force, and ended once it has been
withdrawn or replaced. The state is written last, and nothing else ever changes.
"""

import contextlib
import hashlib
import json
import os
import stat
from typing import NamedTuple

from .._base import memfd
from . import discovery

_LINK_PREFIX = "/memfd:"
_FILE_PREFIX = "zerolink-name-"
_STANDING, _ENDED = b"S", b"E"


class Record(NamedTuple):
    stamp: tuple[int, int]
    """Nanoseconds on the machine's monotonic clock, and the publisher's pid. The highest is the newest."""
    name: str
    scope: bytes
    """The handle of the snapshot's scope."""
    ticket: bytes
    """Another handle of that scope, with the ticket that keeps the snapshot. Claiming it ends the ticket."""
    manifest: bytes


class Found(NamedTuple):
    record: Record
    standing: bool
    path: str


def _encode(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _file_prefix(name: str | None) -> str:
    return _FILE_PREFIX if name is None else f"{_FILE_PREFIX}{hashlib.sha256(_encode(name)).hexdigest()}-"


def _move_past_streams(fd: int) -> int:
    import fcntl  # not on Windows, where this module must still import

    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(fd)
    return moved


def create(record: Record) -> int:
    """Writes a standing record and returns its descriptor. The record can be found until that is closed."""
    fields = [_encode(record.name), record.scope, record.ticket, record.manifest]
    # The pid is in the file's name so that a search can ignore copies of the descriptor in other processes.
    fd = memfd.create(_file_prefix(record.name) + os.readlink("/proc/self"))
    try:
        if fd <= 2:  # a standard stream was closed, and output meant for it would land in the record
            fd = _move_past_streams(fd)
        os.fchmod(fd, 0o600)
        with open(fd, "wb", closefd=False) as file:
            file.write(b"\0" + json.dumps([record.stamp, *(field.hex() for field in fields)]).encode())
        os.pwrite(fd, _STANDING, 0)
    except BaseException:
        os.close(fd)
        raise
    return fd


def end(fd: int) -> None:
    os.pwrite(fd, _ENDED, 0)


def is_standing(fd: int) -> bool:
    return os.pread(fd, 1, 0) == _STANDING


def _links(name: str | None) -> list[tuple[str, str]]:
    """The path and the target of each descriptor that looks like a record, in this user's processes."""
    prefix = _LINK_PREFIX + _file_prefix(name)
    return [
        (path, target)
        for pid, path, target in discovery.descriptors()
        if target.startswith(prefix) and target.endswith(f"-{pid} (deleted)")
    ]


def _open(path: str, prefix: str) -> int | None:
    """A descriptor of our own, or None unless `path` still leads to a record that this user owns."""
    with contextlib.suppress(PermissionError):
        return discovery.reopen(path, lambda link: link.startswith(prefix), stat.S_IFREG | 0o600)
    return None


def _read(fd: int, path: str) -> Found | None:
    if (state := os.pread(fd, 1, 0)) in (_STANDING, _ENDED):
        with contextlib.suppress(ValueError, TypeError):
            (time_ns, pid), *fields = json.loads(os.pread(fd, os.fstat(fd).st_size, 1))
            name, scope, ticket, manifest = map(bytes.fromhex, fields)
            record = Record((int(time_ns), int(pid)), name.decode(errors="surrogatepass"), scope, ticket, manifest)
            return Found(record, state == _STANDING, path)
    return None


def search(name: str | None) -> list[Found]:
    """The records of one name or of all, oldest first.

    None is read until the slow walk of /proc is over, so that their states are as recent as possible.
    """
    results = []
    for path, target in _links(name):
        if (fd := _open(path, target)) is not None:
            try:
                results.append(_read(fd, path))
            finally:
                os.close(fd)
    return sorted(filter(None, results))


def end_found(found: Found) -> None:
    """Ends a record, whichever process published it, unless its path now leads to another record."""
    if (fd := _open(found.path, _LINK_PREFIX + _file_prefix(found.record.name))) is not None:
        try:
            if _read(fd, found.path) == found:
                end(fd)
        finally:
            os.close(fd)
