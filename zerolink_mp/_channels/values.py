"""Value and Array: the standard library's ctypes objects and wrappers, over memory in the pool."""

from __future__ import annotations

import ctypes
from multiprocessing import sharedctypes
from typing import Any

from .._base.calls import Reduced
from .._base.extension import lib, native
from .._codec import Block

_standard: Any = sharedctypes  # its stubs leave out the parts that are used here


class _Memory:
    """Stands for the standard library's ``BufferWrapper``. Each view of the memory keeps its block."""

    def __init__(self, lease: native.Lease) -> None:
        self._lease = lease

    def create_memoryview(self) -> memoryview:
        return memoryview(self._lease)

    def __reduce__(self) -> Reduced:
        return _Memory, (Block(self._lease, lib.ZL_CTYPES),)


def _ctype(typecode_or_type: Any) -> Any:
    return _standard.typecode_to_type.get(typecode_or_type, typecode_or_type)


def _zeroed(ctype: Any) -> Any:
    lease = native.allocate(ctypes.sizeof(ctype), lib.ZL_CTYPES)
    ctypes.memset(lease.address, 0, lease.nbytes)
    return _standard.rebuild_ctype(ctype, _Memory(lease), None)


def raw_value(typecode_or_type: Any, *args: Any) -> Any:
    value = _zeroed(_ctype(typecode_or_type))
    value.__init__(*args)
    return value


def raw_array(typecode_or_type: Any, size_or_initializer: Any) -> Any:
    if isinstance(size_or_initializer, int):
        return _zeroed(_ctype(typecode_or_type) * size_or_initializer)
    return raw_value(_ctype(typecode_or_type) * len(size_or_initializer), *size_or_initializer)


def guarded(raw: Any, lock: Any, ctx: Any) -> Any:
    """Applies the `lock` argument of Value and Array."""
    if lock is False:
        return raw
    if lock in (True, None):
        lock = ctx.RLock()
    elif not hasattr(lock, "acquire"):
        raise AttributeError(f"{lock!r} has no method 'acquire'. Give `lock` a Lock, an RLock, True or False.")
    return _standard.synchronized(raw, lock, ctx)
