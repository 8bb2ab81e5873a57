"""Our reducers' place in ForkingPickler, through which every standard channel sends."""

from __future__ import annotations

import io
import multiprocessing.queues
import pickle
import threading
from collections.abc import Callable
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions as torch_reductions

from .._errors import HandleError, PoolExhaustedError
from .._memory import arguments
from .._memory.family import Call
from . import rebuild, worker
from .reduce import Block, Envelope, Reduced


# The registered reducers. They run only under a pickler that borrows ForkingPickler's table: `dump` gives each pickle
# an envelope of its own, and so does our Queue.
def reduce_tensor(tensor: torch.Tensor) -> Reduced:
    return Envelope().reduce_tensor(tensor)


def reduce_storage(storage: torch.UntypedStorage) -> Reduced:
    return Envelope().reduce_storage(storage)


def reduce_block(block: Block) -> Reduced:
    return Envelope().reduce_block(block)


REDUCERS: dict[type, Callable[[Any], Reduced]] = {
    torch.Tensor: reduce_tensor,
    torch.nn.Parameter: reduce_tensor,
    torch.UntypedStorage: reduce_storage,
    Block: reduce_block,
}

# The Envelope method that stands for each reducer. Torch's are here because a library may run init_reductions() again.
# A reducer that the user has registered is left alone.
ENVELOPE_METHODS: dict[object, str] = {
    reducer: reducer.__name__
    for reducer in (*REDUCERS.values(), torch_reductions.reduce_tensor, torch_reductions.reduce_storage)
}


def _dump_in(envelope: Envelope, pickler: Any, obj: object, trim_slices: bool = False) -> None:
    table = pickler.dispatch_table
    registered = {kind: table[kind] for kind in REDUCERS if table.get(kind) in ENVELOPE_METHODS}
    for kind, reducer in registered.items():
        table[kind] = getattr(envelope, ENVELOPE_METHODS[reducer])
    if trim_slices and torch.Tensor in registered:
        table[torch.Tensor] = worker.SliceTrimmer(envelope, obj).reduce_tensor
    try:
        pickle.Pickler.dump(pickler, obj)
    except BaseException:
        envelope.discard()
        raise
    finally:
        table.update(registered)


def dumps_in(envelope: Envelope, obj: object) -> memoryview:
    buffer = io.BytesIO()
    _dump_in(envelope, ForkingPickler(buffer), obj)
    return buffer.getbuffer()


def _dump(pickler: ForkingPickler, obj: object) -> None:
    if (loader := worker.current()) and loader.is_feeder_thread():
        _dump_in(Envelope(loader.scope), pickler, obj, trim_slices=True)
        return
    envelope = Envelope()
    _dump_in(envelope, pickler, obj)
    if envelope.handles and (popen := context.get_spawning_popen()) is not None:
        arguments.end_with_process(popen, envelope.handles)


def _is_feeder_that_drops_failures() -> bool:
    """ProcessPoolExecutor's feeder has a handler of its own, which fails the future."""
    default_handler = multiprocessing.queues.Queue._on_queue_feeder_error  # type: ignore[attr-defined]
    return any(argument is default_handler for argument in getattr(threading.current_thread(), "_args", ()))


def register() -> None:
    for kind, reducer in REDUCERS.items():
        ForkingPickler.register(kind, reducer)


def install() -> None:
    standard_dumps = ForkingPickler.dumps.__func__  # type: ignore[attr-defined]

    def dumps(cls: type, obj: object, protocol: int | None = None) -> Any:
        """A feeder thread has nobody to raise to, so there the receiver gets the error in place of the message."""
        try:
            return standard_dumps(cls, obj, protocol)
        except Exception as error:
            if (loader := worker.current()) and loader.is_feeder_thread():
                return standard_dumps(cls, loader.report_of_failure(obj), protocol)
            if isinstance(error, PoolExhaustedError | HandleError) and _is_feeder_that_drops_failures():
                return standard_dumps(cls, Call(rebuild.failure, error), protocol)
            raise

    ForkingPickler.dump = _dump  # type: ignore[method-assign, assignment]
    ForkingPickler.dumps = classmethod(dumps)  # type: ignore[method-assign, assignment]
    register()
