"""A copy of an object in the pool: a block for each storage, and a manifest that says how to put them together.

One scope block owns a ticket on each of the others. Whoever holds it can therefore read the whole snapshot at leisure,
and the handles in the manifest carry no tickets of their own, so any number of readers can load them.
"""

from __future__ import annotations

import io
import pickle
from typing import Any, NamedTuple

import torch
from torch.multiprocessing import reductions as torch_reductions

from .._memory import home, lib, native
from .._memory.family import Call
from .._shared_list import PooledBytes
from .._tensors import placement, rebuild, torch_compat
from . import copies, private

_STATE_DICT_REMEDY = "If it is a module, publish its state_dict()."


class Snapshot(NamedTuple):
    scope: native.Lease
    manifest: bytes
    """The handle of the manifest's block."""


class _Describer(pickle.Pickler):
    """Leaves each tensor to describe itself, as for ``torch.save``, and puts a number in place of each storage."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.sources: dict[torch.UntypedStorage | PooledBytes, int] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) is PooledBytes or (isinstance(obj, torch.UntypedStorage) and obj.nbytes()):
            return self.sources.setdefault(obj, len(self.sources))
        return None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            _require_memory(obj)
        elif isinstance(obj, torch.TypedStorage):
            return torch_reductions.reduce_typed_storage(obj)
        elif isinstance(obj, torch.UntypedStorage):
            return _empty_storage, (obj.device,)
        return NotImplemented


def _empty_storage(device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(0, device=device)


def _require_memory(tensor: torch.Tensor) -> None:
    with torch_compat.without_overrides():
        if not torch_compat.has_storage(tensor) or tensor.is_nested or tensor.is_quantized:
            return
        needed, nbytes = placement.byte_span(tensor)[1], tensor.untyped_storage().nbytes()
        if tensor.numel() and needed > nbytes:
            raise ValueError(
                f"a tensor of shape {list(tensor.shape)} needs {needed} bytes, and its storage has {nbytes}"
            )


class _Holder:
    """A new scope, which comes to own a ticket on each block that is stored through it."""

    def __init__(self) -> None:
        self.scope = native.allocate(0, lib.ZL_SCOPE)
        self.blocks: list[int] = []

    def hold(self, lease: native.Lease) -> bytes:
        lease.offer(b"", self.scope)
        self.blocks.append(lease.block)
        return lease.name(b"")

    def store(self, source: torch.UntypedStorage | PooledBytes) -> Call:
        """What unpickles as the source's copy: for a host storage, as a lease on it."""
        if isinstance(source, PooledBytes):
            lease = source.lease if source.lease.pool == self.scope.pool else PooledBytes.of(source.view).lease
            return Call(PooledBytes, Call(rebuild.lease, self.hold(lease), lib.ZL_DATA))
        if source.device.type == "cpu":
            return Call(rebuild.lease, self.hold(copies.on_host(source)), lib.ZL_DATA)
        if source.device.type != "cuda":
            raise copies.no_pool_on(source.device)
        from ..cuda import _transfer

        return Call(_transfer.rebuild_storage, self.hold(copies.on_gpu(source)), None, None)


def take(obj: object) -> Snapshot:
    """Nothing is copied until the whole of `obj` is known to pickle."""
    describer = _Describer(structure := io.BytesIO())
    try:
        describer.dump(obj)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise TypeError(
            f"cannot publish this {type(obj).__name__}: {str(error).rstrip('.')}. "
            f"Everything in it must be fit for torch.save(). {_STATE_DICT_REMEDY}"
        ) from error

    holder, pool = _Holder(), home()
    resident_bytes = pool.figures().resident_bytes
    lib.zl_mark_snapshot(pool.c, holder.scope.block)
    try:
        parts = [holder.store(source) for source in describer.sources]
        manifest = holder.hold(PooledBytes.of(pickle.dumps((parts, structure.getvalue()))).lease)
    except BaseException:
        lib.zl_clear_scope(pool.c, holder.scope.block)  # a traceback would keep the copies
        raise
    if pool.figures().resident_bytes > resident_bytes:
        for block in holder.blocks:
            lib.zl_trim_slack(pool.c, block)
    return Snapshot(holder.scope, manifest)


class _Assembler(pickle.Unpickler):
    def __init__(self, structure: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(structure))
        self._parts = parts

    def persistent_load(self, number: int) -> Any:
        return self._parts[number]

    def find_class(self, module: str, name: str) -> Any:
        try:
            found = super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"cannot attach: the published object needs {module}.{name}, which this program cannot import. "
                f"Define it in a module that both programs have. {_STATE_DICT_REMEDY}"
            ) from error
        return torch_compat.rebuild_newer_dtype if found is torch_compat.REBUILD_NEWER_DTYPE else found


def load(snapshot: Snapshot, writable: bool) -> Any:
    parts, structure = pickle.loads(native.claim(snapshot.manifest, lib.ZL_DATA))
    leases = [part for part in parts if isinstance(part, native.Lease)]
    storages = map(native.storage_over, leases) if writable else iter(private.storages_over(leases))
    for number, part in enumerate(parts):
        if isinstance(part, native.Lease):
            parts[number] = next(storages)
    return _Assembler(structure, parts).load()
