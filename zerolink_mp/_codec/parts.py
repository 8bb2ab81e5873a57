"""A pickle in parts, for our own channels. A large buffer is only borrowed, and is copied once, into the message."""

from __future__ import annotations

import _thread
import copyreg
import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from .._base import tracing
from . import attributes
from .kinds import by_way, forking_table, senders, shortcuts
from .owners import Owner

_PROTOCOL = 5
_reduce_as_usual = operator.methodcaller("__reduce_ex__", _PROTOCOL)

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__getattribute__")
_ONLY_READING = sys.stdlib_module_names | {"numpy", "torch", "zerolink_mp"}
"""The packages whose pickling is known to write to no buffer."""


def _only_reads(hook: Any) -> bool:
    """A function is judged by where it was written, since a wrapper takes on the ``__module__`` of what it wraps."""
    if isinstance(hook, FunctionType):
        module = hook.__globals__.get("__name__")
    else:
        module = getattr(getattr(hook, "__objclass__", None), "__module__", None)
    return hook is None or str(module).partition(".")[0] in _ONLY_READING


@functools.lru_cache(256)
def _pickling_only_reads(cls: type) -> bool:
    return all(_only_reads(getattr(cls, name, None)) for name in _HOOKS)


def _owns_memory(part: Any) -> bool:
    source: Any = memoryview(part).obj
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", ())
    while isinstance(source, ndarray):
        if source.base is None:
            return bool(source.flags.owndata)
        source = source.base
    return type(source) is bytearray


class _Parts(dict[type, Callable[[Any], Any]]):
    """Both the pickler's file and its table of reducers, which fills as types are met.

    The pickler looks a type up just before it runs that type's code, and the code might refill a borrowed buffer. So
    borrowing empties the table, and the next lookup of such a type copies what is borrowed.
    """

    __slots__ = ("borrowed", "owner", "parts")
    owner: Owner
    parts: list[Any]
    borrowed: list[int]
    """Indices into `parts`."""

    def write(self, part: Any) -> None:
        if type(part) is bytearray and _thread._count():
            # The standard channels read it in one step, so another thread may change or resize it at any time. It may
            # have done so since the pickler wrote the length, at the end of the last part.
            part = bytes(part)
            self.parts[-1] = self.parts[-1][:-8] + len(part).to_bytes(8, "little")
        elif type(part) is not bytes:
            self.borrowed.append(len(self.parts))
            self.clear()
        self.parts.append(part)

    def seek(self, offset: int, whence: int) -> int:
        """With `truncate`, as much of a file as `attributes.append` needs. Both count within the last part."""
        assert whence == io.SEEK_END
        return len(self.parts[-1]) + offset

    def truncate(self, size: int) -> None:
        self.parts[-1] = self.parts[-1][:size]

    def copy_borrowed(self) -> None:
        for index in self.borrowed:
            self.parts[index] = bytes(pickle.PickleBuffer(self.parts[index]).raw())
        self.borrowed.clear()

    def __missing__(self, cls: type) -> Callable[[Any], Any]:
        if (entry := forking_table.get(cls)) in senders and cls in by_way["send"]:
            entry = None  # its reducer for our own channels comes first
        entry = entry or copyreg.dispatch_table.get(cls)
        if entry in senders:
            # A send may move a storage, and so free the memory under an array that does not own it.
            if not all(_owns_memory(self.parts[index]) for index in self.borrowed):
                self.copy_borrowed()
            if self.owner.postponed is None:
                self.owner.postponed = []
            self[cls] = entry = MethodType(senders[entry], self.owner)
            return entry
        if self.borrowed and not (_pickling_only_reads(cls) if entry is None else _only_reads(entry)):
            self.copy_borrowed()
        if entry is None:
            if issubclass(cls, type):  # the pickler writes a class by its name
                raise KeyError(cls)
            entry, reducers = _reduce_as_usual, by_way["send"]
            for base in cls.__mro__:
                if base in reducers:
                    entry = functools.partial(_reduce_kind, reducers[base], self.owner)
                    break
        self[cls] = entry
        return entry


def _reduce_kind(reducer: Callable[[Owner, Any], Any], owner: Owner, obj: object) -> Any:
    return _reduce_as_usual(obj) if (reduced := reducer(owner, obj)) is NotImplemented else reduced


class _Pickler(pickle.Pickler):
    """A class of our own, so that tracing can wrap its ``dump``."""

    __slots__ = ()


def _has_foreign_reducer(cls: type) -> bool:
    return cls in copyreg.dispatch_table or (cls in forking_table and forking_table[cls] not in senders)


def encode_in_parts(obj: object, owner: Owner) -> list[Any]:
    """The pickle as buffers that are yet to be joined. After a failure the owner keeps nothing."""
    if (cls := type(obj)) in shortcuts and not _has_foreign_reducer(cls) and (parts := shortcuts[cls](obj)):
        return parts
    file = _Parts()
    file.owner, file.parts, file.borrowed, owner.whole = owner, [], [], obj
    pickler = _Pickler(file, _PROTOCOL)
    pickler.dispatch_table = file
    try:
        pickler.dump(obj)
        if owner.postponed:
            file.copy_borrowed()
            attributes.append(pickler, owner, file)
    except BaseException:
        owner.discard()
        raise
    finally:
        owner.whole = None
    return file.parts


tracing.add(_Pickler, "dump", "pickle")
