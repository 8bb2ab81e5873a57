"""The part of a context that makes locks, events and shared values. Their modules load on first use."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from multiprocessing import context
from typing import Any

from .._base import handlers
from .._base.errors import PoolExhaustedError
from .._memory.fallbacks import Fallback, count_fallback


class Primitives(context.BaseContext):
    def _make(self, name: str, ours: Callable[..., Any], *arguments: Any) -> Any:
        """Gives ours, or the standard one of that name if the pool is full or out of reach."""
        try:
            return ours(*arguments)
        except (PoolExhaustedError, OSError) as error:
            if handlers.raised(error):
                raise
            count_fallback(Fallback.standard_primitive)
            # From the base class, because install() puts these very methods into the standard contexts.
            standard = multiprocessing.get_context(self.get_context().get_start_method())
            return getattr(context.BaseContext, name)(standard, *arguments)

    def Lock(self) -> Any:
        from .locks import Lock

        return self._make("Lock", Lock)

    def RLock(self) -> Any:
        from .locks import RLock

        return self._make("RLock", RLock)

    def Semaphore(self, value: int = 1) -> Any:
        from .locks import Semaphore

        return self._make("Semaphore", Semaphore, value)

    def BoundedSemaphore(self, value: int = 1) -> Any:
        from .locks import BoundedSemaphore

        return self._make("BoundedSemaphore", BoundedSemaphore, value)

    def Event(self) -> Any:
        from .locks import Event

        return self._make("Event", Event)

    def Condition(self, lock: Any = None) -> Any:
        from .conditions import Condition

        return self._make("Condition", Condition, lock)

    def Barrier(self, parties: int, action: Callable[..., object] | None = None, timeout: float | None = None) -> Any:
        from .conditions import Barrier

        return self._make("Barrier", Barrier, parties, action, timeout)

    def RawValue(self, typecode_or_type: Any, *args: Any) -> Any:
        from .values import raw_value

        return self._make("RawValue", raw_value, typecode_or_type, *args)

    def RawArray(self, typecode_or_type: Any, size_or_initializer: Any) -> Any:
        from .values import raw_array

        return self._make("RawArray", raw_array, typecode_or_type, size_or_initializer)

    def Value(self, typecode_or_type: Any, *args: Any, lock: Any = True) -> Any:
        from .values import guarded

        return guarded(self.RawValue(typecode_or_type, *args), lock, self)

    def Array(self, typecode_or_type: Any, size_or_initializer: Any, *, lock: Any = True) -> Any:
        from .values import guarded

        return guarded(self.RawArray(typecode_or_type, size_or_initializer), lock, self)
