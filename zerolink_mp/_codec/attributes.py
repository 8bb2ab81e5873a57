"""Attributes that travel if they can, and never fail the message: those of a tensor, which torch leaves behind.

A pickler cannot recover from an error, so they are left out until the rest of the message is done. Each then gets a
pickle of its own, a *piece*, which can be dropped at either end. A piece refers to the objects of the message and of
earlier pieces, so nothing is pickled twice, and an object keeps its identity.
"""

from __future__ import annotations

import copyreg
import io
import multiprocessing.queues
import pickle
from types import FunctionType
from typing import Any

from .._base import handlers
from .._base.calls import Call, Reduced
from .._memory.fallbacks import Fallback, count_fallback
from . import kinds
from .owners import Owner

_Place = tuple[int, int]
"""The number of a piece, and an index into its memo. Number 0 is the list of objects taken from the message."""

_SHORT_TEXT = 256


class _Piece:
    """What the two picklers below have in common."""

    dispatch_table: Any
    packer: _Packer
    deferred: dict[int, tuple[int, object]] | None
    """If not None, it collects by id the objects whose pickling has an effect. The piece has only their numbers."""

    def persistent_id(self, obj: object) -> _Place | int | None:
        if (place := self.packer.place_of(obj)) is not None:
            return place
        if id(obj) in self.packer.unpicklable:
            raise pickle.PicklingError("this object has failed before")
        if self.deferred is not None and _has_effect(obj):
            return self.deferred.setdefault(id(obj), (len(self.deferred), obj))[0]
        return None


class _Quick(_Piece, pickle.Pickler):
    pass


class _Careful(_Piece, pickle._Pickler):
    """Written in Python, so it can note each object on the way to an error. No later attribute walks those again."""

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        try:
            super().save(obj, save_persistent_id)  # type: ignore[misc, unused-ignore]
        except RecursionError:  # which is no fault of the object that it happens at
            raise
        except Exception:
            self.packer.unpicklable[id(obj)] = obj
            raise


def _has_effect(obj: object) -> bool:
    """ForkingPickler's reducers move memory or hand out descriptors, except those for methods and partial functions."""
    return (type(obj) in kinds.forking_table and not callable(obj)) or issubclass(
        type(obj), multiprocessing.queues.Queue
    )


class _Packer:
    def __init__(self, pickler: pickle.Pickler, owner: Owner) -> None:
        self.unpicklable: dict[int, object] = {}
        self._owner, self._in_message = owner, pickler.memo.copy()
        self._from_message: list[object] = []
        self._places: dict[int, _Place] = {}
        self._memos: list[Any] = []  # they also keep their objects alive, so that no id is reused
        self._table = {**copyreg.dispatch_table, **kinds.forking_table}
        kinds.bind(self._table, owner)

    def place_of(self, obj: object) -> _Place | None:
        if (place := self._places.get(id(obj))) is None and id(obj) in self._in_message:
            place = self._places[id(obj)] = 0, len(self._from_message)
            self._from_message.append(obj)
        return place

    def pack(self) -> Call:
        packed = []
        for obj, name, value in self._owner.postponed or ():  # it grows, as attributes bring tensors that have more
            if (place := self.place_of(obj)) is not None and (pieces := self._try(value)) is not None:
                packed.append((place, name, pieces))
            else:
                count_fallback(Fallback.attribute_dropped)
        return Call(unpack, self._from_message, packed)

    def _try(self, value: object) -> tuple[bytes, bytes] | None:
        """The objects with an effect get a piece of their own, which is made only once the rest is known to pickle."""
        deferred: dict[int, tuple[int, object]] = {}
        handle_count = len(self._owner.handles)
        try:
            structure, structure_memo = self._dump(value, deferred)
            effects, effects_memo = self._dump([obj for _, obj in deferred.values()], None) if deferred else (b"", {})
        except Exception as error:
            if handlers.raised(error):
                raise
            self._owner.discard(handle_count)
            self.unpicklable[id(value)] = value
            return None
        for memo in (effects_memo, structure_memo):
            self._memos.append(memo)
            for key, (index, obj) in memo.items():
                # A piece that does not load takes with it those that refer to it, so mere names are not shared.
                if not (issubclass(type(obj), type | FunctionType) or (type(obj) is str and len(obj) < _SHORT_TEXT)):
                    self._places[key] = len(self._memos), index
        return effects, structure

    def _dump(self, value: object, deferred: dict[int, tuple[int, object]] | None) -> tuple[bytes, Any]:
        pickler = (_Careful if self.unpicklable else _Quick)(file := io.BytesIO(), pickle.DEFAULT_PROTOCOL)
        pickler.packer, pickler.deferred, pickler.dispatch_table = self, deferred, self._table
        pickler.dump(value)
        return file.getvalue(), pickler.memo.copy()  # type: ignore[union-attr, unused-ignore]


class Trailer:
    """Pickles as the call that sets the postponed attributes. `pickler` must have finished the message by then."""

    def __init__(self, pickler: pickle.Pickler, owner: Owner) -> None:
        self._pickler, self._owner = pickler, owner

    def __reduce__(self) -> Reduced:
        # The pickler's memo keeps this object, so a reference back would keep the message until a collection.
        pickler, owner = vars(self).pop("_pickler"), self._owner
        try:
            return _Packer(pickler, owner).pack().__reduce__() if owner.postponed else (tuple, ())
        finally:
            owner.postponed = None


def append(pickler: pickle.Pickler, owner: Owner, file: Any) -> None:
    """Extends the finished pickle in `file` by the trailer, so that a message with no attributes pays nothing for it.

    A STOP is the last byte of a frame, whose length is already written. So another opcode takes its place.
    """
    _replace_stop(file, pickle.NONE)
    pickle.Pickler.dump(pickler, Trailer(pickler, owner))
    _replace_stop(file, pickle.POP)
    file.write(pickle.POP + pickle.STOP)


def _replace_stop(file: Any, opcode: bytes) -> None:
    file.truncate(file.seek(-1, io.SEEK_END))
    file.write(opcode)


class _Loader(pickle.Unpickler):
    memos: list[Any]
    deferred: list[object]

    def persistent_load(self, reference: _Place | int) -> Any:
        return self.deferred[reference] if isinstance(reference, int) else self.memos[reference[0]][reference[1]]


def _load(piece: bytes, memos: list[Any], deferred: list[object]) -> Any:
    loader = _Loader(io.BytesIO(piece))
    loader.memos, loader.deferred = memos, deferred
    value = loader.load() if piece else []
    memos.append(loader.memo.copy())
    return value


def unpack(from_message: list[object], packed: list[tuple[_Place, str, tuple[bytes, bytes]]]) -> None:
    memos: list[Any] = [from_message]
    for (number, index), name, (effects, structure) in packed:
        memo_count = len(memos) + 2
        try:
            value = _load(structure, memos, _load(effects, memos, []))
            # What the receiver's own __setstate__ has set stays, as it does under torch.
            vars(memos[number][index]).setdefault(name, value)
        except Exception as error:
            if handlers.raised(error):
                raise
            memos += [{}] * (memo_count - len(memos))
            count_fallback(Fallback.attribute_dropped)
