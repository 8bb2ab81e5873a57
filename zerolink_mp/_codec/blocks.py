"""The simplest kind: a block that is no tensor's, such as that of a queue."""

from __future__ import annotations

from multiprocessing import context

from .._base.calls import Reduced
from .._base.extension import native
from .._memory import failures, family
from .kinds import register
from .owners import Owner, StartingProcess


class Block:
    """Decodes as a lease on the same block. `kind` is the block's ``zl_kind_t``."""

    def __init__(self, lease: native.Lease, kind: int) -> None:
        self.lease, self.kind = lease, kind

    def __reduce__(self) -> Reduced:
        """For a library that starts its processes with a pickler of its own, as loky does."""
        context.assert_spawning(self)
        return _send(StartingProcess(context.get_spawning_popen()), self)


def claim(handle: bytes, kind: int) -> native.Lease:
    if not family.exists():
        raise failures.pool_is_off()
    return native.claim(handle, kind)


def _send(owner: Owner, block: Block) -> Reduced:
    return claim, (owner.keep(block.lease), block.kind)


register(Block, send=_send, split=lambda owner, block: owner.set_aside(block))
