"""The kinds in ForkingPickler, through which all the standard library's channels send.

Its table is used, and not an `Encoder`, so that an object of no kind costs no call into Python.
"""

import io
import multiprocessing.connection
import multiprocessing.queues
import operator
import pickle
import sys
import threading
from multiprocessing import context, reduction
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from .._base import tracing
from .._base.calls import Call
from .._base.errors import HandleError, PoolExhaustedError
from . import attributes, kinds, routes
from .owners import Owner, Scope, StartingProcess, Stranger

# As they were before our import. Another library may have replaced any of them by then.
_init_before: Any = ForkingPickler.__init__
_dump_before: Any = ForkingPickler.dump
_dumps_before: Any = ForkingPickler.dumps

_connection: Any = multiprocessing.connection


def _is_standard(function: object) -> bool:
    return getattr(function, "__globals__", None) is vars(reduction)


_standard_init = _init_before if _is_standard(_init_before) and _dump_before is pickle.Pickler.dump else None
_new_pickler, _init_pickler, _dump_pickler = pickle.Pickler.__new__, pickle.Pickler.__init__, pickle.Pickler.dump


class _Thread(threading.local):
    is_in_dumps = False


_thread = _Thread()


def _owner_of_thread(obj: object) -> Owner:
    """The standard library names no owner, so it is worked out from the calling thread."""
    if (route := routes.find(None)) is None:
        return Owner() if (popen := context.get_spawning_popen()) is None else StartingProcess(popen)
    owner = Scope(route.scope, delegated=True)
    owner.substitute = route.substitute_in(obj)
    return owner


def _dumps(cls: Any, obj: object, protocol: int | None = None, _owner: Owner | None = None) -> Any:
    """Becomes ``ForkingPickler.dumps``. Every message of every standard channel pays for each line here."""
    owner, file = _owner, io.BytesIO()
    try:
        if cls.__init__ is not _standard_init or cls.dump is not _dump:
            owner = owner or _owner_of_thread(obj)
            _dump_altered(cls(file, protocol), obj, owner, file)
            return file.getbuffer()
        entries, common = cls._extra_reducers, cls._copyreg_dispatch_table

        def send(item: object) -> Any:
            nonlocal owner
            if (sender := kinds.senders.get(entry := entries[type(item)])) is None:
                return entry(item)
            if owner is None:
                owner = _owner_of_thread(obj)
            if owner.postponed is None:
                owner.postponed, owner.whole = [], obj
            return sender(owner, item)

        # The table that __init__ would make. Starting from a copy of the larger one saves more than our own work costs.
        table = entries.copy()
        table |= common
        if len(table) != len(entries) + len(common):
            table |= entries
        for kind in kinds.classes:
            if kind in entries:
                table[kind] = send
        _init_pickler(pickler := _new_pickler(cls), file, protocol)
        pickler.dispatch_table = table
        _dump_pickler(pickler, obj)
        if owner is not None and owner.postponed:
            attributes.append(pickler, owner, file)
        return file.getbuffer()
    except BaseException as error:
        if owner is not None:
            owner.discard()
        if _owner is not None or (report := _report_of(error, obj)) is None:
            raise
        return _dumps(cls, report, protocol, Owner())


def _dump_altered(pickler: Any, obj: object, owner: Owner, file: io.BytesIO) -> None:
    """For a subclass, and while a library or the profiler has wrapped a method. Their code must run."""
    kinds.bind(pickler.dispatch_table, owner)
    owner.postponed, owner.whole, pickler._zerolink_has_owner = [], obj, True
    pickler.dump(obj)
    if owner.postponed:
        attributes.append(pickler, owner, file)


def _dumps_of_a_library(cls: Any, obj: object, *arguments: Any, **keywords: Any) -> Any:
    """Becomes ``ForkingPickler.dumps`` if another library has replaced that. It may call ``dump``, or may not."""
    call = _dumps_before if getattr(_dumps_before, "__self__", None) is None else _dumps_before.__func__.__get__(cls)
    was_in_dumps, _thread.is_in_dumps = _thread.is_in_dumps, True
    try:
        return call(obj, *arguments, **keywords)
    except Exception as error:
        if (report := _report_of(error, obj)) is None:
            raise
        return call(report, *arguments, **keywords)
    finally:
        _thread.is_in_dumps = was_in_dumps


_installed_dumps: Any = classmethod(_dumps)


def is_unaltered(module: Any = _connection) -> bool:
    """Whether a channel may pickle by itself. If a library has changed ForkingPickler, its code must run.

    `module` is that of the standard channel, where a library may also have put another class in its place.
    """
    own = vars(module._ForkingPickler)  # torch.compile would misjudge the identity of a bound method's function
    if own.get("dumps") is not _installed_dumps or own.get("__init__") is not _standard_init:
        return False
    if "reducer_override" in own or "persistent_id" in own:
        return False
    dump: Any = own.get("dump")
    return dump is _dump or (getattr(dump, "__globals__", None) is vars(tracing) and dump.__wrapped__ is _dump)


def dumps(obj: object, owner: Owner) -> memoryview:
    """As ``ForkingPickler.dumps``, for a standard channel whose owner we know."""
    return _dumps(ForkingPickler, obj, None, owner)  # type: ignore[no-any-return]


def _dump(pickler: Any, obj: object) -> None:
    """Becomes ``ForkingPickler.dump``. Apart from ``dumps``, the standard library calls it only to start a process."""
    if hasattr(pickler, "_zerolink_has_owner"):
        _dump_before(pickler, obj)
        return
    owner: Owner
    if (popen := context.get_spawning_popen()) is not None:
        # The file is out of our reach, so the place for attributes is made before it is known to be needed.
        owner = StartingProcess(popen)
        owner.postponed, owner.whole = [], obj
        obj = Call(operator.getitem, (obj, attributes.Trailer(pickler, owner)), 0)
    else:
        owner = _owner_of_thread(obj) if _thread.is_in_dumps else Stranger()
    unbound = kinds.bind(table := pickler.dispatch_table, owner)
    try:
        _dump_before(pickler, obj)
    except BaseException:
        owner.discard()
        raise
    finally:
        table.update(unbound)


def _report_of(error: BaseException, obj: object) -> object:
    """A feeder thread has nobody to raise to, so there the receiver gets this in place of the message. Else None."""
    if isinstance(error, Exception) and (route := routes.find(None)) is not None:
        return route.report_of_failure(obj)
    if isinstance(error, PoolExhaustedError | HandleError) and _is_feeder_that_drops_failures():
        return Call(_raise, error)
    return None


def _is_feeder_that_drops_failures() -> bool:
    """A standard queue's feeder thread only prints an error. That of ProcessPoolExecutor fails the future instead."""
    default_handler = multiprocessing.queues.Queue._on_queue_feeder_error  # type: ignore[attr-defined]
    return any(argument is default_handler for argument in getattr(threading.current_thread(), "_args", ()))


def _raise(error: Exception) -> NoReturn:
    raise error


def install() -> None:
    ours: Any = _dumps if _is_standard(_dumps_before) else _dumps_of_a_library
    # torch.compile finds a method again by its function's name.
    _dump.__name__, ours.__name__ = "dump", "dumps"
    ForkingPickler.dump = _dump  # type: ignore[method-assign]
    method: Any = _installed_dumps if ours is _dumps else classmethod(ours)
    ForkingPickler.dumps = method  # type: ignore[method-assign]
    kinds.enter_forking_table()


tracing.add(sys.modules[__name__], "dumps", "pickle")
