"""Which snapshot a published name stands for.

Unlike the registry's other names, this kind belongs to one process, its publisher, and any other may replace it.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import NamedTuple

from .._base import forks
from .._base.errors import HandleError, LeaseExpiredError, PoolExhaustedError
from .._base.extension import lib, native
from . import folder, name_files
from .name_files import Record, Stake

_KIND = "published"


class Snapshot(NamedTuple):
    """What a name stands for."""

    scope: native.Lease
    """Owns a ticket on each block of the published object."""
    manifest: bytes
    """The handle of the block that says how to rebuild the object from the other blocks."""


class _Version(NamedTuple):
    record: Record
    stake: Stake
    anchor: native.Lease
    """A scope that owns the ticket which keeps the snapshot, so that the snapshot does not outlast this process."""


# A name has more than one version only while it is being replaced, or if that was interrupted.
_versions: dict[str, list[_Version]] = {}
_lock = threading.RLock()


def _ticket_and_manifest(record: Record) -> tuple[bytes, bytes]:
    """The payload is two handles. The first is the scope's with its ticket, and claiming it ends the ticket."""
    return record.payload[: len(record.handle)], record.payload[len(record.handle) :]


def bind(name: str, snapshot: Snapshot) -> Record:
    """Makes `name` stand for `snapshot`, in place of whatever it stood for."""
    anchor = native.allocate(0, lib.ZL_SCOPE)
    payload = snapshot.scope.offer(b"", anchor) + snapshot.manifest
    record = Record(name_files.own_realm(), _KIND, name, snapshot.scope.name(b""), payload)
    version = _Version(record, Stake.for_name(_KIND, name), anchor)
    with _lock:
        earlier = _versions.get(name, [])
        try:
            _versions[name] = [*earlier, version]
            replaced = version.stake.put(record, -1, replace=True)
        except BaseException:
            # The caller gets no record to unbind, so withdraw the name here. But if this version has replaced an
            # earlier one of this process, keep it: readers would otherwise be left with none.
            _withdraw(name, [each for each in (*earlier, version) if not (earlier and each.stake.is_current())])
            raise
        _withdraw(name, earlier)
    if replaced is not None and all(replaced != each.record for each in earlier):
        # If the other publisher's pool is out of reach, its snapshot lasts until it closes the publication or ends.
        with contextlib.suppress(HandleError, PoolExhaustedError, OSError):
            native.claim(_ticket_and_manifest(replaced)[0], lib.ZL_SCOPE)
        lib.zl_close_idle_pools()
    return record


def _withdraw(name: str, versions: list[_Version]) -> None:
    for version in versions:
        version.stake.withdraw()
        native.retire(_ticket_and_manifest(version.record)[0])
    if left := [each for each in _versions.get(name, []) if each not in versions]:
        _versions[name] = left
    else:
        _versions.pop(name, None)


def unbind(record: Record) -> None:
    """Withdraws the record. Does nothing if this process did not bind it, or has bound the name again."""
    with _lock:
        _withdraw(record.name, [each for each in _versions.get(record.name, []) if each.record == record])


def look_up(name: str, parent: str | None = None) -> Snapshot | None:
    previous = None
    while (found := name_files.read(_KIND, name, parent)) is not None and found.record != previous:
        previous = found.record
        with contextlib.suppress(LeaseExpiredError):  # replaced or closed a moment ago
            return Snapshot(native.claim(previous.handle, lib.ZL_SCOPE), _ticket_and_manifest(previous)[1])
    return None


def look_elsewhere(name: str) -> Snapshot | None:
    """Finds a publisher that has another /tmp. This looks at every process, so it is for when `look_up` has missed."""
    with contextlib.closing(folder.parents_elsewhere()) as parents:
        for parent in parents:
            with contextlib.suppress(OSError):  # another program's broken mount is no fault of the caller's
                if (found := look_up(name, parent)) is not None:
                    return found
    return None


def known(most: int) -> list[str]:
    realm = name_files.own_realm()
    found = (record.name for record in name_files.records(folder.parent(), _KIND) if record.realm == realm)
    return sorted(itertools.islice(found, most))


@forks.in_child
def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    while _versions:
        for version in _versions.popitem()[1]:
            version.stake.forget()
