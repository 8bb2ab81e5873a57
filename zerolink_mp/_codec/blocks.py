"""The simplest kind: a block that is no tensor's, such as that of a queue."""

from __future__ import annotations

from .._base.extension import native
from .._memory import failures, family
from .kinds import register


class Block:
    """Decodes as a lease on the same block. `kind` is the block's ``zl_kind_t``."""

    def __init__(self, lease: native.Lease, kind: int) -> None:
        self.lease, self.kind = lease, kind


def claim(handle: bytes, kind: int) -> native.Lease:
    if not family.exists():
        raise failures.pool_is_off()
    return native.claim(handle, kind)


register(
    Block,
    send=lambda owner, block: (claim, (owner.keep(block.lease), block.kind)),
    split=lambda owner, block: owner.set_aside(block),
)
