"""Reaching a pool through the shared folder, or a descriptor that a living member has. Only its own user gets in."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator

from .._base.errors import HandleError, LeaseExpiredError
from . import folder, pool_files

_POOL_LINK = rf"(?:/memfd:zerolink-|/(?s:.*){folder.PREFIX}[^/]+/{pool_files.PREFIX})([0-9a-f]+)(?: \(deleted\))?"
_suggestions: list[str] = []


def file_name(pool_id: int) -> str:
    return f"zerolink-{pool_id:016x}"


def _pool_id_in(link: str) -> int | None:
    found = re.fullmatch(_POOL_LINK, link) if "zerolink" in link else None
    return int(found[1], 16) if found else None


def descriptors() -> Iterator[tuple[str, str, str]]:
    """The pid, the /proc path and the link's target of each descriptor that this user's processes have open."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            fds = os.listdir(f"/proc/{pid}/fd") if os.stat(f"/proc/{pid}").st_uid == os.geteuid() else []
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            continue
        for fd in fds:
            try:
                link = os.readlink(path := f"/proc/{pid}/fd/{fd}")
            except OSError:
                continue
            yield pid, path, link


def open_descriptors() -> Iterator[tuple[int, str]]:
    """The pool id and the /proc path of each pool descriptor in this user's processes."""
    return ((pool_id, path) for _, path, link in descriptors() if (pool_id := _pool_id_in(link)) is not None)


def reopen(path: str, is_wanted: Callable[[str], bool], mode: int | None = None) -> int | None:
    """Opens the file behind another process's descriptor, given its /proc path.

    Returns None if the descriptor has been closed, `is_wanted` rejects the link's target, or the file's ``st_mode`` is
    not the given `mode`. Raises `PermissionError` if the file is another user's, even for root.
    """
    try:
        if not is_wanted(os.readlink(path)):
            return None
        # The other process may reuse the descriptor's number at any moment, for a folder, a socket or a device. So
        # take hold of the file without opening it, and look again.
        found = os.open(path, os.O_PATH | os.O_CLOEXEC)
    except (FileNotFoundError, ProcessLookupError):
        return None
    try:
        if not is_wanted(os.readlink(own_path := f"/proc/self/fd/{found}")):
            return None
        if (file := os.fstat(found)).st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        return os.open(own_path, os.O_RDWR | os.O_CLOEXEC) if mode in (None, file.st_mode) else None
    finally:
        os.close(found)


def open_at(path: str, pool_id: int) -> int | None:
    """A descriptor of our own for that pool, or None if `path` no longer leads to it."""
    return reopen(path, lambda link: _pool_id_in(link) == pool_id)


def find(pool_id: int) -> int | None:
    """A descriptor for that pool, from the shared folder or from whichever process has one."""
    if (fd := pool_files.find(pool_id)) is not None:
        return fd
    for found, path in open_descriptors():
        with contextlib.suppress(PermissionError):
            if found == pool_id and (fd := open_at(path, pool_id)) is not None:
                return fd
    return None


@contextlib.contextmanager
def suggestion(pid: int, fd: int) -> Iterator[None]:
    """Meanwhile `join` tries this descriptor too, before it searches all the user's processes."""
    _suggestions.append(path := f"/proc/{pid}/fd/{fd}")
    try:
        yield
    finally:
        _suggestions.remove(path)


def _is_ending(pid: int) -> bool:
    """From the moment that a dying process loses its memory, many kernels show its descriptors as root's."""
    try:
        with open(f"/proc/{pid}/statm", "rb") as sizes:
            return sizes.read(2) == b"0 "
    except OSError as error:
        return isinstance(error, FileNotFoundError | ProcessLookupError)


def join(pool_id: int, sender_pid: int, sender_fd: int) -> int:
    """A descriptor for the pool that a received handle names, from its sender or else from any other process."""
    if (fd := pool_files.find(pool_id)) is not None:
        return fd
    refusal = None
    for path in (*_suggestions, f"/proc/{sender_pid}/fd/{sender_fd}"):
        try:
            if (fd := open_at(path, pool_id)) is not None:
                return fd
            refusal = None
        except PermissionError as error:
            refusal = error
    if (fd := find(pool_id)) is not None:
        return fd
    between_containers = (
        f"Between containers, run them as one user, and set {folder.VARIABLE} in each to a folder that they share, "
        "before zerolink_mp is imported."
    )
    if refusal and not _is_ending(sender_pid):
        raise HandleError(
            f"cannot join the pool of pid {sender_pid}: permission denied. Only processes of the same user can share "
            "a pool. Run both sides as one user, or send the data by value, as a NumPy array or with torch.save(). "
            f"A process that has changed user must also call prctl(PR_SET_DUMPABLE, 1). {between_containers}"
        ) from refusal
    shared = f"do not have {folder.VARIABLE} set to this folder" if folder.shared() else "in another PID namespace"
    raise LeaseExpiredError(
        f"cannot find the pool of pid {sender_pid}: its processes have all ended, or run on another machine or "
        f"{shared}. Import zerolink_mp in a process that outlives the message, such as the parent. "
        f"{between_containers}"
    )
