"""NumPy arrays as a kind. They are always copied, except those of `shared_arrays`."""

import pickle
import sys
from typing import Any

from .kinds import register

_OWNING_BYTES = 1000  # up to this size, NumPy unpickles an array into memory of its own


def reduce(owner: object, array: Any) -> Any:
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
    if not (flags := array.flags).forc and dtype.kind in "biufc" and pickle.DEFAULT_PROTOCOL < 5:
        array = array.copy("C")
    elif not (flags.forc and flags.writeable):
        return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if _is_number(dtype) and array.flags.c_contiguous:
        return ndarray, (array.shape, dtype.str, pickle.PickleBuffer(array))
    return array.__reduce_ex__(5)


def _is_number(dtype: Any) -> bool:
    """Whether the dtype's string says all about it. Its full pickle would take longer than a small array's bytes."""
    return dtype.isbuiltin == 1 and dtype.kind in "biufc"  # type: ignore[no-any-return]


def install() -> None:
    """Torch has imported NumPy by now, if it is installed."""
    if (numpy := sys.modules.get("numpy")) is not None:
        register(numpy.ndarray, send_on_queue=reduce)
