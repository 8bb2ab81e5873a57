"""Getting host storages into the pool: born there, moved there in place, or copied."""

from __future__ import annotations

import sys
import threading
import time

import torch

from .._base import forks
from .._base.extension import lib, native
from .._compat import storages, tensors

_repointing = threading.RLock()


def new_storage(nbytes: int) -> torch.UntypedStorage:
    # An empty storage has nothing to share, and stays resizable, as programs that use it for `out=` expect.
    return native.storage_over(native.allocate(nbytes, lib.ZL_DATA)) if nbytes else torch.UntypedStorage(0)


def _must_stay(storage: torch.UntypedStorage) -> bool:
    """An empty storage has nothing to move. Moving a file's or torch's shared memory would cut off its other users."""
    return storage.nbytes() == 0 or storage.filename is not None or storages.in_torch_shared_memory(storage)


def pool_storage(
    storage: torch.UntypedStorage, tensor: torch.Tensor | None = None, keep_old_buffer: bool = False
) -> native.Lease | None:
    """Moves a host storage into the pool, if it is not there yet. None if it must stay where it is.

    `tensor` is a tensor that is known to use the storage.
    """
    if (lease := native.lease_of(storage)) is not None:
        return lease
    if _must_stay(storage) or storages.pointer_swap() is None:
        return None
    # An array from Tensor.numpy() points into the old buffer. It makes the storage unresizable, and keeps a tensor.
    may_have_numpy_view = not storage.resizable() and storages.tensor_count(storage) > (tensor is not None)
    return native.move(storage, keep_old_buffer or may_have_numpy_view)


def _references(storage: torch.UntypedStorage) -> int:
    return sys.getrefcount(storage)


def can_repoint(tensor: torch.Tensor) -> bool:
    """Whether the tensor can be given another storage unnoticed, because nothing else has its present one.

    The caller must not have that storage in a variable. Its reference count is compared with that of a new storage,
    since the number for "no other reference" differs between versions of Python and torch.
    """
    storage, unshared = tensor.untyped_storage(), torch.empty(1, device="cpu")
    yardstick = unshared.untyped_storage()
    is_only_user = storages.tensor_count(storage) <= 1 and _references(storage) <= _references(yardstick)
    return is_only_user and tensors.version_counter() is not None


def pool_tensor(tensor: torch.Tensor, keep_old_buffer: bool = False) -> native.Lease | None:
    """As `pool_storage`, for a strided host tensor."""
    if storages.pointer_swap() is not None:
        return pool_storage(tensor.untyped_storage(), tensor, keep_old_buffer)
    # Torch 2.11 cannot move a storage, but a tensor that is its only user can be given another.
    with _repointing:
        if (lease := native.lease_of(tensor.untyped_storage())) is not None or not can_repoint(tensor):
            return lease
        if _must_stay(storage := tensor.untyped_storage()) or tensor.is_quantized:
            return None
        lease = native.copy_of(storage)
        tensors.repoint(tensor, native.storage_over(lease), tensor.storage_offset(), tensor.shape, tensor.stride())
        return lease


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
    global _repointing
    _repointing = threading.RLock()
    native.moving.clear()
