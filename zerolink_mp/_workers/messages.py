"""What passes between a process pool and its workers. Each message is a tuple with the number of its task.

A task is ``(function, args, kwargs)``. An outcome is ``(True, value)`` or ``(False, error)``. The traceback of an error
goes ahead of it as ``(None, text)``, so that it arrives even if the error cannot be loaded.
"""

from __future__ import annotations

import importlib
import pickle
import sys
from multiprocessing import reduction
from types import BuiltinFunctionType, FunctionType
from typing import Any

from .._base.calls import Call
from .._base.extension import native
from .._codec import Message, encode_in_parts, standard

STOP = 0
"""The number of the message that tells a worker to exit."""

BACKLOG_BYTES = 16 << 20
"""About how much may wait in each direction, beyond one message for each worker."""

_NAMED = {FunctionType, BuiltinFunctionType, type}


class _Delegated(Message):
    def is_delegated(self) -> bool:
        return True


def _loads(data: bytes) -> Any:
    return reduction.ForkingPickler.loads(data)


def put_pickled(channel: native.Channel, number: int, item: tuple[Any, ...], delegated: bool = False) -> int:
    """As `native.put_numbered`, for any item. `delegated` says that this thread sends on behalf of another."""
    message = (_Delegated if delegated else Message)(channel.lease.pool)
    try:
        # A library may have changed ForkingPickler, such as to let a Pool run lambdas.
        sent = item if standard.is_unaltered() else Call(_loads, bytes(reduction.ForkingPickler.dumps(item)))
        parts = encode_in_parts(sent, message)
        parts.append(number.to_bytes(8, sys.byteorder))
        size_bytes = sum([memoryview(part).nbytes for part in parts])
        for lease in message.leases:
            size_bytes += lease.nbytes
        channel.put_pickle(parts, message.leases, None)
    except Exception:
        message.discard()
        raise
    finally:
        message.leases.clear()  # a traceback would keep them
    return size_bytes


def name_of(function: Any) -> tuple[str, str] | None:
    """A plain stand-in for a function that pickle would send by its name, so that its task may be plain as a whole."""
    if type(function) not in _NAMED or not standard.is_unaltered():
        return None
    try:
        module, name = function.__module__, function.__qualname__
        return (module, name) if getattr(sys.modules[module], name) is function else None
    except Exception:  # pickle will say what is wrong
        return None


def load_task(message: native.Lease) -> tuple[Any, Any, Any]:
    function, args, kwargs = pickle.loads(message)
    if type(function) is tuple:
        module, name = function
        function = getattr(sys.modules.get(module) or importlib.import_module(module), name)
    return function, args, kwargs
