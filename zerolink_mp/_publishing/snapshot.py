"""A copy of an object in the pool: a block for each storage, and a manifest that says how to put them together.

One scope block owns a ticket on each of the others. Whoever holds it can therefore read the whole snapshot at leisure,
and the handles in the manifest carry no tickets of their own, so any number of readers can load them.
"""

from __future__ import annotations

import io
import pickle
import threading
import time
from typing import Any, NamedTuple

import torch
from torch.multiprocessing import reductions as torch_reductions

from .._memory import home, lib, native
from .._memory.family import Call
from .._shared_list import PooledBytes
from .._sharing import empty, is_pooled
from .._tensors import placement, rebuild, torch_compat
from .._tensors.reduce import Envelope
from . import private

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


class _Holder(Envelope):
    """Gives a new scope a ticket on each block that it is shown."""

    scope: native.Lease

    def __init__(self) -> None:
        super().__init__(native.allocate(0, lib.ZL_SCOPE))
        self.host_blocks: list[int] = []

    def hold_on_host(self, lease: native.Lease) -> bytes:
        self.host_blocks.append(lease.block)
        return self.offer(lease, b"")

    def offer(self, lease: native.Lease, extra: bytes) -> bytes:
        lease.offer(b"", self.scope)
        return lease.name(extra)


def _copy_on_host(storage: torch.UntypedStorage) -> native.Lease:
    """Another thread's first send would free the storage's memory in mid-copy, so take the turn that a send takes."""
    thread = threading.get_ident()
    if native.moving.get(storage) == thread:  # a signal handler has interrupted that send, which cannot go on meanwhile
        return native.copy_of(storage)
    try:
        while native.moving.setdefault(storage, thread) != thread:
            time.sleep(0.001)
        return native.copy_of(storage)
    finally:
        if native.moving.get(storage) == thread:
            del native.moving[storage]


def _copy_on_device(storage: torch.UntypedStorage) -> torch.Tensor:
    copy = empty(storage.nbytes(), dtype=torch.uint8, device=storage.device) if storage.device.type == "cuda" else None
    if copy is None or not is_pooled(copy):
        raise RuntimeError(
            f"cannot publish a tensor on {storage.device}: zerolink_mp has no pool on that device. "
            "Publish a copy on the CPU, and let each reader move it."
        )
    copy.untyped_storage().copy_(storage)
    return copy


def _store(holder: _Holder, source: torch.UntypedStorage | PooledBytes) -> Call:
    """What unpickles as a `PooledBytes`, as a lease for a host storage, or as a tensor of bytes for a device's."""
    if isinstance(source, PooledBytes):
        lease = source.lease if source.lease.pool == holder.scope.pool else PooledBytes.of(source.view).lease
        return Call(PooledBytes, Call(rebuild.lease, holder.hold_on_host(lease), lib.ZL_DATA))
    if source.device.type == "cpu":
        return Call(rebuild.lease, holder.hold_on_host(_copy_on_host(source)), lib.ZL_DATA)
    function, arguments = holder.reduce_tensor(_copy_on_device(source))
    return Call(function, *arguments)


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
        parts = [_store(holder, source) for source in describer.sources]
        # A reader must not come to wait for a copy that the publisher's death has cut short.
        for device in {source.device for source in describer.sources if isinstance(source, torch.UntypedStorage)}:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        manifest = holder.hold_on_host(PooledBytes.of(pickle.dumps((parts, structure.getvalue()))).lease)
    except BaseException:
        lib.zl_clear_scope(pool.c, holder.scope.block)  # a traceback would keep the copies
        raise
    if pool.figures().resident_bytes > resident_bytes:
        for block in holder.host_blocks:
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
        elif isinstance(part, torch.Tensor):
            parts[number] = part.untyped_storage()
    return _Assembler(structure, parts).load()
