"""Storages that read a pool's blocks in place, and keep their writes to themselves.

They carry no lease that the rest of the package can see. So a send treats one as any private storage and copies it,
and the block itself is never handed on.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._base.extension import native
from .._base.settings import format_size
from .._memory import private_maps
from .._tensors import placement


def storages_over(leases: Sequence[native.Lease]) -> list[torch.UntypedStorage]:
    """A storage for each of these blocks of one pool."""
    try:
        buffers = private_maps.buffers_over(leases) if leases else []
    except OSError as error:
        size = format_size(sum(lease.nbytes for lease in leases))
        raise OSError(
            error.errno,
            f"cannot map {size} of published tensors copy-on-write: {error.strerror}. Check ulimit -v, ulimit -d and "
            "vm.overcommit_memory, or attach with writable=True, which maps them only once.",
        ) from None
    return [placement.storage_lent_by(buffer) for buffer in buffers]
