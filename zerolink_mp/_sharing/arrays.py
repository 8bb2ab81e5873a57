"""The public call that makes a NumPy array in the pool."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

from .._base.extension import lib, native
from .._memory import family

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


def empty_array(shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike = float) -> NDArray[Any]:
    """As ``numpy.empty``, but born in the pool. It and its views are sent as the same memory, as a tensor is.

    A copy, or the result of arithmetic, is an ordinary array.
    """
    try:
        import numpy
    except ImportError as error:
        raise ImportError("empty_array() needs NumPy. Install it with: pip install numpy") from error
    sample = numpy.empty(0, dtype)  # NumPy settles what a dtype such as "S" or "(2,)f4" stands for
    if sample.dtype.hasobject:
        raise TypeError(
            f"empty_array() cannot share the dtype {sample.dtype}, whose items point into one process's memory. "
            "Use a dtype of fixed size, such as 'U32', or a SharedList."
        )
    try:
        sizes = numpy.empty(shape, []).shape + sample.shape[1:]  # items with no fields take no memory
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"empty_array() takes a size or a tuple of sizes as its shape, not {shape!r}: {error}"
        ) from None
    if (nbytes := math.prod(sizes) * sample.itemsize) > sys.maxsize:
        raise ValueError(f"empty_array() cannot make an array of shape {sizes}: no address space has {nbytes:,} bytes.")
    if not family.exists():
        raise RuntimeError(
            "empty_array() needs the pool, which is off in this process. Unset ZEROLINK_DISABLE, or see what "
            "`zerolink doctor` says. A tensor from zerolink_mp.empty() is shared either way."
        )
    if not nbytes:
        return numpy.empty(sizes, sample.dtype)
    from .._codec import shared_arrays

    lease = native.allocate(nbytes, lib.ZL_DATA)
    return shared_arrays.over(lease, numpy.ndarray, sizes, sample.dtype)  # type: ignore[no-any-return]
