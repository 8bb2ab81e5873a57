"""What passes between a process pool and its workers. Each message is a tuple with the number of its task.

A task is ``(function, args, kwargs)``. An outcome is ``(True, value)`` or ``(False, error)``. The traceback of an error
goes ahead of it as ``(None, text)``, so that it arrives even if the error cannot be loaded.

A long pickle lies in a block of its own, or in a file if the pool has no room, and the message only says where. So a
reader that cannot map it still learns which task has failed.
"""

from __future__ import annotations

import importlib
import pickle
import sys
from collections.abc import Callable
from multiprocessing import connection, queues, reduction
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from .._base.calls import Call
from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._codec import Message, encode_in_parts, out_of_band, standard

STOP = 0
"""The number of the message that tells a worker to exit."""

BACKLOG_BYTES = 16 << 20
"""About how much may wait in each direction, beyond one message for each worker."""

# A short message may take the pool a few MiB past its limit. Tasks must leave some of that for their results.
_SHORT_BYTES = lib.ZL_ERRAND_BYTES - 8
_SHORT_BACKLOG_BYTES = 2 << 20

_NAMED = {FunctionType, BuiltinFunctionType, type}


class _Delegated(Message):
    def is_delegated(self) -> bool:
        return True


class Numbered(NamedTuple):
    """As much of a channel as `spill.put` needs, for one task."""

    channel: native.Channel
    number: int

    @property
    def lease(self) -> native.Lease:
        return self.channel.lease

    @property
    def ringer(self) -> int:
        return self.channel.ringer

    def put_pickle(self, parts: list[Any], leases: list[native.Lease], timeout: None) -> None:
        self.channel.put_pickle([*parts, self.number.to_bytes(8, sys.byteorder)], leases, timeout)


Spill = Callable[[Any, list[Any], list["native.Lease"]], None]
"""Sends a pickle's parts around the pool, given a `Numbered` and the leases that the message is to keep."""


def most_waiting(size_bytes: int) -> int:
    """How many messages of that size may wait in each direction."""
    return (BACKLOG_BYTES if size_bytes > _SHORT_BYTES else _SHORT_BACKLOG_BYTES) // size_bytes


def _library_pickler() -> Any:
    """None, unless a library has changed how the standard pools pickle, such as to let them run lambdas."""
    module: Any = queues if vars(connection)["_ForkingPickler"] is reduction.ForkingPickler else connection
    return None if standard.is_unaltered(module) else module._ForkingPickler


def _loads(data: bytes) -> Any:
    return (_library_pickler() or pickle).loads(data)


def put_pickled(to: Numbered, item: tuple[Any, ...], spill: Spill, delegated: bool = False) -> int:
    """As `native.put_numbered`, for any item. `delegated` says that this thread sends on behalf of another."""
    message = (_Delegated if delegated else Message)(to.lease.pool)
    try:
        sent = item if (pickler := _library_pickler()) is None else Call(_loads, bytes(pickler.dumps(item)))
        parts = encode_in_parts(sent, message)
        size_bytes = pickle_bytes = sum([memoryview(part).nbytes for part in parts])
        for lease in message.leases:
            size_bytes += lease.nbytes
        if pickle_bytes <= _SHORT_BYTES:
            to.put_pickle(parts, message.leases, None)
        elif (place := _set_apart(to, parts, message)) is not None:
            to.put_pickle([pickle.dumps(place)], message.leases, None)
        else:
            spill(to, parts, message.leases)
            size_bytes = BACKLOG_BYTES  # so that few files are open at a time
    except Exception:
        message.discard()
        raise
    finally:
        message.leases.clear()  # a traceback would keep them
    return size_bytes


def _set_apart(to: Numbered, parts: list[Any], message: Message) -> list[Any] | None:
    parts, sizes = out_of_band.split(parts)
    try:
        return [message.keep(native.new_message(to.lease, parts)), sizes]
    except PoolExhaustedError:
        return None


def load(message: native.Lease) -> Any:
    item = pickle.loads(message)
    return out_of_band.loads(native.claim(item[0], lib.ZL_MESSAGE), item[1]) if type(item) is list else item


def name_of(function: Any) -> tuple[str, str] | None:
    """A plain stand-in for a function that pickle would send by its name, so that its task may be plain as a whole."""
    if type(function) not in _NAMED or _library_pickler() is not None:
        return None
    try:
        module, name = function.__module__, function.__qualname__
        return (module, name) if getattr(sys.modules[module], name) is function else None
    except Exception:  # pickle will say what is wrong
        return None


def load_task(message: native.Lease) -> tuple[Any, Any, Any]:
    function, args, kwargs = load(message)
    if type(function) is tuple:
        module, name = function
        function = getattr(sys.modules.get(module) or importlib.import_module(module), name)
    return function, args, kwargs
