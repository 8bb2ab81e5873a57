"""The kinds in ForkingPickler, through which all the standard library's channels send.

Its table is used, and not an `Encoder`, so that an object of no kind costs no call into Python.
"""

import io
import multiprocessing.queues
import pickle
import sys
import threading
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from types import MethodType
from typing import Any, NoReturn

from .._base import tracing
from .._base.calls import Call
from .._base.errors import HandleError, PoolExhaustedError
from . import kinds, routes
from .owners import Owner, Scope, StartingProcess


def _dump_for(owner: Owner, pickler: Any, obj: object) -> None:
    """Each ForkingPickler has its own copy of the table, so binding the reducers to an owner there affects no other."""
    table, senders = pickler.dispatch_table, kinds.senders
    ours = {cls: entry for cls in tuple(kinds.entries) if (entry := table.get(cls)) in senders}
    for cls, entry in ours.items():
        table[cls] = MethodType(senders[entry], owner)
    try:
        pickle.Pickler.dump(pickler, obj)
    except BaseException:
        owner.discard()
        raise
    finally:
        table.update(ours)


def dumps(obj: object, owner: Owner) -> memoryview:
    """As ``ForkingPickler.dumps``, for a standard channel whose owner we know."""
    buffer = io.BytesIO()
    _dump_for(owner, ForkingPickler(buffer), obj)
    return buffer.getbuffer()


def _dump(pickler: ForkingPickler, obj: object) -> None:
    """Becomes ``ForkingPickler.dump``, whose caller names no owner."""
    owner: Owner
    if (route := routes.find(None)) is not None:
        owner = Scope(route.scope, delegated=True)
        owner.substitute = route.substitute_in(obj)
    else:
        owner = Owner() if (popen := context.get_spawning_popen()) is None else StartingProcess(popen)
    _dump_for(owner, pickler, obj)


def _is_feeder_that_drops_failures() -> bool:
    """A standard queue's feeder thread only prints an error. That of ProcessPoolExecutor fails the future instead."""
    default_handler = multiprocessing.queues.Queue._on_queue_feeder_error  # type: ignore[attr-defined]
    return any(argument is default_handler for argument in getattr(threading.current_thread(), "_args", ()))


def _raise(error: Exception) -> NoReturn:
    raise error


def install() -> None:
    standard_dumps = ForkingPickler.dumps.__func__  # type: ignore[attr-defined]

    def dumps(cls: type, obj: object, protocol: int | None = None) -> Any:
        """A feeder thread has nobody to raise to, so there the receiver gets the error in place of the message."""
        try:
            return standard_dumps(cls, obj, protocol)
        except Exception as error:
            if (route := routes.find(None)) is not None:
                return standard_dumps(cls, route.report_of_failure(obj), protocol)
            if isinstance(error, PoolExhaustedError | HandleError) and _is_feeder_that_drops_failures():
                return standard_dumps(cls, Call(_raise, error), protocol)
            raise

    ForkingPickler.dump = _dump  # type: ignore[method-assign, assignment]
    ForkingPickler.dumps = classmethod(dumps)  # type: ignore[method-assign, assignment]
    kinds.enter_forking_table()


tracing.add(sys.modules[__name__], "dumps", "pickle")
