"""Timing the phases of a transfer, for our profiler and for a mirror, which is torch's.

While neither listens, tracing costs a transfer nothing: the C code has no tracer bound, and no Python function is
wrapped.
"""

from __future__ import annotations

import functools
import multiprocessing.connection
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from multiprocessing.reduction import ForkingPickler
from time import perf_counter_ns
from typing import Any

from . import forks
from .extension import native

PHASES = ("allocate", "copy", "pickle", "wait", "rebuild")

Listener = Callable[[str, int, int], None]
"""Called at the end of a span with its name, its nanoseconds, and those of them that no inner span accounts for."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.accounted_ns = 0
        # The open span of each phase. Weak, because Ctrl-C can skip a span's end, and the phase must not stay open.
        self.phases: dict[str, weakref.ref[Span]] = {}


_thread = _Thread()
_listeners: tuple[Listener, ...] = ()
_mirror_listens = False
_undo: list[Callable[[], None]] = []
_switching = threading.RLock()

is_mirroring: Callable[[], bool] = bool
"""Whether the mirror is recording now."""
mirrored_span: Callable[[str], AbstractContextManager[Any]] = nullcontext
"""Makes a span of that name in the mirror."""


class Span:
    """Starts when it is made, and ends when it is called."""

    __slots__ = ("__weakref__", "_accounted_ns", "_listeners", "_mirrored", "_name", "_start_ns")

    def __init__(self, name: str, label: str) -> None:
        self._name, self._listeners = name, _listeners
        self._mirrored = mirrored_span(label).__enter__() if is_mirroring() else None
        self._accounted_ns = _thread.accounted_ns
        self._start_ns = perf_counter_ns()

    def __call__(self, took_place: bool = True) -> None:
        elapsed_ns = perf_counter_ns() - self._start_ns
        if self._mirrored is not None:
            self._mirrored.__exit__(None, None, None)
        if took_place:
            # The spans of coroutines overlap without nesting, and a generator may end on another thread.
            self_ns = min(max(elapsed_ns - (_thread.accounted_ns - self._accounted_ns), 0), elapsed_ns)
            _thread.accounted_ns += self_ns
            for listener in self._listeners:
                listener(self._name, elapsed_ns, self_ns)


def _nothing(took_place: bool = True) -> None:
    pass


def begin(name: str) -> Callable[[], None]:
    """Starts a span of the user's."""
    return Span(name, name) if _listeners or is_mirroring() else _nothing


def _begin_phase(phase: str) -> Callable[..., None]:
    """A phase within itself, such as the rebuilding of each tensor of a message, is part of the outer one."""
    phases = _thread.phases
    if (outer := phases.get(phase)) and outer() is not None:
        return _nothing
    span = Span(phase, f"zerolink_mp::{phase}")
    phases[phase] = weakref.ref(span)

    def end(took_place: bool = True) -> None:
        phases.pop(phase, None)
        span(took_place)

    return end


def _would_block(connection: Any, timeout_or_size: object = None) -> bool:
    return timeout_or_size != 0 and not multiprocessing.connection.wait([connection], 0)


def _wrap(owner: Any, name: str, phase: str, only_if: Callable[..., bool] | None = None) -> None:
    function, own = getattr(owner, name), vars(owner).get(name)

    @functools.wraps(function)
    def traced(*arguments: Any, **keywords: Any) -> Any:
        end = _begin_phase(phase) if only_if is None or only_if(*arguments) else _nothing
        try:
            return function(*arguments, **keywords)
        finally:
            end()

    # A Python function gets `self` when it is called on an instance. If the original did not, the wrapper must not.
    wrapper = (
        traced if hasattr(own or function, "__get__") and not isinstance(own, staticmethod) else staticmethod(traced)
    )

    def unwrap() -> None:
        if vars(owner).get(name) is not wrapper:
            return  # another library has wrapped our wrapper, and would lose its own
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)

    setattr(owner, name, wrapper)
    _undo.append(unwrap)


# Only functions that no pickle names may be listed: pickle refuses a function that is no longer found under its name.
_points: list[tuple[Any, ...]] = [
    (ForkingPickler, "dump", "pickle"),
    (ForkingPickler, "loads", "rebuild"),
    (multiprocessing.connection.Connection, "_poll", "wait", _would_block),
    (multiprocessing.connection.Connection, "_recv_bytes", "wait", _would_block),
]


def _switch() -> None:
    """Puts the wrappers and the C tracer in place if anybody listens, and takes them away if nobody does."""
    wanted = bool(_listeners) or _mirror_listens
    if wanted and not _undo:
        for point in _points:
            _wrap(*point)
        if native is not None:
            native.bind(tracer=_begin_phase)
            _undo.append(lambda: native.bind(tracer=None))
    while _undo and not wanted:
        _undo.pop()()


def add(owner: object, name: str, phase: str, only_if: Callable[..., bool] | None = None) -> None:
    """Times a function of a module or a class as `phase`, in those calls whose arguments satisfy `only_if`."""
    with _switching:
        _points.append((owner, name, phase, only_if))
        if _undo:  # a profile is running
            _wrap(owner, name, phase, only_if)


def listen(listener: Listener) -> None:
    global _listeners
    with _switching:
        _listeners = (*_listeners, listener)
        _switch()


def stop_listening(listener: Listener) -> None:
    global _listeners
    with _switching:
        _listeners = tuple(other for other in _listeners if other != listener)
        _switch()


def follow_mirror(listens: bool) -> None:
    global _mirror_listens
    with _switching:
        _mirror_listens = listens
        _switch()


@forks.in_child
def _stop_tracing() -> None:
    """A child would add to its own copy of the parent's profile, which nobody reads."""
    global _listeners, _switching
    _listeners, _switching = (), threading.RLock()
    _thread.phases.clear()
    follow_mirror(False)
