"""Locks, semaphores and events in the pool. Each is the standard class, with the C type's methods in place of its own.

A lock knows which process holds it. If that one is killed, the lock passes to the next that asks, and a release that
another process then makes in the dead one's place does nothing. If the holder exits or calls exec, the lock stays
locked, because a program may mean another process to release it. A semaphore has no holder.
"""

from __future__ import annotations

import operator
import os
import sys
import warnings
from multiprocessing import context, synchronize, util
from typing import Self

from .._base.calls import Reduced
from .._base.extension import lib, native
from .._codec import Block
from .._memory import failures, family

if not family.exists():  # a child gets here by unpickling its arguments
    raise failures.pool_is_off()

_RECURSIVE_KIND, _COUNTING_KIND = 0, 1  # as the standard library numbers them
_MOST_PERMITS = 2**31 - 1


def block_for_child(owner: object, lease: native.Lease) -> Block:
    """As in the standard library, these objects travel only to a process that is starting."""
    context.assert_spawning(owner)
    return Block(lease, lib.ZL_SYNC)


class _SemLock(native.SemLock):
    kind, maxvalue, name = _COUNTING_KIND, 1, None

    def __init__(self, *arguments: object) -> None:
        """Keeps the standard class from making a semaphore in /dev/shm."""

    @property
    def _semlock(self) -> Self:
        """The standard Queue, Condition and executor ask this for the count and the owner."""
        return self


class _Mutex(_SemLock):
    def __new__(cls, lease: native.Lease | None = None) -> Self:
        return super().__new__(cls, lease or native.new_sync(0), None, cls.kind == _RECURSIVE_KIND, True)

    def __reduce__(self) -> Reduced:
        return type(self), (block_for_child(self, self._lease),)

    def _inherit(self, pid: int) -> None:
        holder = f"process {pid}" if pid else "a process"
        message = (
            f"zerolink_mp: {holder} was killed while it held the {type(self).__name__} at {id(self):#x}, which has "
            f"passed to process {os.getpid()}. What the lock guards may be half changed: check it before you use it."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)


class Lock(_Mutex, synchronize.Lock):
    pass


class RLock(_Mutex, synchronize.RLock):
    kind = _RECURSIVE_KIND


class Semaphore(_SemLock, synchronize.Semaphore):
    def __new__(cls, value: int, lease: native.Lease | None = None) -> Self:
        if not 0 <= (value := operator.index(value)) <= _MOST_PERMITS:
            raise ValueError(f"a semaphore's value must be from 0 to {_MOST_PERMITS}, not {value}")
        most = value if issubclass(cls, synchronize.BoundedSemaphore) else _MOST_PERMITS
        self = super().__new__(cls, lease or native.new_sync(value), most, False, False)
        self.maxvalue = most
        return self

    def __reduce__(self) -> Reduced:
        return type(self), (self.maxvalue, block_for_child(self, self._lease))


class BoundedSemaphore(Semaphore, synchronize.BoundedSemaphore):
    pass


class Event(native.Flag, synchronize.Event):
    """No method takes a lock, so a signal handler may call any of them."""

    def __new__(cls, lease: native.Lease | None = None) -> Self:
        return super().__new__(cls, lease or native.new_sync(0))

    def __init__(self, *arguments: object) -> None:
        """Keeps the standard class from making a condition."""

    def __reduce__(self) -> Reduced:
        return type(self), (block_for_child(self, self._lease),), vars(self)

    def __copy__(self) -> Self:
        twin = type(self)(self._lease)
        vars(twin).update(vars(self))
        return twin


_execve_takes_fd = os.execve in os.supports_fd
native.disown_locks_before_ends(os)
if _execve_takes_fd:
    os.supports_fd.add(os.execve)
util.register_after_fork(sys.modules[__name__], lambda _: native.forget_lock_counts())
