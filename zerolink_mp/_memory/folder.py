"""The folder in which one user's programs meet. It lies in ``ZEROLINK_DIR`` or in /tmp, and lasts while it has files.

Its parent is open to all, so another user could take any path that we fix in advance. Therefore the folder is known by
its owner and its mode, and if its usual path is taken it gets a random one, which the others find by listing the
parent.

There must never be two. So whoever makes one then lists the parent and removes its rivals, or gives way to one that
already has files. Of two makers at least one sees the other. Only then does the folder get the sticky bit, which says
that it may be used.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Generator

VARIABLE = "ZEROLINK_DIR"
# Not TMPDIR or XDG_RUNTIME_DIR, which differ between the programs of one user.
_USUAL_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")
PREFIX = "zerolink-user-"
FILE_MODE = stat.S_ISVTX | 0o600  # programs that clear old files out of /tmp spare those with the sticky bit
_READY = stat.S_ISVTX | 0o700

_last_seen: dict[str, str] = {}


def shared() -> str | None:
    """The value of ``ZEROLINK_DIR``, if that is set. It is made absolute, for children and after a chdir()."""
    if (value := os.environ.get(VARIABLE)) and not os.path.isabs(value):
        value = os.environ[VARIABLE] = os.path.abspath(os.path.expanduser(value))
    return value or None


def parent() -> str:
    if (path := shared()) is not None:
        return path
    for path in _USUAL_PARENTS:
        if os.access(path, os.R_OK | os.W_OK):
            return path
    return _USUAL_PARENTS[0]


def _namespaces_of(pid: str) -> tuple[str, str]:
    return os.readlink(f"/proc/{pid}/ns/pid"), os.readlink(f"/proc/{pid}/ns/mnt")


def parents_elsewhere() -> Generator[str, None, None]:
    """The usual parents as this user's processes in other mount namespaces see them, such as a service's private /tmp.

    There are none with ``ZEROLINK_DIR``. Each path is valid until the next is asked for.
    """
    if shared() is not None:
        return
    seen = {own := _namespaces_of("thread-self")}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.stat(f"/proc/{pid}").st_uid != os.geteuid():
                continue
            if (theirs := _namespaces_of(pid)) in seen or theirs[0] != own[0]:
                continue
            # Through a descriptor, since this process may end while another in its namespace has the name.
            root = os.open(f"/proc/{pid}/root", os.O_PATH | os.O_CLOEXEC)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            continue
        try:
            seen.add(theirs)
            yield from (f"/proc/self/fd/{root}{path}" for path in _USUAL_PARENTS)
        finally:
            os.close(root)


def _usual_path(parent: str) -> str:
    return f"{parent.rstrip('/')}/{PREFIX}{os.geteuid()}"


def _open_if_ours(path: str, must_be_ready: bool) -> int | None:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES):
            return None
        raise
    found = os.fstat(fd)
    if found.st_uid == os.geteuid() and (not must_be_ready or found.st_mode & 0o1777 == _READY):
        return fd
    os.close(fd)
    return None


def _candidates(parent: str) -> list[str]:
    """Whatever number is in their names: one user can have another number in each container."""
    paths = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        for path in [os.path.join(parent, name) for name in os.listdir(parent) if name.startswith(PREFIX)]:
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISDIR((found := os.lstat(path)).st_mode) and found.st_uid == os.geteuid():
                    paths.append(path)
    return paths


def find(parent: str) -> int | None:
    """A descriptor of the folder, or None if there is none. Use its files only through that, never by path."""
    if (fd := _open_if_ours(_last_seen.get(parent) or _usual_path(parent), True)) is not None:
        return fd
    for path in _candidates(parent):
        if (fd := _open_if_ours(path, True)) is not None:
            _last_seen[parent] = path
            return fd
    return None


def _remove(path: str) -> bool:
    """False if it has files."""
    try:
        os.rmdir(path)
    except OSError as error:
        return error.errno == errno.ENOENT
    return True


def _is_ready(path: str) -> bool:
    if (fd := _open_if_ours(path, True)) is not None:
        os.close(fd)
    return fd is not None


def _try_to_make(parent: str) -> None:
    os.scandir(parent).close()  # where rivals cannot be seen, each try would make one more folder
    try:
        os.mkdir(path := _usual_path(parent), 0o700)
    except FileExistsError:
        os.mkdir(path := f"{_usual_path(parent)}-{os.urandom(8).hex()}", 0o700)
    if (fd := _open_if_ours(path, False)) is None:
        with contextlib.suppress(FileNotFoundError):  # a rival may have removed it, and another made it again
            if os.lstat(path).st_uid != os.geteuid() and _remove(path):
                raise PermissionError(errno.EPERM, "its file system gives new files to another user")
        return
    try:
        # A rival that has files and is not ready was not made by this code, or its mode has been changed since.
        if all(other == path or _remove(other) or not _is_ready(other) for other in _candidates(parent)):
            os.fchmod(fd, _READY)
            if os.fstat(fd).st_mode & 0o1777 != _READY:
                _remove(path)
                raise PermissionError(errno.EPERM, "its file system does not keep a folder's mode")
        else:
            _remove(path)
    finally:
        os.close(fd)


def find_or_make(parent: str) -> int:
    """As `find`. Until the folder has a file anyone may remove it, and making one then raises `FileNotFoundError`."""
    while (fd := find(parent)) is None:
        try:
            _try_to_make(parent)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            raise unusable(parent, error) from None
    return fd


def unusable(parent: str, error: OSError) -> OSError:
    remedy = f"Set {VARIABLE} to a folder that this user can list and write to, the same one for all the programs."
    return OSError(error.errno, f"zerolink_mp cannot keep its files in {parent!r}: {error.strerror}. {remedy}")


def remove_if_empty(parent: str) -> None:
    _remove(_last_seen.get(parent) or _usual_path(parent))
