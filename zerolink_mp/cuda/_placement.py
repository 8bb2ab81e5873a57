"""Getting CUDA storages into slabs: born there, moved there in place, or copied."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch

from .._base import tracing
from .._base.extension import native
from .._codec import Owner
from .._compat import storages, tensors
from .._memory.fallbacks import Fallback, count_fallback
from .._tensors import addresses, layouts
from . import _allocator, _fences, _gpus, _messages, _moving, _progress, _reaper, _segments, _streams, _torch
from ._messages import Users
from ._moving import Purpose

tracing.add(_allocator, "allocate", "allocate")
tracing.add(_streams, "copy", "copy")
tracing.add(_streams, "copy_each", "copy")
tracing.add(_streams, "synchronise", "wait")
tracing.add(_fences, "passes_soon", "wait")

Item = torch.Tensor | torch.UntypedStorage


def _leave_to_torch(reason: Fallback) -> None:
    count_fallback(Fallback.device if _gpus.mode() == "torch" else reason)


def new_storage(nbytes: int, ordinal: int) -> torch.UntypedStorage | None:
    """None if torch is to allocate: the storage is empty, or this process does not use slabs on the GPU."""
    if not nbytes:
        return None
    if (gpu := _gpus.usable(ordinal)) is None:
        _leave_to_torch(Fallback.cuda_unavailable)
        return None
    _streams.refuse_capture("allocate in the pool", [_streams.current(ordinal)])
    _reaper.try_to_drain()
    return native.storage_over(_allocator.allocate(gpu, nbytes))


def copy_in(storage: torch.UntypedStorage) -> native.Lease | None:
    """Waits for the copy, so that no reader depends on work that this process's death could cut short."""
    if (copy := new_storage(storage.nbytes(), storage.device.index)) is None:
        return None
    lease, stream = native.lease_of(copy), _streams.current(storage.device.index)
    assert lease is not None
    try:
        with addresses.gate:  # or another thread's first send could free the storage's memory before the copy is queued
            source = native.lease_of(storage)
            writers = set(_torch.declared_streams(storage) if source is None else source.streams)
            _streams.refuse_capture("publish a CUDA tensor", writers)
            _streams.join(stream, writers)
            _streams.copy(lease.address, storage.data_ptr(), lease.nbytes, stream)
        _streams.synchronise([stream])
        _progress.raise_for_losses(storage)
        return lease
    finally:
        del lease, copy  # or a traceback would hold the block


def _users_of(items: Iterable[Item]) -> Users:
    users: Users = {}
    for item in items:
        if isinstance(item, torch.Tensor):
            users.setdefault(item.untyped_storage(), []).append(item)
        else:
            users.setdefault(item, [])
    return users


def _place_on(
    ordinal: int, users: Users, purpose: Purpose, moved: set[torch.UntypedStorage]
) -> dict[torch.UntypedStorage, Fallback]:
    if (gpu := _gpus.usable(ordinal)) is None:
        return dict.fromkeys(users, Fallback.cuda_unavailable)
    if storages.any_swap() is None or tensors.version_counter() is None:
        return dict.fromkeys(users, Fallback.unmovable)
    if not (is_delegated := purpose is Purpose.delegated_send):
        _streams.refuse_capture("share a CUDA tensor", [_streams.current(ordinal)])
    refusals, movable = {}, {}
    with addresses.gate:
        all_stay = addresses.all_may_be_kept()
        for storage in users:
            if native.lease_of(storage) is not None or _segments.window_on(storage, ordinal, is_delegated) is not None:
                continue
            if all_stay or addresses.may_be_kept(storage):
                refusals[storage] = Fallback.cuda_address_kept
            else:
                movable[storage] = users[storage]
    moved.update(movable)
    return refusals | _moving.move(gpu, movable, purpose) if movable else refusals


def _place(users: Users, purpose: Purpose, moved: set[torch.UntypedStorage]) -> dict[torch.UntypedStorage, Fallback]:
    """Gives a block to each storage that has none. Returns the reason for each that is left without.

    Those that need a copy are added to `moved`.
    """
    by_gpu: defaultdict[int, Users] = defaultdict(dict)
    for storage in users:
        if native.lease_of(storage) is None and storage.nbytes():
            by_gpu[storage.device.index][storage] = users[storage]
    refusals: dict[torch.UntypedStorage, Fallback] = {}
    for ordinal, there in by_gpu.items():
        refusals |= _place_on(ordinal, there, purpose, moved)
    return refusals


def _outcome(storage: torch.UntypedStorage, refusal: Fallback | None, for_send: bool) -> native.Lease | None:
    with addresses.gate:
        if (lease := native.lease_of(storage)) is not None:
            return lease
        if for_send:  # torch is about to export its address, so no other thread may move it from now on
            addresses.keep_in_place(storage)
    _leave_to_torch(refusal or Fallback.cuda_address_kept)
    return None


def share(items: Iterable[Item]) -> None:
    """Unlike a send, this waits for every stream."""
    refusals = _place(users := _users_of(items), Purpose.share, set())
    for storage in users:
        _outcome(storage, refusals.get(storage), for_send=False)


def _place_for(message: _messages.Message, users: Users) -> None:
    message.refusals |= _place(users, Purpose.delegated_send if message.is_delegated else Purpose.send, message.moved)


def prepare(owner: Owner) -> _messages.Message:
    """The first call for a message gives blocks to all the storages that can be found in it."""
    if owner.prepared is None:
        with tensors.without_overrides():
            owner.prepared = message = _messages.Message(owner)
            _place_for(message, message.users)
    return owner.prepared  # type: ignore[no-any-return]


def contains(storage: torch.UntypedStorage) -> bool:
    """A storage that was made under `use_pool` lies in a slab before its first send gives it a block."""
    return native.lease_of(storage) is not None or _segments.segment_at(storage.data_ptr()) is not None


def move_in(item: Item, owner: Owner | None = None, keep_old_buffer: bool = False) -> native.Lease | None:
    """Gives a CUDA storage a block, if it has none. None, and counted, if it must go torch's way."""
    storage = layouts.storage_of(item)
    if owner is None:
        return _outcome(storage, _place(_users_of([item]), Purpose.send, set()).get(storage), for_send=False)
    message = prepare(owner)
    if (lease := native.lease_of(storage)) is not None:
        return lease
    if storage not in message.refusals:
        _place_for(message, _users_of([item]))
    return _outcome(storage, message.refusals.get(storage), for_send=True)
