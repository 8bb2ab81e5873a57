"""NumPy arrays over a block, which are sent as the same memory.

They are of no class of their own, so NumPy treats them as any other. What marks one is the chain of its bases, which
ends at a `_Memory`: each view has that chain, and no copy does. This module is loaded by the first such array in a
process, so that no other program's arrays pay for the check.
"""

from __future__ import annotations

import copyreg
from typing import Any

import numpy

from .._base.calls import Reduced
from .._base.extension import lib, native
from . import arrays, blocks
from .kinds import register
from .owners import Owner

_CLASSES = numpy.ndarray, numpy.recarray, numpy.matrix
"""ForkingPickler goes by the exact class. So that every channel does the same, a view of another class is copied."""


class _Memory:
    def __init__(self, lease: native.Lease) -> None:
        self._lease = lease
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (lease.nbytes,),
            "data": (lease.address, False),
        }


def over(lease: native.Lease, cls: Any, shape: Any, dtype: Any, offset: int = 0, strides: Any = None) -> Any:
    return numpy.ndarray.__new__(cls, shape, dtype, numpy.asarray(_Memory(lease)), offset, strides)


def rebuild(handle: bytes, writeable: bool, *layout: Any) -> Any:
    array = over(blocks.claim(handle, lib.ZL_DATA), *layout)
    array.flags.writeable = writeable
    return array


def _lease_under(array: Any) -> native.Lease | None:
    """A view by way of a memoryview or a record, or from ``as_strided``, has a link in its chain that is no array.

    The chain may end at any object with a buffer, whose own attribute `base` could mean anything.
    """
    source = array
    while type(source) is not _Memory:
        if type(source) is memoryview:
            source = source.obj
        elif isinstance(source, numpy.ndarray | numpy.void) or str(type(source).__module__).startswith("numpy."):
            source = getattr(source, "base", None)
        else:
            return None
    return source._lease


def _reduce_shared(owner: Owner, array: Any) -> Reduced | None:
    if type(array) not in _CLASSES or (lease := _lease_under(array)) is None or not array.nbytes:
        return None
    offset = array.__array_interface__["data"][0] - lease.address
    if not 0 <= offset < lease.nbytes:  # a copy that nditer is to write back has the original as its base
        return None
    native.count(lib.ZL_BYTES_NOT_COPIED, array.nbytes)
    layout = type(array), array.shape, array.dtype, offset, array.strides
    return rebuild, (owner.keep(lease), array.flags.writeable, *layout)


def _send(owner: Owner, array: Any) -> Any:
    """The pickler's protocol is unknown here, so any other array gets the reduction that suits them all."""
    return _reduce_shared(owner, array) or copyreg.dispatch_table.get(type(array), numpy.ndarray.__reduce__)(array)


def _send_on_queue(owner: Owner, array: Any) -> Any:
    return (array.base is not None and _reduce_shared(owner, array)) or arrays.reduce(owner, array)


for _cls in _CLASSES:
    register(_cls, send=_send, yields=True, send_on_queue=_send_on_queue)
