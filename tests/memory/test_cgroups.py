"""Limits and headroom, read from made-up /proc and cgroup trees, since a test may not make real cgroups."""

import pytest
import torch
from support import GIB, MIB, mp

machine = mp._memory.machine

FILES = {
    "cgroup2": ("0::{path}", "rw", "memory.max", "memory.current", "", "max"),
    "cgroup": (
        "4:memory:{path}",
        "rw,memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_",
        2**63 - 4096,
    ),
}


def make_proc(root, kind, *, path="/job/task", mounted="/", limit=GIB, usage=900 * MIB, available=8 * GIB):
    """The limit is on /job, the parent of the process's own cgroup."""
    line, options, limit_file, usage_file, prefix, unlimited = FILES[kind]
    proc, tree = root / "proc", root / "cgroup"
    job = tree / "job" if mounted == "/" else tree
    (proc / "self").mkdir(parents=True)
    (job / "task").mkdir(parents=True)
    (proc / "self/cgroup").write_text(f"7:cpu:/other\n{line.format(path=path)}\n")
    (proc / "self/mountinfo").write_text(f"30 20 0:26 {mounted} {tree} rw shared:4 - {kind} cgroup {options}\n")
    (proc / "meminfo").write_text(f"MemFree: 1 kB\nMemAvailable: {available // 1024} kB\nSwapFree: 0 kB\n")
    (job / "task" / limit_file).write_text(f"{unlimited}\n")
    (job / limit_file).write_text(f"{limit}\n")
    (job / usage_file).write_text(f"{usage}\n")
    (job / "memory.stat").write_text(f"{prefix}inactive_file {100 * MIB}\n{prefix}active_file {10 * MIB}\nshmem 5\n")
    return proc


@pytest.mark.parametrize("mounted", ["/", "/job"], ids=["host", "container"])
@pytest.mark.parametrize("kind", FILES)
def test_an_ancestor_limit_counts_and_file_cache_is_room(tmp_path, kind, mounted):
    proc = make_proc(tmp_path, kind, mounted=mounted)
    assert machine.capacity_bytes(proc) == GIB
    assert machine.headroom(proc) == ((1024 - 900 + 110) * MIB, "the memory cgroup")


def test_the_machine_counts_when_it_is_tighter(tmp_path):
    assert machine.headroom(make_proc(tmp_path, "cgroup2", available=5 * MIB)) == (5 * MIB, "the machine")


def test_the_pool_refuses_to_grow_past_the_cgroup_and_small_messages_still_pass(tmp_path, monkeypatch):
    proc, headroom = make_proc(tmp_path, "cgroup2", usage=GIB + 100 * MIB), machine.headroom
    monkeypatch.setattr(machine, "headroom", lambda: headroom(proc))
    queue, tensor = mp.Queue(), torch.ones(4 * MIB)
    with pytest.raises(mp.PoolExhaustedError, match="the memory cgroup has only 10 MiB left"):
        queue.put(tensor)
    queue.put("no room")
    assert queue.get_nowait() == "no room"
    assert not mp.is_pooled(tensor) and tensor.min() == 1
