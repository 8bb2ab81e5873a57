"""Telling an exception that a signal handler raised from one that the interrupted code raised itself.

The type says nothing, since both may raise a TimeoutError, and trying again would repeat an item's side effects. But a
handler runs as a call on top of the code that it interrupts, so its frame is in the traceback.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import signal
import sys
import traceback
from types import CodeType, FrameType


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _is_handlers(frame: FrameType) -> bool:
    """A handler may have replaced itself, or rebound its arguments, so either of two signs is enough."""
    if str(frame.f_globals.get("__name__")).startswith("zerolink_mp."):
        return False  # and reading the variables of the frame that has caught the error would make a cycle with it
    names, rest_name, _, values = inspect.getargvalues(frame)
    rest = values.get(rest_name) if rest_name else None
    arguments = [*map(values.get, names), *(rest if type(rest) is tuple else ())]
    if frame.f_back and any(type(a) is int and b is frame.f_back for a, b in itertools.pairwise(arguments)):
        return True  # called with a signal's number and the frame that it interrupted
    if type(rest) is tuple:
        return False  # the code of a decorator's wrapper is shared by all the functions that it wraps
    return any(frame.f_code is _code_of(signal.getsignal(number)) for number in signal.valid_signals())


def raised(error: BaseException) -> bool:
    """Whether a signal handler raised `error`. Python's own handler for Ctrl-C has no frame."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, KeyboardInterrupt) or any(map(_is_handlers, frames))


def caused(error: BaseException) -> bool:
    """Also true if the interrupted code caught a handler's exception and raised `error` in its place.

    Until `error` is caught, Python knows which exception was being handled before it. Later, that one counts too.
    """
    seen = {id(sys.exception())} - {id(error)}
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        if raised(link):
            return True
        seen.add(id(link))
        link = link.__context__
    return False
