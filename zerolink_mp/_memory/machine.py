"""How much memory the machine and this process's cgroups allow.

A write to a memfd does not fail when memory runs out: the OOM killer ends a process instead. So the pool checks these
figures before it grows. Checking reserves nothing, and others may take the memory a moment later.
"""

import functools
import os
from pathlib import Path
from typing import NamedTuple

from . import pool_files

# The fields of `_Cgroup` after the folder, by the type of the mounted file system.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class _Cgroup(NamedTuple):
    folder: Path
    limit_file: str
    usage_file: str
    stat_prefix: str

    def limit_bytes(self) -> int | None:
        text = _read(self.folder / self.limit_file).strip()
        return int(text) if text.isdigit() and int(text) < 1 << 60 else None

    def headroom_bytes(self) -> int | None:
        limit, usage = self.limit_bytes(), _read(self.folder / self.usage_file).strip()
        if limit is None or not usage.isdigit():
            return None
        stat = _read(self.folder / "memory.stat")
        reclaimable = sum(_field(stat, f"{self.stat_prefix}{kind}_file ") or 0 for kind in ("active", "inactive"))
        return limit - int(usage) + reclaimable


def _read(path: Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""


def _field(text: str, label: str) -> int | None:
    _, found, rest = f"\n{text}".partition(f"\n{label}")
    return int(rest.split(maxsplit=1)[0]) if found else None


@functools.cache
def _cgroups(proc: Path) -> list[_Cgroup]:
    """This process's memory cgroup and then its ancestors, under cgroup v1 or v2."""
    paths = {}
    for line in _read(proc / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    cgroups = []
    for line in _read(proc / "self/mountinfo").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        kind = source[0] if source else ""
        if kind not in paths or (kind == "cgroup" and "memory" not in source[-1].split(",")):
            continue
        # A container may see only its own part of the tree.
        below = paths[kind].relative_to(mount[3]) if paths[kind].is_relative_to(mount[3]) else Path()
        cgroups += [_Cgroup(mount[4] / folder, *_FILES[kind]) for folder in (below, *below.parents)]
    return cgroups


@functools.cache
def _limiting_cgroups(proc: Path) -> list[_Cgroup]:
    return [cgroup for cgroup in _cgroups(proc) if cgroup.limit_bytes() is not None]


def oom_kills(proc: Path = Path("/proc")) -> int:
    """How many processes the OOM killer has ended in the nearest cgroup that keeps count."""
    for cgroup in _cgroups(proc):
        for name in ("memory.events", "memory.oom_control"):  # of cgroup v2 and v1
            if (count := _field(_read(cgroup.folder / name), "oom_kill ")) is not None:
                return count
    return 0


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


def capacity_bytes(proc: Path = Path("/proc")) -> int:
    """The machine's memory, or the tightest cgroup limit."""
    return min([physical_bytes(), *filter(None, (cgroup.limit_bytes() for cgroup in _limiting_cgroups(proc)))])


def headroom(proc: Path = Path("/proc")) -> tuple[int, str]:
    """The bytes that can still be had, counting cache that the kernel would give up, and whose limit that is."""
    meminfo = _read(proc / "meminfo")
    available = _field(meminfo, "MemAvailable:")
    machine = physical_bytes() if available is None else 1024 * (available + (_field(meminfo, "SwapFree:") or 0))
    rooms = [(machine, "the machine")]
    for cgroup in _limiting_cgroups(proc):
        if (room := cgroup.headroom_bytes()) is not None:
            rooms.append((max(room, 0), "the memory cgroup"))
    if (space := pool_files.room()) is not None:
        rooms.append((space[0], "the file system of ZEROLINK_DIR"))
    return min(rooms)


def thread_status(thread_id: int) -> str:
    """Empty if there is no such thread."""
    return _read(Path(f"/proc/{thread_id}/status"))


def largest_file_bytes() -> int | None:
    """What ``ulimit -f`` allows, or None without that limit."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return None if limit == resource.RLIM_INFINITY else limit
