"""Which snapshot a name stands for, over all the processes of this user.

Each publication has a record (see `name_files`), which is standing until it is ended. The newest standing record of a
name wins. A publisher first creates its own record and then ends all but the newest. So if two publish at once, at
least one sees the other, and the name always has a standing record.

A search of /proc is not atomic. It could pass a descriptor number just before the new record appears there, and then
find the old record ended. So a process keeps one descriptor number for each name, and replaces the record on it in one
step, with dup2. It keeps the number even after another publisher has ended its record. If two searches in a row then
find the same ended records, no record was standing between them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from typing import NamedTuple

from .._base import forks
from .._base.errors import HandleError, LeaseExpiredError, PoolExhaustedError
from .._base.extension import lib, native
from . import name_files
from .name_files import Record


class Snapshot(NamedTuple):
    """What a name stands for."""

    scope: native.Lease
    """Owns a ticket on each block of the published object."""
    manifest: bytes
    """The handle of the block that says how to rebuild the object from the other blocks."""


@dataclasses.dataclass
class _Entry:
    record: Record
    anchor: native.Lease
    """A scope that owns the record's ticket, so that the snapshot does not outlast this process."""
    fd: int
    file: os.stat_result

    def is_open(self) -> bool:
        """False if the program has closed the descriptor, whose number may now be another file's."""
        try:
            return os.path.samestat(os.fstat(self.fd), self.file)
        except OSError:
            return False


_entries: dict[str, _Entry] = {}
_lock = threading.RLock()


def bind(name: str, snapshot: Snapshot) -> Record:
    """Makes `name` stand for `snapshot`, in place of whatever it stood for."""
    anchor = native.allocate(0, lib.ZL_SCOPE)
    handles = snapshot.scope.name(b""), snapshot.scope.offer(b"", anchor), snapshot.manifest
    with _lock:
        record = Record((time.monotonic_ns(), os.getpid()), name, *handles)
        is_first = name not in _entries
        _install(record, anchor)
    try:
        _end_all_but_newest(name)
    except BaseException:
        # The caller gets no record to unbind, so withdraw the name here. But if this record has replaced an earlier
        # one of this process, keep it: readers would otherwise be left with no version.
        if is_first:
            unbind(record)
        raise
    return record


def _install(record: Record, anchor: native.Lease) -> None:
    old = _entries.get(record.name)
    place = old.fd if old is not None and old.is_open() else None
    fd, kept = name_files.create(record), False
    try:
        # Python runs signal handlers after calls. There is no call between this assignment and the dup2, so Ctrl-C
        # cannot come between them.
        _entries[record.name] = _Entry(record, anchor, fd if place is None else place, os.fstat(fd))
        kept = place is None
        if place is not None:
            # The old record need not be ended: only a reader that opened it while it stood can still reach it.
            os.dup2(fd, place, inheritable=False)
    finally:
        if not kept:
            os.close(fd)
    if old is not None:
        native.retire(old.record.ticket)


def _end_all_but_newest(name: str) -> None:
    found = name_files.search(name)
    rivals = [other for other in found if other.standing and other.record.stamp < found[-1].record.stamp]
    for rival in rivals:
        name_files.end_found(rival)
        # Claiming the ticket ends it, which lets the old snapshot be freed. If its pool is out of reach, that waits
        # until its publisher closes the publication or ends.
        with contextlib.suppress(HandleError, PoolExhaustedError, OSError):
            native.claim(rival.record.ticket, lib.ZL_SCOPE)
    if rivals:
        lib.zl_close_idle_pools()


def unbind(record: Record) -> None:
    """Withdraws the record. Does nothing if this process did not bind it, or has bound the name again."""
    with _lock:
        if (entry := _entries.get(record.name)) is None or entry.record != record:
            return
        if not entry.is_open():
            del _entries[record.name]
        elif name_files.is_standing(entry.fd):
            name_files.end(entry.fd)  # an interrupted search may have left another descriptor on it
            del _entries[record.name]
            os.close(entry.fd)
        native.retire(record.ticket)


def look_up(name: str) -> Snapshot | None:
    previous = None
    while (found := name_files.search(name)) != previous:
        previous = found
        if standing := [each.record for each in found if each.standing]:
            with contextlib.suppress(LeaseExpiredError):  # replaced or closed a moment ago
                return Snapshot(native.claim(standing[-1].scope, lib.ZL_SCOPE), standing[-1].manifest)
    return None


def known() -> list[str]:
    return sorted({found.record.name for found in name_files.search(None) if found.standing})


@forks.in_child
def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    while _entries:
        if (entry := _entries.popitem()[1]).is_open():
            os.close(entry.fd)
