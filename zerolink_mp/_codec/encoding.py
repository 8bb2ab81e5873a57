"""The pickler and the unpickler for what is split or stored. `parts` and `standard` pickle what is sent."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from .kinds import by_way, forking_table
from .owners import Aside, Owner, placeholder


class Encoder(pickle.Pickler):
    owner: Any

    def reducer_override(self, obj: Any) -> Any:
        owner, cls = self.owner, type(obj)
        reducers = by_way[owner.way]
        for base in cls.__mro__:
            if base in reducers:
                return reducers[base](owner, obj)
        return NotImplemented


def encode_into(file: Any, obj: object, owner: Owner, encoder_type: type[Encoder] = Encoder) -> None:
    """Writes a pickle of `obj`. After a failure the owner keeps nothing."""
    encoder = encoder_type(file, 5)
    encoder.owner = owner
    try:
        encoder.dump(obj)
    except BaseException:
        owner.discard()
        raise


def encode(obj: object, owner: Owner, encoder_type: type[Encoder] = Encoder) -> bytes:
    encode_into(file := io.BytesIO(), obj, owner, encoder_type)
    return file.getvalue()


class Decoder(pickle.Unpickler):
    """Loads what was encoded for an `Aside`, given what now stands for each of its items.

    What was encoded for any other owner needs no more than ``pickle.loads``.
    """

    def __init__(self, data: bytes, items: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._items = items

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._items.__getitem__ if found is placeholder else found


class _Survey(Aside):
    """It is also the pickler's file."""

    def __init__(self, wanted: type) -> None:
        super().__init__()
        self.wanted = wanted

    def write(self, part: object) -> None:
        pass


class _Surveyor(Encoder):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, self.owner.wanted):
            return self.owner.set_aside(obj)
        # A reducer in that table must not run: it may have an effect, such as handing out a descriptor.
        return (tuple, ()) if type(obj) in forking_table else NotImplemented


def survey(obj: object, cls: type) -> list[Any] | None:
    """The objects of `cls` that sending `obj` would meet, or None if it cannot be pickled. Nothing is sent."""
    try:
        encode_into(found := _Survey(cls), obj, found, _Surveyor)
    except Exception:
        return None
    return found.items
