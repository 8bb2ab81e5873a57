"""Getting host storages into the pool: born there, moved there in place, or copied."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
import weakref

import torch

from .._base import forks
from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._compat import storages

_LENDER = "_zerolink_lender"


def new_storage(nbytes: int) -> torch.UntypedStorage:
    return native.storage_over(native.allocate(nbytes, lib.ZL_DATA)) if nbytes else torch.UntypedStorage(0)


def storage_lent_by(array: ctypes.Array[ctypes.c_char]) -> torch.UntypedStorage:
    """A storage over an array, which it keeps until it ends, is moved or is resized."""
    storage = torch.frombuffer(array, dtype=torch.uint8).untyped_storage()
    setattr(storage, _LENDER, weakref.ref(array))
    native.make_resizable(storage)
    return storage


def keeper_of(storage: torch.UntypedStorage) -> object:
    """What keeps a storage's present memory even if the storage leaves it. None if that memory is not ours."""
    if (lease := native.lease_of(storage)) is not None or (lender := getattr(storage, _LENDER, None)) is None:
        return lease
    return array if (array := lender()) is not None and ctypes.addressof(array) == storage.data_ptr() else None


def is_lent(storage: torch.UntypedStorage) -> bool:
    return isinstance(keeper_of(storage), ctypes.Array)


def _must_stay(storage: torch.UntypedStorage) -> bool:
    """An empty storage has nothing to move. Moving a file's or torch's shared memory would cut off its other users."""
    return storage.nbytes() == 0 or storage.filename is not None or storages.in_torch_shared_memory(storage)


def _bring_over(storage: torch.UntypedStorage, lease: native.Lease, pool: int) -> native.Lease:
    """Moves a storage from one pool to another, if no other process, message or array has its block.

    It keeps the old block, since torch never moves shared memory and a pointer may have been taken on that promise. So
    it moves only once. Pinned memory would cease to be pinned, and stays.
    """
    if lease.slab or storages.any_swap() is None or (left := vars(storage).setdefault("_zerolink_left", [])):
        return lease
    with contextlib.suppress(PoolExhaustedError):
        return native.move_across(storage, lease, left, pool)
    return lease


def pool_storage(
    storage: torch.UntypedStorage, tensor: torch.Tensor | None = None, keep_old_buffer: bool = False, pool: int = 0
) -> native.Lease | None:
    """Moves a host storage into the pool, if it is not there yet. None if it must stay where it is.

    `tensor` is a tensor that is known to use the storage. `pool` is the one that it should be in, or 0 if any will do.
    """
    if (lease := native.lease_of(storage)) is not None:
        return lease if pool in (0, lease.pool) else _bring_over(storage, lease, pool)
    if _must_stay(storage) or storages.any_swap() is None:
        return None
    # An array from Tensor.numpy() points into the old buffer. It makes the storage unresizable, and keeps a tensor.
    # A storage that has been resized out of the pool comes here again, so it may have several such buffers.
    if not storage.resizable() and storages.tensor_count(storage) > (tensor is not None):
        return native.move(storage, vars(storage).setdefault("_zerolink_viewed_buffers", []), pool)
    return native.move(storage, vars(storage).setdefault("_zerolink_old_buffer", []) if keep_old_buffer else None, pool)


def pool_tensor(tensor: torch.Tensor, keep_old_buffer: bool = False, pool: int = 0) -> native.Lease | None:
    """As `pool_storage`, for a strided host tensor."""
    return pool_storage(tensor.untyped_storage(), tensor, keep_old_buffer, pool)


def copy_on_host(storage: torch.UntypedStorage) -> native.Lease:
    """Marks the storage as being moved meanwhile, so that another thread's first send cannot free it in mid-copy."""
    thread = threading.get_ident()
    if native.moving.get(storage) == thread:  # we are in a signal handler that interrupted this thread's own move
        return native.copy_of(storage)
    try:
        while native.moving.setdefault(storage, thread) != thread:
            time.sleep(0.001)
        return native.copy_of(storage)
    finally:
        if native.moving.get(storage) == thread:
            del native.moving[storage]


@forks.in_child
def _forget_other_threads() -> None:
    if native is not None:  # `attach` imports this module even with the pool off
        native.moving.clear()
