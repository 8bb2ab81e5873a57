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
    if type(array) is sys.modules["numpy"].ndarray and array.nbytes > _OWNING_BYTES and array.dtype.isnative:
        if (flags := array.flags).forc:
            if flags.writeable:
                return array.__reduce_ex__(5)
        elif array.dtype.kind in "biufc" and pickle.DEFAULT_PROTOCOL < 5:
            return array.copy("C").__reduce_ex__(5)
    return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def install() -> None:
    """Torch has imported NumPy by now, if it is installed."""
    if (numpy := sys.modules.get("numpy")) is not None:
        register(numpy.ndarray, send_on_queue=reduce)
