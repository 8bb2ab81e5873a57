"""Timing the phases of a transfer, for our profiler and for torch's.

While neither listens, nothing of this is on a transfer's path: C finds no tracer, and the Python functions are not
wrapped.
"""

from __future__ import annotations

import functools
import multiprocessing.connection
import os
import threading
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from time import perf_counter_ns
from typing import Any

import torch

from .._memory import ENABLED, native
from .._tensors import pickling, torch_compat
from . import message

PHASES = ("allocate", "copy", "pickle", "wait", "rebuild")

Listener = Callable[[str, int, int], None]
"""Is told the name of a span that has ended, its nanoseconds, and those of them that were in no span within it."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.accounted_ns = 0
        # Weak, so that a span whose end an interrupt has skipped does not hide the phase for good.
        self.phases: dict[str, weakref.ref[Span]] = {}


_thread = _Thread()
_listeners: tuple[Listener, ...] = ()
_torch_listens = False
_added: list[tuple[object, str, str]] = []
_undo: list[Callable[[], None]] = []
_switching = threading.RLock()


class Span:
    """Starts when it is made, and ends when it is called."""

    __slots__ = ("__weakref__", "_accounted_ns", "_in_torch", "_listeners", "_name", "_start_ns")

    def __init__(self, name: str, label: str) -> None:
        self._name, self._listeners = name, _listeners
        self._in_torch = torch.profiler.record_function(label).__enter__() if torch_compat.is_profiling() else None
        self._accounted_ns = _thread.accounted_ns
        self._start_ns = perf_counter_ns()

    def __call__(self, took_place: bool = True) -> None:
        elapsed_ns = perf_counter_ns() - self._start_ns
        if self._in_torch is not None:
            self._in_torch.__exit__(None, None, None)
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
    return Span(name, name) if _listeners or torch_compat.is_profiling() else _nothing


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

    # A function that was not bound to instances must not become so.
    wrapper = (
        traced if hasattr(own or function, "__get__") and not isinstance(own, staticmethod) else staticmethod(traced)
    )

    def unwrap() -> None:
        if vars(owner).get(name) is not wrapper:
            return  # someone has wrapped it in turn
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)

    setattr(owner, name, wrapper)
    _undo.append(unwrap)


def _switch() -> None:
    """Only functions that no pickle names are wrapped: a pickle under way would not find the function it began with."""
    wanted = bool(_listeners) or _torch_listens
    if wanted and not _undo:
        _wrap(ForkingPickler, "dump", "pickle")
        _wrap(ForkingPickler, "loads", "rebuild")
        _wrap(multiprocessing.connection.Connection, "_poll", "wait", _would_block)
        _wrap(multiprocessing.connection.Connection, "_recv_bytes", "wait", _would_block)
        if ENABLED:
            _wrap(message._Pickler, "dump", "pickle")
            _wrap(pickling, "dumps_in", "pickle")
            native.bind(tracer=_begin_phase)
            _undo.append(lambda: native.bind(tracer=None))
        for target in _added:
            _wrap(*target)
    while _undo and not wanted:
        _undo.pop()()


def add(module: object, phases: dict[str, str]) -> None:
    """Gives phases to functions of a module that is loaded late, perhaps while a profile runs."""
    with _switching:
        for name, phase in phases.items():
            _added.append((module, name, phase))
            if _undo:
                _wrap(module, name, phase)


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


def _follow_torch(listens: bool) -> None:
    global _torch_listens
    with _switching:
        _torch_listens = listens
        _switch()


def _after_fork() -> None:
    """Nobody could read what a child added to its copy of the parent's profile."""
    global _listeners, _switching
    _listeners, _switching = (), threading.RLock()
    _thread.phases.clear()
    _follow_torch(False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
if ENABLED:
    torch_compat.follow_profiler(_follow_torch)
