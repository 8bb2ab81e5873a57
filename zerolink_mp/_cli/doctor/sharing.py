"""The check of the folder in which programs find names, and in which containers find each other's pools."""

import os
import re
import stat
from pathlib import Path

from ... import _memory
from ..._base.extension import lib
from ..._base.settings import format_size
from ..._memory import folder, pool_files, registry
from ..._tensors import devices
from .trial import Finding, Status

_IN_MEMORY = ("tmpfs", "ramfs")
_LOW_ROOM_BYTES = 256 << 20
_TMPFS_REMEDY = "Mount a tmpfs there: in Compose a volume of type tmpfs, in Kubernetes an emptyDir with medium: Memory."


def _file_system(path: str) -> str:
    device = os.stat(path).st_dev
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    found = re.search(rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (\S+)", mounts, re.MULTILINE)
    return found[1] if found else "a file system of unknown type"


def _try_a_name() -> str | None:
    """What went wrong, if anything."""
    name = os.urandom(8).hex()
    try:
        entries = [registry.open_block("trial", name, lib.ZL_DATA, lambda: _memory.block_with(b"x")) for _ in "ab"]
        for end in entries[0].open_bell():
            os.close(end)
    except OSError as error:
        return str(error).rstrip(".")
    return "a name was made twice, so file locks do not work there" if entries[1].made else None


def folder_check() -> Finding:
    parent = folder.parent()
    if not devices.host.has_pool:
        return Finding(Status.ABSENT, f"Not tried: there is no pool in {parent!r}. See the pool check.")
    if (fault := _try_a_name()) is not None:
        # A job that uses no names does not need the usual folder.
        status = Status.FAILED if folder.shared() else Status.WARNING
        return Finding(status, f"Names do not work: {fault}.", f"Set {folder.VARIABLE} to a folder on a tmpfs.")
    mode = os.stat(parent).st_mode
    if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
        detail = f"Any user may rename what is in {parent!r}, and so hide this user's names, though not read them."
        return Finding(
            Status.WARNING, detail, "Give it the mode 1777 or 700, or let no other user's container mount it."
        )
    if not folder.shared():
        return Finding(Status.OK, f"Names work, in {parent!r}. Other containers see nothing without {folder.VARIABLE}.")
    kind, room = _file_system(parent), pool_files.room()
    state = f"Names and pools are in {parent!r}, on {kind}" + (f", with {format_size(room[0])} free." if room else ".")
    if kind not in _IN_MEMORY:
        return Finding(Status.WARNING, f"{state} Tensors get written to its disk, which is slow.", _TMPFS_REMEDY)
    if room and room[0] < _LOW_ROOM_BYTES:
        return Finding(Status.WARNING, f"{state} All the programs' tensors must fit in that.", "Raise its size.")
    return Finding(Status.OK, state)
