"""The tasks for which the pool has no room, each in a file in memory.

Results go by `spill`, whose sender waits for one reader. A task may be read again after its worker's death, so its file
stays open until it has an outcome.
"""

from __future__ import annotations

import pickle
from typing import IO, Any

from .._base.calls import Call
from .._base.errors import PoolExhaustedError
from .._base.extension import native
from .._channels import spill
from .._memory.fallbacks import Fallback, count_fallback
from .messages import Numbered


class TaskFiles(dict[int, IO[bytes]]):
    """By the task's number."""

    def put(self, to: Numbered, parts: list[Any], leases: list[native.Lease]) -> None:
        file, path, name = spill.write_file("task", parts)
        self.drop(to.number)  # that of an earlier try
        self[to.number] = file
        count_fallback(Fallback.item_not_pooled)
        to.put_pickle([pickle.dumps(Call(_fetch, path, name))], leases, None)

    def drop(self, number: int) -> None:
        if (file := self.pop(number, None)) is not None:
            with file:
                file.truncate(0)  # a process that has been forked meanwhile has it open too


def _fetch(path: str, name: str) -> Any:
    if (fd := spill.open_file(path, name)) is None:
        raise PoolExhaustedError(
            "cannot receive a task: the pool has no room for it, and the worker cannot open its parent's descriptors. "
            "Raise the limit with zerolink_mp.configure(limit=...) or ZEROLINK_LIMIT."
        )
    with open(fd, "rb") as file:
        return pickle.load(file)
