"""Blocks that programs find by name, and that keep their names while any process has them.

`name_files` says how a name is kept. Each kind of thing has its own set of names.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any, NamedTuple

from .._base.errors import HandleError, LeaseExpiredError
from .._base.extension import lib, native
from . import arguments, discovery, folder, handles, name_files
from .name_files import Found, Record, Stake
from .pool import MemoryPool

_UNNAMED = "block"
# A dying process loses its blocks a little before its names.
_PATIENCE_SECONDS = 5


class Row(NamedTuple):
    kind: str
    name: str
    block: int
    pool_id: int
    generation: int


class Entry:
    """A lease on a named block, and a stake in its name. Both pass to forked and spawned children."""

    def __init__(self, record: Record, lease: native.Lease, stake: Stake, made: bool) -> None:
        self.name, self.lease, self.made = record.name, lease, made
        self._stake, self._record = stake, record

    def open_bell(self) -> tuple[int, int]:
        """New read and write ends of the name's FIFO. Neither blocks, and the caller must close them."""
        return self._stake.open_bell()

    def close(self) -> None:
        """Gives up this process's share in the name. The lease stays."""
        self._stake.close()

    __del__ = close

    def __reduce__(self) -> tuple[Any, ...]:
        context.assert_spawning(self)
        handle = self.lease.offer(b"", None)
        arguments.end_with_process(context.get_spawning_popen(), [handle])
        inherited = reduction.DupFd(self._stake.fd) if self._stake.fd >= 0 else None
        return _inherit, (self._record, handle, self.lease.kind, self._stake.parent, self._stake.file, inherited)


def _inherit(record: Record, handle: bytes, block_kind: int, parent: str, file: str, inherited: Any) -> Entry:
    lease, stake = native.claim(handle, block_kind), Stake(parent, file)
    if inherited is not None:
        stake.adopt(inherited.detach())
        os.set_inheritable(stake.fd, False)
    return Entry(record, lease, stake, False)


def _pool_fd(lease: native.Lease) -> int:
    return int(lib.zl_descriptor(MemoryPool(lease.pool).c))


def explain(error: OSError, action: str, remedy: str) -> OSError:
    """The error to raise when `action` has failed in the registry. `remedy` is for a lack of descriptors."""
    if error.errno == errno.EMFILE:
        return OSError(error.errno, f"cannot {action}: too many open files, and each name takes one. {remedy}")
    is_about_folder = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOLCK)
    return folder.unusable(folder.parent(), error) if is_about_folder and folder.VARIABLE not in str(error) else error


def _claim(found: Found, block_kind: int) -> native.Lease:
    """The handle names the block's maker, which may have ended, so the pool is also sought with a present holder."""
    with discovery.suggestion(found.pid, found.fd):
        return native.claim(found.record.handle, block_kind)


def _open(kind: str, name: str, block_kind: int, make: Callable[[], native.Lease]) -> Entry:
    made, failing, failing_since = None, None, 0.0
    stake = Stake.for_name(kind, name)
    try:
        while True:
            if (found := name_files.read(kind, name)) is None:
                lease = made = made or make()
                record = Record(name_files.own_realm(), kind, name, lease.name(b""), b"")
                if stake.put(record, _pool_fd(lease), replace=False) is None:
                    return Entry(record, lease, stake, True)
                continue
            try:
                lease = _claim(found, block_kind)
            except LeaseExpiredError as error:
                if found.record != failing:
                    failing, failing_since = found.record, time.monotonic()
                elif time.monotonic() - failing_since > _PATIENCE_SECONDS:
                    raise HandleError(f"cannot open the {kind} {name!r}, which another program has: {error}") from None
                time.sleep(0.001)
                continue
            if stake.join(found.record, _pool_fd(lease)):
                return Entry(found.record, lease, stake, False)
    except BaseException:
        stake.close()  # a traceback would keep it
        raise


def open_block(kind: str, name: str, block_kind: int, make: Callable[[], native.Lease]) -> Entry:
    """The block that has this name. If there is none, `make` gives a new one.

    Of programs that make one at the same time, one wins, and the others get its block in place of their own.
    """
    try:
        return _open(kind, name, block_kind, make)
    except OSError as error:
        raise explain(error, f"open the {kind} {name!r}", "Close some, or raise ulimit -n.") from None


def for_block(lease: native.Lease) -> Entry:
    """The one entry that all who have a lease on this block can find, whether or not it has a name."""
    _, pool_id, generation = handles.block_of(lease.name(b""))
    return open_block(_UNNAMED, f"{pool_id:016x}.{generation}", lease.kind, lambda: lease)


def listing() -> list[Row]:
    """The standing names. This joins no pool."""
    realm = name_files.own_realm()
    return sorted(
        Row(record.kind, record.name, *handles.block_of(record.handle))
        for record in name_files.records(folder.parent())
        if record.realm == realm and record.kind != _UNNAMED
    )
