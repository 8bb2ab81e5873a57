"""What a worker of a process pool runs."""

from __future__ import annotations

import itertools
import os
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from multiprocessing.pool import MaybeEncodingError, _helper_reraises_exception  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from .._base.errors import PoolExhaustedError
from .._base.extension import native
from .._channels import spill
from .._channels.queues import Queue
from . import lifeline, messages

_SMALL_BYTES = 4096  # results up to this size need no bound of their own, since the parent bounds the tasks


class Duty(NamedTuple):
    initializer: Callable[..., object] | None
    initargs: Iterable[Any]
    most_tasks: int | None
    for_executor: bool
    """An executor reports any exception. A Pool lets SystemExit and KeyboardInterrupt end the worker."""


def serve(given_end: Connection, tasks: Queue, results: Queue, duty: Duty, workers: int) -> None:
    end = lifeline.tie(given_end)
    try:
        if duty.initializer is not None:
            duty.initializer(*duty.initargs)
    except BaseException:
        _report_failure(end)
        raise
    os.write(end, lifeline.READY)
    inbox, outbox = tasks._channel, results._channel
    for done in itertools.count() if duty.most_tasks is None else range(duty.most_tasks):
        try:
            while (task := native.take_numbered(inbox, True)) is None:
                pass
        except (PoolExhaustedError, OSError):
            if not done:  # then a replacement is unlikely to do better
                _report_failure(end)
            raise
        if task[0] == messages.STOP:
            return
        size_bytes = _run(task[0], task[1], outbox, duty.for_executor)
        # The result goes first, so that a death in between cannot lose the task. The parent ignores such a claim.
        if not inbox.finish(task[1], False):
            return  # the task has timed out and the parent is about to kill us, so begin no other
        del task
        if size_bytes > _SMALL_BYTES:
            native.wait_for_length(outbox, max(workers, messages.most_waiting(size_bytes)))


def _report_failure(end: int) -> None:
    os.write(end, traceback.format_exc().encode(errors="replace")[-lifeline.REPORT_BYTES :])


def _run(number: int, message: native.Lease, outbox: native.Channel, for_executor: bool) -> int:
    """Returns the size of the outcome that it has sent."""
    function, reported = None, BaseException if for_executor else Exception
    try:
        function, args, kwargs = messages.load_task(message)
        outcome = True, function(*args, **kwargs)
    except reported as error:
        if function is not _helper_reraises_exception:  # that raises an error of the parent's own iterable
            _send_traceback(outbox, number, error)
        outcome = False, error.with_traceback(None)
    try:
        return native.put_numbered(outbox, number, outcome) or _put_pickled(outbox, number, outcome)
    except reported as error:
        if outcome[0]:
            _send_traceback(outbox, number, error)
        return _put_pickled(outbox, number, (False, error if for_executor else MaybeEncodingError(error, outcome[1])))


def _put_pickled(outbox: native.Channel, number: int, outcome: tuple[bool | None, Any]) -> int:
    to = messages.Numbered(outbox, number)
    try:
        return messages.put_pickled(to, outcome, spill.put)
    except PoolExhaustedError:
        native.wait_for_length(outbox, 0)  # unread results may be what takes the room
    return messages.put_pickled(to, outcome, spill.put)


def _send_traceback(outbox: native.Channel, number: int, error: BaseException) -> None:
    note = None, "".join(traceback.format_exception(error))
    if not native.put_numbered(outbox, number, note):
        _put_pickled(outbox, number, note)
