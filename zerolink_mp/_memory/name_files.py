"""The files of the registry. Each name is one file in the user's folder, called after its kind and a hash.

A name *stands* while some process has a `Stake` in it: a shared lock on the file, which the kernel ends with its
process. A file without one is litter, which anybody may remove. So a name needs no server, a kill blocks nothing, and a
reader waits for nobody.

A file's contents never change: a new record is written beside it and renamed over it. To replace a file, remove it or
take a stake in it, a process must have its *guard*, an exclusive lock on the first byte, and see that it is still in
place. Names that have no file yet get an empty one for that.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import random
import struct
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import parent_process, util
from typing import NamedTuple, TypeVar

from .._base import file_locks, forks
from .._base.errors import HandleError
from .._base.log import logger
from . import folder

_Result = TypeVar("_Result")

_PREFIX, _DRAFT, _BELL = "name-", ".draft", ".bell"
_LENGTHS = struct.Struct("<5Q")
_GUARD_BYTE, _FIRST_STAKE_BYTE = 0, 1
_FD_LIMIT = 1 << 31
_LOG_AFTER_SECONDS = 10
# A sweep stops after this many standing names, so that it is quick however many there are.
_MOST_STANDING_IN_SWEEP = 64


class Record(NamedTuple):
    realm: str
    """Which programs can use the name: see `own_realm`."""
    kind: str
    name: str
    handle: bytes
    payload: bytes


class Found(NamedTuple):
    record: Record
    pid: int
    fd: int
    """A process that took a stake, and its descriptor of the pool. It may have ended, or be in another container."""


def own_realm() -> str:
    """Without ``ZEROLINK_DIR`` pools are found through /proc, so each PID namespace has its own set of names."""
    return "" if folder.shared() else _pid_namespace()


@functools.cache
def _pid_namespace() -> str:
    return os.readlink("/proc/self/ns/pid")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


@functools.lru_cache
def file_name(realm: str, kind: str, name: str) -> str:
    return f"{_PREFIX}{kind}-" + hashlib.sha256(_encode(f"{realm}\0{name}")).hexdigest()


def _pack(record: Record) -> bytes:
    fields = [_encode(record.realm), _encode(record.kind), _encode(record.name), record.handle, record.payload]
    return _LENGTHS.pack(*map(len, fields)) + b"".join(fields)


def _unpack(data: bytes) -> Record:
    end = _LENGTHS.size
    with contextlib.suppress(struct.error, UnicodeError):
        realm, kind, name, handle, payload = [data[end : (end := end + size)] for size in _LENGTHS.unpack_from(data)]
        if end == len(data):
            return Record(realm.decode(), kind.decode(), name.decode(errors="surrogatepass"), handle, payload)
    raise HandleError("a name's file is damaged, or comes from another release. End the programs that have the name.")


def _open(directory: int, file: str, flags: int) -> int:
    return os.open(file, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC, folder.FILE_MODE, dir_fd=directory)


def _is_in_place(directory: int, file: str, opened: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(file, dir_fd=directory, follow_symlinks=False), opened)
    except FileNotFoundError:
        return False


def _found_in(fd: int) -> Found | None:
    if (byte := file_locks.find(fd, _FIRST_STAKE_BYTE, 0)) is None or (opened := os.fstat(fd)).st_uid != os.geteuid():
        return None
    return Found(_unpack(os.pread(fd, opened.st_size, 0)), *divmod(byte - _FIRST_STAKE_BYTE, _FD_LIMIT))


def _read(parent: str, directory: int, file: str) -> Found | None:
    """Also removes the file if it is litter."""
    while True:
        try:
            fd = _open(directory, file, os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            if (found := _found_in(fd)) is not None:
                return found
            if _is_in_place(directory, file, os.fstat(fd)):  # otherwise it was replaced a moment ago
                break
        finally:
            os.close(fd)
    _remove_if_litter(parent, file)
    return None


def read(kind: str, name: str, parent: str | None = None) -> Found | None:
    """What a name stands for."""
    if (directory := folder.find(parent := parent or folder.parent())) is None:
        return None
    try:
        return _read(parent, directory, file_name(own_realm(), kind, name))
    finally:
        os.close(directory)


def _shuffled(files: list[str]) -> list[str]:
    random.Random().shuffle(files)  # not with the program's own generator
    return files


def records(parent: str, kind: str = "", *, shuffled: bool = False) -> Iterator[Record]:
    """The standing names of every realm, and of one kind or all. It removes the litter that it meets."""
    if (directory := folder.find(parent)) is None:
        return
    try:
        with os.scandir(directory) as entries:
            files = (each.name for each in entries if each.name.startswith(_PREFIX + kind) and "." not in each.name)
            for file in _shuffled(list(files)) if shuffled else files:
                with contextlib.suppress(HandleError):
                    if (found := _read(parent, directory, file)) is not None:
                        yield found.record
    finally:
        os.close(directory)


def _sweep(parent: str) -> None:
    with contextlib.suppress(OSError):
        for _ in zip(range(_MOST_STANDING_IN_SWEEP), records(parent, shuffled=True), strict=False):
            pass


# The files that are open for their guards: the name of each, and the thread that has its guard, if one does.
_guards: dict[io.FileIO, tuple[str, int] | None] = {}


def _has_stake(fd: int) -> bool:
    return file_locks.find(fd, _FIRST_STAKE_BYTE, 0) is not None


def _take_guard(opened: io.FileIO) -> bool:
    return file_locks.take(opened.fileno(), _GUARD_BYTE, 1, shared=False)


def _wait_for_guard(opened: io.FileIO, file: str) -> None:
    log_at = time.monotonic() + _LOG_AFTER_SECONDS
    pause = 1e-5
    while not _take_guard(opened):
        if any(use == (file, threading.get_ident()) and not other.closed for other, use in _guards.copy().items()):
            return  # this is a signal handler, and the code that it has interrupted has the guard
        if time.monotonic() > log_at:
            log_at = float("inf")
            logger.warning("waiting for a name that a stopped process was changing. Let it continue, or kill it.")
        time.sleep(pause := min(2 * pause, 0.02))


def _guarded(parent: str, file: str, action: Callable[[int, int], _Result], *, insist: bool) -> _Result | None:
    """Calls `action` with the folder and the file, under the guard.

    Without `insist` it neither waits nor creates, and leaves a standing name's guard alone. Of two processes that close
    the last stakes together, one could otherwise still see the other's stake, and keep the guard from it.
    """
    while (directory := (folder.find_or_make if insist else folder.find)(parent)) is not None:
        try:
            # A file object, because Ctrl-C cannot come between the end of its `with` and its closing.
            with io.FileIO(_open(directory, file, os.O_RDWR | os.O_CREAT * insist), "r+") as opened:
                try:
                    _guards[opened] = None
                    if insist:
                        _wait_for_guard(opened, file)
                    elif _has_stake(opened.fileno()) or not _take_guard(opened):
                        return None
                    _guards[opened] = file, threading.get_ident()
                    if _is_in_place(directory, file, os.fstat(opened.fileno())):
                        return action(directory, opened.fileno())
                finally:
                    _guards.pop(opened, None)
                    if not opened.closed:  # another thread may have forked, so closing may not be enough
                        file_locks.release(opened.fileno(), _GUARD_BYTE, 1)
        except FileNotFoundError:
            if not insist:
                return None
        finally:
            os.close(directory)
    return None


def _unlink(directory: int, *files: str) -> None:
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(file, dir_fd=directory)


def _remove_if_litter(parent: str, file: str) -> None:
    def remove(directory: int, fd: int) -> None:
        if not _has_stake(fd):
            _unlink(directory, file + _DRAFT, file + _BELL, file)

    with contextlib.suppress(OSError):
        _guarded(parent, file, remove, insist=False)
        folder.remove_if_empty(parent)


class Stake:
    """Keeps a name standing, from `put` or `join` until it is closed, here and in every forked child."""

    fd = -1

    def __init__(self, parent: str, file: str) -> None:
        self.parent, self.file = parent, file
        if parent not in _parents:
            _parents.add(parent)
            _sweep(parent)

    @classmethod
    def for_name(cls, kind: str, name: str) -> Stake:
        return cls(folder.parent(), file_name(own_realm(), kind, name))

    def adopt(self, fd: int) -> None:
        self._opened, self.fd = os.fstat(fd), fd
        _stakes.add(self)

    def _take(self, fd: int, pool_fd: int) -> None:
        """Any byte would do, so the choice of one tells readers where the pool can be found."""
        self.forget()
        self.adopt(file_locks.above_standard_streams(fd))
        file_locks.take(self.fd, _FIRST_STAKE_BYTE + os.getpid() * _FD_LIMIT + max(pool_fd, 0), 1, shared=True)

    def put(self, record: Record, pool_fd: int, *, replace: bool) -> Record | None:
        """Makes the name stand for `record`, unless it stands and is not to be replaced. Returns what it stood for."""

        def write(directory: int, fd: int) -> Record | None:
            if (old := _found_in(fd)) is None or replace:
                _unlink(directory, self.file + _DRAFT, self.file + _BELL)
                self._take(_open(directory, self.file + _DRAFT, os.O_RDWR | os.O_CREAT | os.O_EXCL), pool_fd)
                with contextlib.suppress(OSError):  # it only keeps ext4 from writing the file to disk at the rename
                    os.posix_fallocate(self.fd, 0, len(data))
                with open(self.fd, "wb", closefd=False) as draft:
                    draft.write(data)
                os.rename(self.file + _DRAFT, self.file, src_dir_fd=directory, dst_dir_fd=directory)
            return None if old is None else old.record

        data = _pack(record)
        return _guarded(self.parent, self.file, write, insist=True)

    def join(self, record: Record, pool_fd: int) -> bool:
        """False if the name no longer stands for `record`."""

        def take(directory: int, fd: int) -> bool:
            if (found := _found_in(fd)) is None or found.record != record:
                return False
            self._take(_open(directory, self.file, os.O_RDONLY), pool_fd)
            return True

        return bool(_guarded(self.parent, self.file, take, insist=True))

    def _is_open(self) -> bool:
        """False too if the program has closed the descriptor, whose number may now be another file's."""
        try:
            return self.fd >= 0 and os.path.samestat(os.fstat(self.fd), self._opened)
        except OSError:
            return False

    def is_current(self) -> bool:
        """Whether the name still stands for the record in which this is a stake."""
        if not self._is_open() or (directory := folder.find(self.parent)) is None:
            return False
        try:
            return _is_in_place(directory, self.file, self._opened)
        finally:
            os.close(directory)

    def open_bell(self) -> tuple[int, int]:
        """New read and write ends of a FIFO that is removed with the name."""
        with contextlib.ExitStack() as cleanup:
            if not self._is_open() or (directory := folder.find(self.parent)) is None:
                raise OSError(f"this name has been closed, or its files in {self.parent!r} have been removed")
            cleanup.callback(os.close, directory)
            with contextlib.suppress(FileExistsError):
                os.mkfifo(self.file + _BELL, folder.FILE_MODE, dir_fd=directory)
            bell = _open(directory, self.file + _BELL, os.O_RDONLY)
            try:
                return bell, _open(directory, self.file + _BELL, os.O_WRONLY)
            except BaseException:
                os.close(bell)
                raise

    def forget(self) -> None:
        """As `close`, but leaves any litter."""
        if self._is_open():
            fd, self.fd = self.fd, -1
            os.close(fd)
        self.fd = -1
        _stakes.discard(self)

    def close(self) -> None:
        if self.fd >= 0:
            self.forget()
            _remove_if_litter(self.parent, self.file)

    def withdraw(self) -> None:
        """As `close`, but for all the processes that have a copy of this stake."""
        if self._is_open():
            file_locks.release(self.fd, _FIRST_STAKE_BYTE, 0)
        self.close()


_stakes: set[Stake] = set()
_parents: set[str] = set()


def _working_threads() -> list[threading.Thread]:
    ending = threading.main_thread(), threading.current_thread()
    return [each for each in threading.enumerate() if each.is_alive() and not each.daemon and each not in ending]


def _leave() -> None:
    for stake in list(_stakes):
        stake.close()
    for parent in tuple(_parents):
        _sweep(parent)


def _leave_after_threads() -> None:
    while threads := _working_threads():
        threads[0].join()
    _leave()


def _finalize() -> None:
    """In some Pythons a child of `multiprocessing` gets here before it has waited for its threads."""
    if parent_process() is not None and threading.main_thread().is_alive() and _working_threads():
        threading.Thread(target=_leave_after_threads, name="zerolink-names", daemon=False).start()
    else:
        _leave()


def _leave_at_exit(_: object = None) -> None:
    """A child of `multiprocessing` runs no atexit handlers, but it does run these, once its own children have ended."""
    util.Finalize(None, _finalize, exitpriority=-1000)


@forks.in_child
def _after_fork() -> None:
    _pid_namespace.cache_clear()
    while _guards:
        _guards.popitem()[0].close()
    _leave_at_exit()


_leave_at_exit()
util.register_after_fork(_leave, _leave_at_exit)  # such a child starts by dropping all that were registered
