"""Reading this user's pools. Each is open only while it is read, so that a viewer keeps no finished job's memory."""

import collections
import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from ..._base.errors import HandleError
from ..._base.extension import lib
from ..._memory import census, discovery, family, folder, pool_files, registry
from ..._memory.pool import MemoryPool

_COMMAND_BYTES = 1024


class Process(NamedTuple):
    name: str
    command: str
    """The process chose its `name` and `command`, so escape both before printing them."""
    own_pid: int
    """Its pid in its own PID namespace, which the pool records. In a container, that is not the pid that we see."""
    pid_namespace: int = 0


class Reading(NamedTuple):
    at_seconds: float
    census: census.Census
    processes: dict[int, Process]
    """Those that have the pool open, whether or not they have used it."""
    names: dict[str, str]
    """Of queues, topics and caches, by their ids in the census. A program chose them, so escape these too."""


class Unreadable(NamedTuple):
    pool_id: int
    pids: list[int]
    reason: str


def pid_namespace(pid: int | str) -> int:
    """As the pool records it: 0 if /proc does not say."""
    try:
        return os.stat(f"/proc/{pid}/ns/pid").st_ino
    except OSError:
        return 0


def _describe(pid: int) -> Process:
    try:
        name = Path(f"/proc/{pid}/comm").read_bytes().removesuffix(b"\n")
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            command = file.read(_COMMAND_BYTES).rstrip(b"\0").replace(b"\0", b" ")
        nested = re.search(rb"^NSpid:.*\s(\d+)$", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    except OSError:
        return Process("", "", pid)
    own_pid = int(nested[1]) if nested else pid
    texts = name.decode(errors="backslashreplace"), command.decode(errors="backslashreplace")
    return Process(*texts, own_pid, pid_namespace(pid))


def _open(pool_id: int, paths: list[str]) -> int | None:
    for path in paths:
        if (fd := discovery.open_at(path, pool_id)) is not None:
            return fd
    return pool_files.find(pool_id)


def _take_census(pool_id: int, paths: list[str]) -> census.Census | None:
    """None if the pool has ended."""
    if (fd := _open(pool_id, paths)) is None:
        return None
    pool = MemoryPool.open(fd)
    try:
        return census.take(pool)
    finally:
        lib.zl_unuse_pool(pool.c)
        lib.zl_close_idle_pools()


def _pools_in_folder() -> list[int]:
    """The ids of those in ``ZEROLINK_DIR``, whose processes may be hidden in other containers."""
    files = []
    with contextlib.suppress(OSError):
        if (parent := folder.shared()) is not None and (directory := folder.find(parent)) is not None:
            try:
                files = os.listdir(directory)
            finally:
                os.close(directory)
    return [int(found[1], 16) for file in files if (found := re.fullmatch(f"{pool_files.PREFIX}([0-9a-f]+)", file))]


def _read_names() -> dict[int, dict[str, str]]:
    """By pool id. The pools are worth showing even if the names cannot be read."""
    names: dict[int, dict[str, str]] = collections.defaultdict(dict)
    with contextlib.suppress(OSError):
        for row in registry.listing():
            names[row.pool_id][f"{row.block}.{row.generation}"] = row.name
    return names


def read_pools(only_pid: int | None = None) -> tuple[dict[int, Reading], list[Unreadable]]:
    """The readings by pool id, and the pools that could not be read.

    This process's own descriptors are ignored, which leaves out the pool that it made by importing the package.
    """
    paths: dict[int, dict[int, str]] = collections.defaultdict(dict)
    for pool_id, path in discovery.open_descriptors():
        if (pid := int(path.split("/")[2])) != os.getpid():
            paths[pool_id][pid] = path
    own = family.home_so_far()
    for pool_id in _pools_in_folder():
        if own is None or pool_id != own.id:
            paths.setdefault(pool_id, {})
    readings, unreadable, names = {}, [], _read_names()
    for pool_id, by_pid in paths.items():
        if only_pid is not None and only_pid not in by_pid:
            continue
        try:
            found = _take_census(pool_id, list(by_pid.values()))
        except HandleError:
            reason = "it is still being made, or belongs to a release of zerolink_mp with another layout"
            unreadable.append(Unreadable(pool_id, sorted(by_pid), reason))
        except OSError as error:
            unreadable.append(Unreadable(pool_id, sorted(by_pid), str(error)))
        else:
            if found is not None:
                processes = {pid: _describe(pid) for pid in sorted(by_pid)}
                readings[pool_id] = Reading(time.monotonic(), found, processes, names[pool_id])
    return readings, unreadable
