"""Where the time of this process's transfers goes."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

from ._base import tracing
from ._timings import Report, Timing, Timings

__all__ = ["Report", "Timing", "profile", "span"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class profile:
    """Times the phases of transfers (allocate, copy, pickle, wait, rebuild) and each `span`, on all threads.

    It sees this process only. Profiles may overlap, and one that is entered again adds to what it has.
    """

    def __init__(self) -> None:
        self._timings = Timings()
        self._running = False

    def __enter__(self) -> Self:
        if self._running:
            raise RuntimeError("this profile is running already. To nest profiles, call profile() for each.")
        self._running = True
        tracing.listen(self._add)
        return self

    def __exit__(self, *exception: object) -> None:
        self._running = False
        tracing.stop_listening(self._add)

    def _add(self, name: str, elapsed_ns: int, self_ns: int) -> None:
        if self._running:
            self._timings.add(name, elapsed_ns, self_ns)

    def report(self) -> Report:
        """The spans that have ended so far: the phases in their order, then the others, with the longest first."""
        timings = self._timings.by_name()
        phases = [(phase, timings.pop(phase)) for phase in tracing.PHASES if phase in timings]
        return Report([*phases, *sorted(timings.items(), key=lambda item: -item[1].total_seconds)])


class span:
    """Times your own code, as a context manager or a decorator, in each running `profile` and in ``torch.profiler``."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f'span() takes a name, not a {type(name).__name__}. Write span("load") or @span("load").')
        if not name or not name.isprintable():
            raise ValueError(f'span() takes a name of printable characters, such as "load", not {name!r}')
        self._name = name
        self._ends: dict[int, list[Callable[[], None]]] = {}

    def __enter__(self) -> None:
        self._ends.setdefault(threading.get_ident(), []).append(tracing.begin(self._name))

    def __exit__(self, *exception: object) -> None:
        # A generator may be finished by another thread than the one that began it.
        thread = threading.get_ident() if threading.get_ident() in self._ends else next(iter(self._ends))
        ends = self._ends[thread]
        end = ends.pop()
        if not ends:
            del self._ends[thread]
        end()

    def __call__(self, function: _Function) -> _Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"span() cannot decorate a generator function, whose call returns before any of its code has run. "
                f"Put `with span({self._name!r}):` around the work inside it."
            )
        name = self._name

        @functools.wraps(function)
        def timed(*arguments: Any, **keywords: Any) -> Any:
            end = tracing.begin(name)
            try:
                return function(*arguments, **keywords)
            finally:
                end()

        @functools.wraps(function)
        async def timed_coroutine(*arguments: Any, **keywords: Any) -> Any:
            with span(name):
                return await function(*arguments, **keywords)

        return cast(_Function, timed_coroutine if inspect.iscoroutinefunction(function) else timed)
