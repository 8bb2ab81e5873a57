"""The contexts while the pool is off: those of the standard library, with a clear error for what they lack."""

from __future__ import annotations

import contextlib
import multiprocessing.pool
import multiprocessing.queues
import operator
import queue
from multiprocessing import context
from typing import Any, NoReturn


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} needs zerolink_mp's memory pool, which is off in this process. "
        "Leave it out, or unset ZEROLINK_DISABLE. `zerolink doctor` says why the pool is off."
    )


class Queue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    def claim(self, block: bool = True, timeout: float | None = None) -> NoReturn:
        refuse("claim()")

    def fileno(self) -> int:
        return self._reader.fileno()  # type: ignore[attr-defined, no-any-return]

    def get_many(self, max_items: int, timeout: float | None = None) -> list[Any]:
        if (most := operator.index(max_items)) < 1:
            raise ValueError(f"max_items must be at least 1, not {most}")
        items = [self.get(timeout=timeout)]
        with contextlib.suppress(queue.Empty, EOFError):
            while len(items) < most:
                items.append(self.get_nowait())
        return items

    async def get_async(self) -> NoReturn:
        refuse("get_async()")

    async def put_async(self, obj: object) -> NoReturn:
        refuse("put_async()")


class JoinableQueue(Queue, multiprocessing.queues.JoinableQueue):  # type: ignore[type-arg]
    pass


class Pool(multiprocessing.pool.Pool):
    def __init__(self, *args: Any, retries: int = 0, **keywords: Any) -> None:
        self._state = multiprocessing.pool.INIT  # for __del__
        if retries:
            refuse("retries")
        super().__init__(*args, **keywords)

    def imap(self, *args: Any, buffersize: int | None = None, **keywords: Any) -> Any:
        return super().imap(*args, **keywords) if buffersize is None else refuse("buffersize")

    def imap_unordered(self, *args: Any, buffersize: int | None = None, **keywords: Any) -> Any:
        return super().imap_unordered(*args, **keywords) if buffersize is None else refuse("buffersize")


class _Context(context.BaseContext):
    def get_context(self, method: str | None = None) -> Any:
        return self if method is None else DefaultContext().get_context(method)

    def Queue(self, maxsize: int = 0) -> Any:
        return Queue(maxsize, ctx=self.get_context())

    def JoinableQueue(self, maxsize: int = 0) -> Any:
        return JoinableQueue(maxsize, ctx=self.get_context())

    def Pool(self, *args: Any, **keywords: Any) -> Any:
        return Pool(*args, context=self.get_context(), **keywords)


class DefaultContext(_Context):
    """Follows the start method that the program has set."""

    def get_context(self, method: str | None = None) -> Any:
        standard = multiprocessing.get_context(method)
        return _contexts.get(type(standard), standard)


# Which of them exist depends on the system. Each needs a name here, to be pickled.
_contexts = {}
for _name in ("ForkContext", "SpawnContext", "ForkServerContext"):
    if (_base := getattr(context, _name, None)) is not None:
        globals()[_name] = type(_name, (_Context, _base), {})
        _contexts[_base] = globals()[_name]()
