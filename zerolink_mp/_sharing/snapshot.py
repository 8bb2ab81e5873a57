"""A copy of an object in the pool: a block for each storage, and a manifest that says how to put them together.

One scope block owns a ticket on each of the others. Whoever holds it can therefore read the whole snapshot at leisure,
and the handles in the manifest carry no tickets of their own, so any number of readers can load them.
"""

from __future__ import annotations

import pickle
from typing import Any

import torch

from .._base.calls import Call
from .._base.extension import lib, native
from .._codec import Aside, Block, Decoder, blocks, encode
from .._memory import block_with, home
from .._memory.names import Snapshot
from .._tensors import devices, layouts, rebuild
from . import copy_on_write

_STATE_DICT_REMEDY = "If it is a module, publish its state_dict()."


class _Contents:
    """A new scope, which comes to own a ticket on each block of the snapshot."""

    def __init__(self) -> None:
        self.scope = native.allocate(0, lib.ZL_SCOPE)
        self.blocks: list[int] = []

    def add(self, lease: native.Lease) -> bytes:
        lease.offer(b"", self.scope)
        self.blocks.append(lease.block)
        return lease.name(b"")

    def add_copy(self, storage: torch.UntypedStorage) -> Call:
        """Returns what unpickles as the copy. On the host that is a lease, since `load` chooses how to map it."""
        if not storage.nbytes():
            return Call(rebuild.empty_storage, storage.device)
        if (lease := devices.of(storage).copy_in(storage)) is None:
            raise RuntimeError(
                f"cannot publish a tensor on {storage.device}: zerolink_mp has no pool for tensors there, and torch's "
                "own sharing would not outlive the publisher. Publish a copy on the CPU, and let each reader move it."
            )
        handle = self.add(lease)
        return Call(rebuild.storage, handle, "cuda") if storage.is_cuda else Call(blocks.claim, handle, lib.ZL_DATA)

    def add_block(self, block: Block) -> Call:
        """A SharedList's block never changes, so it is copied only if it lies in another pool."""
        lease = block.lease if block.lease.pool == self.scope.pool else block_with(memoryview(block.lease))
        return Call(blocks.claim, self.add(lease), block.kind)


def take(obj: object) -> Snapshot:
    """Nothing is copied until the whole of `obj` is known to pickle."""
    try:
        structure = encode(obj, aside := Aside())
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise TypeError(
            f"cannot publish this {type(obj).__name__}: {str(error).rstrip('.')}. "
            f"Everything in it must be fit for torch.save(). {_STATE_DICT_REMEDY}"
        ) from error

    contents, pool = _Contents(), home()
    resident_bytes = pool.figures().resident_bytes
    lib.zl_mark_snapshot(pool.c, contents.scope.block)
    try:
        numbers: dict[torch.UntypedStorage, int] = {}
        items = [
            contents.add_block(item)
            if isinstance(item, Block)
            else (numbers.setdefault(item.untyped_storage(), len(numbers)), layouts.Layout.of(item))
            for item in aside.items
        ]
        manifest = contents.add(block_with(pickle.dumps((list(map(contents.add_copy, numbers)), items, structure))))
    except BaseException:
        lib.zl_clear_scope(pool.c, contents.scope.block)  # a traceback would keep the copies
        raise
    if pool.figures().resident_bytes > resident_bytes:
        for block in contents.blocks:
            lib.zl_trim_slack(pool.c, block)
    return Snapshot(contents.scope, manifest)


class _Decoder(Decoder):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"cannot attach: the published object needs {module}.{name}, which this program cannot import. "
                f"Define it in a module that both programs have. {_STATE_DICT_REMEDY}"
            ) from error


def load(snapshot: Snapshot, writable: bool) -> Any:
    copies, items, structure = pickle.loads(native.claim(snapshot.manifest, lib.ZL_DATA))
    on_host = [copy for copy in copies if isinstance(copy, native.Lease)]
    mapped = map(devices.host.storage_over, on_host) if writable else iter(copy_on_write.storages_over(on_host))
    storages = [next(mapped) if isinstance(copy, native.Lease) else copy for copy in copies]
    items = [layouts.view(storages[item[0]], *item[1]) if isinstance(item, tuple) else item for item in items]
    return _Decoder(structure, items).load()
