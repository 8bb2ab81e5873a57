"""NumPy arrays that were born in the pool, and that their sender gives away, so that they need no copy.

They stay values. The sender cannot reach one after the send, and the receiver maps it copy-on-write, so that even a
child that it forks shares no writes with it.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from .._base.calls import Reduced
from .._base.extension import lib, native
from .._memory import private_maps
from .._memory.fallbacks import Fallback, count_fallback
from . import blocks
from .owners import Owner

_MOST_MAPPINGS = 256  # a program may keep every batch, and a process can have only so many mappings

given: dict[int, weakref.ref[Any]] = {}
"""By id, the arrays of the last call that have yet to be sent."""
_mapped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@functools.cache
def _bind() -> None:
    # Torch has imported NumPy by now, if it is installed. The module moved in NumPy 2.
    for name in ("numpy.core._multiarray_umath", "numpy._core._multiarray_umath"):
        if "_ARRAY_API" in (core := getattr(sys.modules.get(name), "__dict__", {})):
            return native.bind_numpy(core["_ARRAY_API"], core["ndarray"])


def _alone_has_its_memory(array: Any) -> bool:
    """It owns the memory, or is the only view of an array that does and that nothing else refers to."""
    if array.base is None:
        return bool(array.flags.owndata)
    return type(array.base) is type(array) and sys.getrefcount(array.base) == 2 and array.base.flags.owndata


def call_and_give(function: Callable[[Any], Any], argument: Any) -> Any:
    """Calls the function with NumPy's allocator in the pool. The caller must send the result and drop it, untouched."""
    _bind()
    given.clear()
    result = native.call_with_arrays(function, argument, found := list[Any]())
    for array in found:
        if _alone_has_its_memory(array) and not weakref.getweakrefcount(array):
            given[id(array)] = weakref.ref(array)
    return result


def reduce(owner: Owner, array: Any) -> Reduced | None:
    """For a contiguous array whose dtype's string says all about it. None if it has to be copied."""
    if (reference := given.pop(id(array), None)) is None or reference() is None:  # a dead one's id may be reused
        return None
    if (lease := native.lease_born_at(array.ctypes.data)) is None or lease.nbytes != array.nbytes:
        return None
    native.count(lib.ZL_BYTES_NOT_COPIED, array.nbytes)
    return rebuild, (owner.keep(lease), type(array), array.shape, array.dtype.str, array.strides)


def _buffer_over(lease: native.Lease) -> Any:
    if len(_mapped) < _MOST_MAPPINGS:
        try:
            (buffer,) = private_maps.buffers_over([lease])
            return _mapped.setdefault(id(buffer), buffer)
        except OSError:
            pass
    count_fallback(Fallback.array_not_mapped)
    return bytearray(lease)


def rebuild(handle: bytes, cls: Any, shape: tuple[int, ...], dtype: str, strides: tuple[int, ...]) -> Any:
    return cls(shape, dtype, _buffer_over(blocks.claim(handle, lib.ZL_DATA)), 0, strides)
