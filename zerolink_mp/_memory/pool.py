"""A pool that this process has mapped."""

import errno
import os
from typing import Any, NamedTuple

from .._base import memfd, settings
from .._base.errors import PoolExhaustedError
from .._base.extension import ffi, lib
from . import discovery, folder, machine, pool_files
from .failures import error_for

_MIN_SPACE_BYTES = 64 << 30
_SPACE_ORDERS = range(30, 9, -1)
_GRACE_NS = 600 * 10**9


def changes(struct: str, fields: dict[str, int]) -> Any:
    """A C struct that asks for just these fields to be changed.

    All others get UINT64_MAX, which means "leave as it is". Writing back their present values could undo another
    process's change.
    """
    record = ffi.new(f"{struct} *")
    ffi.buffer(record)[:] = b"\xff" * ffi.sizeof(struct)
    for field, value in fields.items():
        setattr(record, field, value)
    return record


def filled(struct: str, call: Any, *arguments: object) -> Any:
    """A new C struct, filled in by a call that takes its address as the last argument."""
    record = ffi.new(f"{struct} *")
    call(*arguments, record)
    return record


class Holder(NamedTuple):
    pid: int
    """Negated for a process in another PID namespace."""
    held_bytes: int


class MemoryPool:
    """A view of a ``zl_pool_t``. It is valid for the home pool, and for any other while a lease on it lives."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.c: Any = ffi.cast("zl_pool_t *", address)

    @classmethod
    def create(cls) -> "MemoryPool":
        chosen = settings.from_environment()
        # Only what is used is mapped. In a long file, a large block finds room however fragmented the rest is.
        wanted = max(_MIN_SPACE_BYTES, 16 * machine.physical_bytes())
        allowed = machine.largest_file_bytes()
        capacity = min(machine.capacity_bytes(), room[1] if (room := pool_files.room()) else wanted)
        failure = OSError("ulimit -f leaves no room for a pool")
        for order in _SPACE_ORDERS:
            space = lib.ZL_PAGE_BYTES << order
            if space > wanted or (allowed is not None and lib.zl_file_bytes(order) > allowed):
                continue
            limit = min(space, capacity * 9 // 10)
            defaults = {"limit_bytes": limit, "cache_limit_bytes": min(limit // 8, 2 << 30), "grace_ns": _GRACE_NS}
            pool_id = int.from_bytes(os.urandom(8))
            parent = folder.shared()
            fd = pool_files.create(parent, pool_id) if parent else memfd.create(discovery.file_name(pool_id))
            try:
                return cls._from(lib.zl_create, fd, pool_id, order, ffi.new("zl_settings_t *", defaults | chosen))
            except OSError as error:
                failure = error
                pool_files.sweep()  # which removes the file, if it has a path
            except PoolExhaustedError as error:
                raise OSError(errno.ENOMEM, str(error)) from None
        raise failure

    @classmethod
    def open(cls, fd: int) -> "MemoryPool":
        """Maps an existing pool, and takes ownership of `fd`."""
        return cls._from(lib.zl_open, fd)

    @classmethod
    def _from(cls, call: Any, fd: int, *arguments: object) -> "MemoryPool":
        if fault := lib.zl_kernel_fault(fd):
            os.close(fd)
            raise OSError(errno.ENOTSUP, ffi.string(fault).decode())
        pointer = ffi.new("zl_pool_t **")
        if status := call(fd, *arguments, pointer):
            raise error_for(status, 0, ffi.errno)
        return cls(int(ffi.cast("uintptr_t", pointer[0])))

    @property
    def id(self) -> int:
        return int(lib.zl_id(self.c))

    def descriptor(self) -> int | None:
        """The pool's descriptor. If the program has closed it, another is fetched from any member that has one."""
        if (fd := int(lib.zl_descriptor(self.c))) < 0 and (found := discovery.find(self.id)) is not None:
            lib.zl_replace_descriptor(self.c, found)
            fd = int(lib.zl_descriptor(self.c))
        return fd if fd >= 0 else None

    def settings(self) -> Any:
        return filled("zl_settings_t", lib.zl_get_settings, self.c)

    def change_settings(self, **fields: int) -> None:
        lib.zl_set_settings(self.c, changes("zl_settings_t", fields))

    def sweep(self) -> None:
        """Ends the holds of dead members, and removes the pools that killed programs have left in the shared folder."""
        self._sweep_members()
        pool_files.sweep()

    def _sweep_members(self) -> None:
        self.descriptor()  # finding the dead needs it, so a closed one is replaced
        lib.zl_sweep(self.c, True)

    def is_shared(self, block: int) -> bool:
        """Whether a living process other than this one, or an unread message, refers to a block that we hold."""
        if lib.zl_references(self.c, block) > 1:
            self._sweep_members()
        return bool(lib.zl_references(self.c, block) > 1)

    def figures(self) -> Any:
        return filled("zl_stats_t", lib.zl_stats, self.c)

    def holders(self, device: int) -> list[Holder]:
        """The members that hold blocks on a device or on ``ZL_HOST``, largest first. A block counts for each holder."""
        rows = ffi.new("zl_holder_t[]", lib.ZL_MAX_MEMBERS)
        found = rows[0 : lib.zl_holders(self.c, device, rows)]
        return sorted((Holder(row.pid, row.held_bytes) for row in found), key=lambda holder: -holder.held_bytes)
