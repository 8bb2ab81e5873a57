"""NumPy arrays as a kind. They are always copied, except those of `shared_arrays` and `given_arrays`."""

import pickle
import sys
from typing import Any

from . import given_arrays
from .kinds import register
from .owners import Owner

_OWNING_BYTES = 1000  # up to this size, NumPy unpickles an array into memory of its own
_BORROWED_BYTES = 64 << 10  # from this size, the pickler too leaves a buffer as a part of its own
_BEFORE_SHAPE = pickle.PROTO + b"\5" + pickle.GLOBAL + b"numpy\nndarray\n" + pickle.MARK
_AFTER_BYTES = pickle.TUPLE3 + pickle.REDUCE + pickle.STOP


def reduce(owner: Owner, array: Any) -> Any:
    """An array arrives as it does through the standard queue, whose protocol is older than ours.

    Ours, 5, saves copies. But it would keep an array read-only, in a foreign byte order or with its axes permuted in
    memory, and make a small one a view of the pickle.
    """
    if type(array) is not (ndarray := sys.modules["numpy"].ndarray) or not (dtype := array.dtype).isnative:
        return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if array.nbytes <= _OWNING_BYTES:
        if pickle.DEFAULT_PROTOCOL >= 5:
            return array.__reduce_ex__(5)
        # NumPy's own state, for an empty array that is made without looking up a helper.
        return ndarray, (0,), array.__reduce__()[2]
    if not ((flags := array.flags).forc and flags.writeable):
        if dtype.kind not in "biufc" or pickle.DEFAULT_PROTOCOL >= 5:
            return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        array = array.copy("A")  # unlike the older protocol's copy, this one lets other threads run
    if given_arrays.given and _is_number(dtype) and (reduced := given_arrays.reduce(owner, array)):
        return reduced
    if _is_number(dtype) and array.flags.c_contiguous:
        return ndarray, (array.shape, dtype.str, pickle.PickleBuffer(array))
    return array.__reduce_ex__(5)


def _shortcut(array: Any) -> list[Any] | None:
    """The pickle that `reduce` leads to, for an array that was just made.

    Making it has emptied the CPU's caches, so a Pickler would take half as long as the copy of a megabyte.
    """
    if array.nbytes < _BORROWED_BYTES or not _is_number(dtype := array.dtype) or id(array) in given_arrays.given:
        return None
    if not ((flags := array.flags).owndata and flags.c_contiguous and flags.writeable):
        return None
    shape = (pickle.INT + b"%d\n") * array.ndim % array.shape + pickle.TUPLE
    rest = pickle.UNICODE + dtype.str.encode() + b"\n" + pickle.BYTEARRAY8 + array.nbytes.to_bytes(8, "little")
    return [_BEFORE_SHAPE + shape + rest, array, _AFTER_BYTES]


def _is_number(dtype: Any) -> bool:
    """Whether the dtype's string says all about it. Its full pickle would take longer than a small array's bytes."""
    return dtype.isbuiltin == 1 and dtype.kind in "biufc"


def install() -> None:
    """Torch has imported NumPy by now, if it is installed."""
    if (numpy := sys.modules.get("numpy")) is not None:
        register(numpy.ndarray, send_on_queue=reduce, shortcut=_shortcut)
