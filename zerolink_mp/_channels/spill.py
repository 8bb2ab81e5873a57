"""Sending an item for which the pool has no room, as the standard SimpleQueue would have carried it.

The pickle goes into a file in memory, and the message says where its sender has that open. So the sender waits until a
reader has loaded it, as it would wait for a pipe to be read.
"""

from __future__ import annotations

import os
import pickle
from typing import IO, Any

from .._base import handlers, memfd
from .._base.calls import Call
from .._base.errors import PoolExhaustedError
from .._base.extension import lib, native
from .._codec import blocks
from .._memory import discovery
from .._memory.fallbacks import Fallback, count_fallback
from .._memory.pool import MemoryPool
from . import pressure

ABSENT = object()
"""What the message decodes as if its sender has given up or died. The reader passes over it."""

_WAITING, _LOADED, _UNREACHABLE = b"w", b"l", b"u"  # what the receipt says


def write_file(label: str, parts: list[Any]) -> tuple[IO[bytes], str, str]:
    """A file in memory with the joined parts, and the path and the name by which `open_file` finds it."""
    name = f"zerolink-{label}-{os.urandom(8).hex()}"
    file = open(memfd.create(name), "wb", buffering=0)  # noqa: SIM115
    try:
        with open(file.fileno(), "wb", closefd=False) as writer:
            writer.writelines(pickle.PickleBuffer(part).raw() for part in parts)
    except BaseException:
        file.close()
        raise
    return file, f"/proc/{os.getpid()}/fd/{file.fileno()}", name


def open_file(path: str, name: str) -> int | None:
    """A descriptor for another process's file, or None if that is closed or out of reach."""
    try:
        return discovery.reopen(path, lambda link: name in link)
    except PermissionError:
        return None


def put(channel: native.Channel, parts: list[Any], leases: list[native.Lease]) -> None:
    receipt = native.new_message(channel.lease, [_WAITING])
    state = memoryview(receipt)
    file, path, name = write_file("item", parts)
    with file:
        note = Call(_fetch, path, name, receipt.name(b""))
        channel.put_pickle([pickle.dumps(note)], [*leases, receipt], None)
        count_fallback(Fallback.item_not_pooled)
        pool = MemoryPool(receipt.pool)
        pressure.wait_until(lambda: state != _WAITING or not pool.is_shared(receipt.block), channel.ringer)
    if state == _UNREACHABLE:
        raise PoolExhaustedError(
            "cannot send an item: the pool has no room for it, and its reader cannot open this process's descriptors. "
            "Raise the limit with zerolink_mp.configure(limit=...) or ZEROLINK_LIMIT."
        )


def _fetch(path: str, name: str, receipt: bytes) -> Any:
    # The sender waits while we have the receipt, so the traceback of an item that fails to load must not keep it.
    with memoryview(blocks.claim(receipt, lib.ZL_MESSAGE)) as state:
        if (fd := open_file(path, name)) is None:
            state[:] = _UNREACHABLE
            return ABSENT
        try:
            with open(fd, "rb") as file:
                item = pickle.load(file)
        except Exception as error:
            if not handlers.caused(error):  # a process that was forked meanwhile has the receipt too
                state[:] = _LOADED
            raise
        state[:] = _LOADED  # only now, because a signal handler that raises in here puts the message back
        return item
