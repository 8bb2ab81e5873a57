"""The checks that need no GPU. Each runs in a process of its own, with a new pool."""

import importlib
import mmap
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ... import _memory, _wiring
from ..._base.errors import PoolExhaustedError
from ..._base.extension import lib
from ..._base.settings import flag_from_environment, format_size
from ..._compat import probe
from ..._memory import discovery, folder, machine
from ..._memory.pool import MemoryPool
from ..._sharing.control import configure, empty_cache, stats
from ..._sharing.tensors import empty, is_pooled, share
from ..._tensors import devices
from .trial import START_METHOD, Finding, Status

_MIB = 1 << 20
_LOW_HEADROOM_BYTES = 256 * _MIB
_SANDBOX_REMEDY = "If this is a sandbox with a kernel of its own, use the default runtime or set ZEROLINK_DISABLE=1."
_CONTEXT: Any = _wiring.get_context(START_METHOD)


def _start(target: Callable[..., object], *arguments: object, duplex: bool = False) -> tuple[Any, Any]:
    """Runs ``target(*arguments, connection)`` in a child. Returns the child, and the other end of the connection."""
    ours, theirs = _CONTEXT.Pipe(duplex)
    process = _CONTEXT.Process(target=target, args=(*arguments, theirs))
    process.start()
    theirs.close()
    return process, ours


def pool() -> Finding:
    if devices.host.has_pool:
        space = format_size(_memory.home().figures().space_bytes)
        return Finding(Status.OK, f"The C extension loads, and makes a pool with room for {space}.")
    if sys.platform != "linux":
        return Finding(Status.FALLBACK, "The pool needs Linux, so this is torch.multiprocessing.", "Run on Linux.")
    if flag_from_environment("ZEROLINK_DISABLE"):
        return Finding(
            Status.FALLBACK, "ZEROLINK_DISABLE is set, so this is torch.multiprocessing.", "Unset it to use the pool."
        )
    try:
        importlib.import_module("zerolink_mp._native")
        MemoryPool.create()
        cause = "/proc is not mounted"
    except ImportError as error:
        remedy = "Install the package with pip, on a Python that has the GIL."
        return Finding(Status.FAILED, f"The C extension does not load: {error}.", remedy)
    except OSError as error:
        cause = str(error).rstrip(".")
        if folder.VARIABLE in cause:
            return Finding(Status.FAILED, f"No pool can be made, so this is torch.multiprocessing: {cause}.")
    remedy = "Mount /proc, allow the system calls, and raise ulimit -v and -f. Or set ZEROLINK_DISABLE=1 to do without."
    return Finding(Status.FAILED, f"No pool can be made, so this is torch.multiprocessing: {cause}.", remedy)


def torch_version() -> Finding:
    version = f"torch {torch.__version__}"
    if probe.is_before(2, 6):
        return Finding(Status.FAILED, f"{version} is too old.", "Install torch 2.6 or later.")
    if not devices.host.pools_tensors:
        return Finding(Status.OK, f"{version} is recent enough.")
    tensor = torch.zeros(16)
    view = tensor[4:]
    share(tensor).fill_(1)
    if not view.eq(1).all():
        return Finding(Status.FAILED, f"With {version}, a view lost its storage in a move.", "Install another torch.")
    if is_pooled(view):
        return Finding(Status.OK, f"{version} moves a storage into the pool, and its views follow.")
    detail = f"{version} cannot move a storage, so a tensor that its sender keeps goes torch's own way."
    return Finding(Status.FALLBACK, detail, "Install another torch, or make such tensors with empty().")


def torch_internals() -> Finding:
    working, faults = probe.table()
    detail = f"These private parts of torch work: {', '.join(working)}."
    if not faults:
        return Finding(Status.OK, detail)
    losses = " ".join(f"The {name} cannot be used: {fault}" for name, fault in faults.items())
    return Finding(Status.FALLBACK, f"{losses} {detail}", "Install another torch, or a newer zerolink_mp.")


def _add_one(inbox: Any, replies: Any) -> None:
    try:
        inbox.get().add_(1)
        replies.send("")
    except Exception as error:
        replies.send(f"{type(error).__name__}: {error}")


def transfer() -> Finding:
    """The receiver starts before the tensor exists, so it cannot have inherited the tensor's memory."""
    inbox, tensor_items = _CONTEXT.Queue(), 1 << 16
    receiver, replies = _start(_add_one, inbox)
    try:
        tensor = torch.arange(tensor_items, dtype=torch.int32)
        # Without a pool, share the tensor here. Torch's queue would do so in its feeder thread, where a failure
        # does not reach the caller.
        inbox.put(tensor if devices.host.pools_tensors else tensor.share_memory_())
        if failure := replies.recv():
            return Finding(Status.FAILED, f"The receiver failed with {failure}", _SANDBOX_REMEDY)
    finally:
        receiver.kill()
        receiver.join()
    if not torch.equal(tensor, torch.arange(1, tensor_items + 1, dtype=torch.int32)):
        return Finding(Status.FAILED, "The sender does not see what the receiver wrote.", _SANDBOX_REMEDY)
    detail = "A tensor reached a second process, and is the same memory in both"
    if not is_pooled(tensor):
        return Finding(Status.FALLBACK, f"{detail}, but went torch's own way.", "See the pool check.")
    return Finding(Status.OK, f"{detail}.")


def _hold(connection: Any) -> None:
    connection.send((held := empty(_MIB // 4, dtype=torch.uint8)).nbytes)
    connection.recv()
    del held


def recovery() -> Finding:
    holder, replies = _start(_hold, duplex=True)
    try:
        held_bytes, while_alive = replies.recv(), stats().live_bytes
    finally:
        holder.kill()
        holder.join()
    if while_alive < held_bytes:
        return Finding(Status.FAILED, "A living process was taken for dead, and lost its memory.", _SANDBOX_REMEDY)
    if stats().live_bytes:
        return Finding(Status.FAILED, "The memory of a killed process did not come back.", _SANDBOX_REMEDY)
    return Finding(Status.OK, "The memory of a killed process came back.")


def _join(pool_id: int, path: str, reply: Any) -> None:
    try:
        reply.send("" if discovery.open_at(path, pool_id) is not None else f"{path} cannot be found")
    except OSError as error:
        reply.send(str(error))


def attach() -> Finding:
    home = _memory.home()
    stranger, replies = _start(_join, home.id, f"/proc/{os.getpid()}/fd/{home.descriptor()}")
    refusal = replies.recv()
    stranger.join()
    if refusal:
        return Finding(
            Status.WARNING,
            f"Only a job's own children can reach its pool, so attach(), Ray and top will not work: {refusal}.",
            "Mount this PID namespace's own /proc, and start Python as its final user, with no setuid or capabilities.",
        )
    return Finding(Status.OK, "Another process can open the pool through /proc.")


def _file_bytes() -> int:
    fd = _memory.home().descriptor()
    assert fd is not None
    return os.fstat(fd).st_blocks * 512


def memory() -> Finding:
    limit, capacity, (room, whose) = stats().limit_bytes, machine.capacity_bytes(), machine.headroom()
    cgroup = f"a cgroup limit of {format_size(capacity)}" if capacity < machine.physical_bytes() else "no cgroup limit"
    state = (
        f"There is {format_size(machine.physical_bytes())} of RAM and {cgroup}; {whose} has {format_size(room)} left. "
        f"The pool's limit is {format_size(limit)}."
    )
    nbytes = min(4 * _MIB, limit // 2)  # little, since the container may be near its limit
    try:
        tensor = empty(nbytes, dtype=torch.uint8).fill_(1)
    except PoolExhaustedError:
        return Finding(Status.FAILED, f"Cannot allocate {format_size(nbytes)}. {state}", "Give the job more memory.")
    filled_bytes = _file_bytes()
    del tensor
    empty_cache()
    if filled_bytes - _file_bytes() < nbytes // 2:  # not all of it, since the records may have grown
        detail = f"The kernel does not take freed pages back, so the pool stays at its peak size. {state}"
        return Finding(Status.WARNING, detail, "Leave the job room for that peak, or lower it with ZEROLINK_LIMIT.")
    if limit > capacity:
        detail = f"A full pool would be killed for lack of memory before it reached its limit. {state}"
        return Finding(Status.WARNING, detail, f"Set ZEROLINK_LIMIT below {format_size(capacity)}, or unset it.")
    if room < _LOW_HEADROOM_BYTES:
        return Finding(Status.WARNING, f"Memory is nearly used up. {state}", "Give the job more memory.")
    if (space := _memory.home().figures().space_bytes) < capacity // 2:
        detail = f"ulimit -f keeps the pool within {format_size(space)}. {state}"
        return Finding(Status.WARNING, detail, "Raise it, best to unlimited: the pool's file is sparse.")
    return Finding(Status.OK, f"Took {format_size(nbytes)} and gave it back. {state}")


def _huge_bytes_at(address: int) -> int:
    """How many bytes of the mapping that contains `address` the kernel maps with huge pages."""
    inside = False
    for line in Path("/proc/self/smaps").read_text(errors="replace").splitlines():
        if bounds := re.match(r"([0-9a-f]+)-([0-9a-f]+) ", line):
            inside = int(bounds[1], 16) <= address < int(bounds[2], 16)
        elif inside and line.startswith("ShmemPmdMapped:"):
            return int(line.split()[1]) * 1024
    return 0


def huge_pages() -> Finding:
    configure(limit=64 * _MIB)
    try:
        tensor = empty(4 * _MIB, dtype=torch.uint8).fill_(1)
    except PoolExhaustedError:
        return Finding(Status.ABSENT, "Not tried: there is no memory to spare.")
    if _huge_bytes_at(tensor.data_ptr()):
        return Finding(Status.OK, "The kernel backs the pool with huge pages.")
    switch = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    if mmap.PAGESIZE > lib.ZL_PAGE_BYTES:
        return Finding(Status.ABSENT, f"Not used: this kernel's own pages have {format_size(mmap.PAGESIZE)}.")
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 1):
        remedy = f"Use Linux 6.1 or later; this is {os.uname().release}."
    elif re.search(r"^THP_enabled:\s*0", Path("/proc/self/status").read_text(errors="replace"), re.MULTILINE):
        remedy = "Start the job without PR_SET_THP_DISABLE, which a parent has set, or on a kernel with huge pages."
    elif switch.exists() and "[deny]" in switch.read_text():
        remedy = f"Write 'advise' to {switch}, which says 'deny'."
    else:
        remedy = "Free or compact memory (/proc/sys/vm/compact_memory). A sandbox's kernel may have no huge pages."
    return Finding(Status.FALLBACK, "The pool gets small pages, so the first use of its memory is slower.", remedy)
