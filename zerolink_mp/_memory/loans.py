"""Keeping a block for a message that lies in another pool, where the message can own no ticket for it.

    the block's pool                              the message's pool
    sender's outbox --ticket--> block             message --ticket--> receipt --ticket--> spare copy

The receiver claims the block itself whenever it still exists, and so ends the outbox's ticket. If the message ends
unread, so does its receipt, and the sender then ends that ticket. But an outbox lapses after its sender's death, and a
pool ends with its last process. The spare copy is for then: nobody has the block any more who could tell the two apart.
"""

from __future__ import annotations

import collections
import time
import weakref

from .._base import forks, handlers
from .._base.errors import HandleError, LeaseExpiredError, PoolExhaustedError
from .._base.extension import lib, native
from . import handles
from .fallbacks import Fallback, count_fallback
from .pool import MemoryPool

_SETTLE_SECONDS = 0.25


class Loan:
    """It has no lease, which would keep the receipt. It only keeps the message's pool mapped, to look there."""

    def __init__(self, receipt: native.Lease, ticket: bytes, spare: bytes | None, message: object) -> None:
        self.message = message
        self.pool, self.receipt, self.ticket, self.spare = MemoryPool(receipt.pool), receipt.name(b""), ticket, spare
        lib.zl_use_pool(self.pool.c)


_open: set[Loan] = set()
_latest: weakref.WeakValueDictionary[tuple[bytes, int], Loan] = weakref.WeakValueDictionary()
"""By the name of the block and the message's pool. The unread messages that mention a block share one spare copy."""
_due_at, _due_count = 0.0, 0
_gone: collections.deque[bytes] = collections.deque(maxlen=64)
"""Blocks that could not be found. The search for an ended pool is slow, and its program may have left many messages."""


def _claim_if_alive(handle: bytes, kind: int) -> native.Lease | None:
    try:
        return native.claim(handle, kind)
    except LeaseExpiredError:
        return None


def _copy_of(lease: native.Lease, pool: int, latest: Loan | None, message: object) -> native.Lease | None:
    """A spare copy stands in for the block's present values, so an earlier one can be brought up to date."""
    if lease.kind != lib.ZL_DATA:
        return None
    copy = None if latest is None or latest.spare is None else _claim_if_alive(latest.spare, lib.ZL_DATA)
    if copy is not None and latest is not None and latest.message is message:
        return copy
    try:
        copy = copy or native.allocate(lease.nbytes, lib.ZL_DATA, pool)
    except PoolExhaustedError:
        return None
    copy.copy_from(lease)
    return copy


def make(
    lease: native.Lease, extra: bytes, pool: int, spare: tuple[native.Lease, bytes] | None, message: object
) -> tuple[Loan, native.Lease]:
    """Lends the block to a message in `pool`, which must keep the receipt that is returned.

    `message` is any object that tells this message from others. One copy serves all its views of the block.
    """
    settle_if_due()
    count_fallback(Fallback.other_pool)
    receipt, key = native.allocate(0, lib.ZL_SCOPE, pool), (lease.name(b""), pool)
    if is_whole := spare is None:
        spare = None if (copy := _copy_of(lease, pool, _latest.get(key), message)) is None else (copy, extra)
    if spare is not None:
        spare[0].offer(b"", receipt)
    spare_handle = None if spare is None else spare[0].name(spare[1])
    _open.add(loan := Loan(receipt, lease.offer(extra, None), spare_handle, message))
    if is_whole:
        _latest[key] = loan
    return loan, receipt


def claim_unless_gone(handle: bytes, kind: int) -> native.Lease | None:
    """For a receiver that has something to put in the block's place, which is counted."""
    if (block := handle[handles.BLOCK]) not in _gone:
        if (lease := _claim_if_alive(handle, kind)) is not None:
            return lease
        _gone.append(block)
    count_fallback(Fallback.other_pool_gone)
    return None


class _Claimed(bytes):
    """A handle that keeps its block until the unpickler has used it."""

    lease: native.Lease


def choose(handle: bytes, kind: int, receipt: bytes, spare: bytes | None) -> bytes:
    """What the receiver is to claim. With no spare copy that is `handle` in any case, whose claim then says why not."""
    held = _claim_if_alive(receipt, lib.ZL_SCOPE)
    if spare is None or held is None:
        return handle
    try:
        lease = claim_unless_gone(handle, kind)
    except (HandleError, PoolExhaustedError, OSError) as error:
        if handlers.caused(error):
            raise
        count_fallback(Fallback.other_pool_gone)
        lease = None
    chosen = _Claimed(spare if lease is None else handle)
    chosen.lease = lease or held
    return chosen


def settle(thorough: bool = False) -> None:
    """Ends the loans whose messages have ended. Unless `thorough`, it may miss those that a recent death has ended."""
    global _due_at, _due_count
    swept = set()
    for loan in tuple(_open):
        try:
            _open.remove(loan)  # so that no other thread lets go of its pool meanwhile
        except KeyError:
            continue
        try:
            if loan.pool.address not in swept:
                swept.add(loan.pool.address)
                lib.zl_sweep(loan.pool.c, thorough)
            if has_ended := _claim_if_alive(loan.receipt, lib.ZL_SCOPE) is None:
                native.retire(loan.ticket)
        except BaseException:
            _open.add(loan)
            raise
        if has_ended:
            lib.zl_unuse_pool(loan.pool.c)
        else:
            _open.add(loan)
    _due_at, _due_count = time.monotonic() + _SETTLE_SECONDS, 2 * len(_open)


def settle_if_due() -> None:
    if _open and (len(_open) >= _due_count or time.monotonic() >= _due_at):
        settle()


@forks.in_child
def _leave_to_parent() -> None:
    while _open:
        lib.zl_unuse_pool(_open.pop().pool.c)
