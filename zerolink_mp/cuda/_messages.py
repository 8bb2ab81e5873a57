"""What is known about the CUDA tensors of one message, so that they can share one move and one wait."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import functools
import gc
from types import MethodType, ModuleType
from typing import Any

import torch

from .._codec import Owner, kinds
from .._compat import tensors
from .._memory import home
from .._memory.fallbacks import Fallback
from .._tensors import layouts
from ._streams import Stream

Users = dict[torch.UntypedStorage, list[torch.Tensor]]
"""Storages, each with the tensors that are known to use it."""

_CONTAINERS = (list, tuple, dict, set, frozenset, collections.OrderedDict, collections.defaultdict, collections.deque)
_USUAL_REDUCERS = {cls.__reduce__ for cls in _CONTAINERS}
_USUAL_STATES = {object.__getstate__, torch.nn.Module.__getstate__}
_HEAP_TYPE = 1 << 9


@functools.lru_cache(1024)
def _pickles_all_it_has(cls: Any) -> bool:
    if cls in _CONTAINERS or cls is MethodType:
        return True
    if not cls.__flags__ & _HEAP_TYPE or issubclass(cls, type | ModuleType):
        return False
    if cls in kinds.forking_table or cls in copyreg.dispatch_table or cls.__reduce_ex__ is not object.__reduce_ex__:
        return False
    return cls.__reduce__ in _USUAL_REDUCERS and cls.__getstate__ in _USUAL_STATES


def _tensors_in(whole: object) -> list[torch.Tensor]:
    """Those that the pickler is sure to bring to our reducer. None of the objects' own code is run to find them."""
    ours = {cls for cls in (torch.Tensor, torch.nn.Parameter) if kinds.forking_table.get(cls) in kinds.senders}
    found: list[Any] = []
    level, seen = [whole], dict[int, object]()
    while level:
        found += [obj for obj in level if type(obj) in ours]
        entered = set(filter(_pickles_all_it_has, set(map(type, level))))
        fresh = {id(obj): obj for obj in level if type(obj) in entered and id(obj) not in seen}
        seen.update(fresh)
        level = gc.get_referents(*fresh.values())
    return found


class Message:
    def __init__(self, owner: Owner) -> None:
        self.is_delegated = owner.is_delegated()
        self.is_verified = bool(home().settings().verify)
        self.found: dict[int, tuple[torch.UntypedStorage, int | None]] = {}
        """By the id of each ordinary CUDA tensor that was found before the first wait: its storage and its version."""
        self.users: Users = {}
        self.moved: set[torch.UntypedStorage] = set()
        self.refusals: dict[torch.UntypedStorage, Fallback] = {}
        self.orders: dict[int, tuple[set[Stream], bytes | None]] = {}
        """By ordinal: the streams that the receiver already comes after, and the promise, unless the host waited."""
        self.without_overrides = tensors.override_switch() or contextlib.nullcontext
        if owner.substitute is not None or tensors.version_counter() is None:
            return
        for tensor in _tensors_in(owner.whole):
            if tensor.is_cuda and tensor.is_leaf and layouts.is_dense(tensor) and layouts.has_storage(tensor):
                self.users.setdefault(storage := tensor.untyped_storage(), []).append(tensor)
                self.found[id(tensor)] = storage, tensors.version(tensor)
