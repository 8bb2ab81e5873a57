"""NumPy arrays as a kind. They are always copied."""

from typing import Any

from .kinds import register

_OWNING_BYTES = 1000  # up to this size, NumPy unpickles an array into memory of its own


def install() -> None:
    try:
        import numpy
    except ImportError:
        return

    def reduce(owner: object, array: Any) -> Any:
        """Pickles small and read-only arrays as the standard queue does.

        Under our protocol, 5, a read-only array would arrive read-only, and a small one as a view of the pickle.
        """
        as_standard = type(array) is numpy.ndarray and (array.nbytes <= _OWNING_BYTES or not array.flags.writeable)
        return array.__reduce__() if as_standard else NotImplemented

    register(numpy.ndarray, send_on_queue=reduce)
