"""Condition and Barrier. Their waiters stand in a line in the pool, which knows the process of each."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable
from multiprocessing import synchronize
from threading import BrokenBarrierError
from typing import Any, Self, TypeVar

from .._base.extension import lib, native
from .locks import RLock, block_for_child

_WAITING, _NOTIFIED, _PASSED, _REFUSED = lib.ZL_WAITING, lib.ZL_NOTIFIED, lib.ZL_PASSED, lib.ZL_REFUSED
_PAUSE_SECONDS = 0.1  # between tries for the pool's lock, while the other parties can have the barrier's
_Result = TypeVar("_Result")


class _PoolIsBusyError(Exception):
    """The caller's time ran out while a stopped process had the pool's lock."""


def _within(seconds: float, call: Callable[..., _Result], *arguments: object) -> _Result:
    """No Python code runs under the limit, so it never applies to the calls of a signal handler."""
    return native.within(seconds, _PoolIsBusyError, functools.partial(call, *arguments))


class Condition(synchronize.Condition):
    """A notification goes to the living waiter that came first, and to the next if that one dies before it returns."""

    _make_methods: Callable[[], None]

    def __init__(self, lock: Any = None) -> None:
        self.__setstate__((lock or RLock(), native.new_sync(0)))

    def __getstate__(self) -> Any:
        return self._lock, block_for_child(self, self._line)

    def __setstate__(self, state: Any) -> None:
        self._lock, self._line = state
        self._make_methods()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}({self._lock}, {native.count_waiters(self._line, True)[0]})>"

    def wait(self, timeout: float | None = None) -> bool:
        assert self._lock._semlock._is_mine(), "must acquire() condition before using wait()"
        depth = self._lock._semlock._count()
        try:
            waiter = native.Waiter(self._line) if timeout is None else _within(timeout, native.Waiter, self._line)
        except _PoolIsBusyError:
            return False
        released = 0
        try:
            while released < depth:
                released += 1  # first, because a signal handler may raise as soon as the call returns
                self._lock.release()
            waiter.wait(timeout)
        finally:
            verdict = self._come_back(waiter, released)
        return bool(verdict == _NOTIFIED)

    def _come_back(self, waiter: native.Waiter, depth: int) -> int:
        """The waiter leaves last, so that a death in the wait for the lock still passes its notification on."""
        try:
            verdict = waiter.withdraw()
            for _ in range(depth):
                self._lock.acquire()
            return verdict
        finally:
            waiter.leave()

    def notify(self, n: int = 1) -> None:
        assert self._lock._semlock._is_mine(), "lock is not owned"
        native.wake_waiters(self._line, n, _NOTIFIED)


class _Guard(native.SemLock):
    """A barrier's lock. A process that ends with it, however it ends, breaks the barrier."""

    broken: native.Flag
    acting_pid = 0  # who is running the action. A flag would stay set in a child that the action forks

    def __new__(cls, lease: native.Lease, broken: native.Flag) -> Self:
        self = super().__new__(cls, lease, None, True, False)
        self.broken = broken
        return self

    def _inherit(self, pid: int) -> None:
        self.broken.set()


class Barrier(synchronize.Barrier):
    """It breaks when a party dies while it waits, or in the action, just as when one times out. `reset` mends it.

    Each waiter gets a verdict of its own, so the next round can begin before those of the last have woken.

    A stopped process may keep the pool's lock. Whoever has the guard soon gives up on that lock, and lets go of the
    guard before it tries again, so that the others can still time out.
    """

    def __init__(self, parties: int, action: Callable[[], object] | None = None, timeout: float | None = None) -> None:
        self.__setstate__((parties, action, timeout, native.new_sync(0), native.new_sync(0)))

    def __getstate__(self) -> Any:
        blocks = [block_for_child(self, lease) for lease in (self._line, self._guard._lease)]
        return self._parties, self._action, self._timeout, *blocks

    def __setstate__(self, state: Any) -> None:
        self._parties, self._action, self._timeout, self._line, guard = state
        self._broken = native.Flag(self._line)
        self._guard = _Guard(guard, self._broken)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @property
    def broken(self) -> bool:
        return self._broken.is_set() or native.count_waiters(self._line, True)[1] > 0

    @property
    def n_waiting(self) -> int:
        waiting, dead = native.count_waiters(self._line, True)
        return 0 if dead or self._broken.is_set() else waiting + self._is_in_action()

    def _is_in_action(self) -> bool:
        return self._guard.acting_pid == os.getpid() and self._guard._is_mine()

    def wait(self, timeout: float | None = None) -> int:
        timeout = self._timeout if timeout is None else timeout
        seconds = math.inf if timeout is None else timeout
        began, waiter = time.monotonic(), None
        try:
            while waiter is None:
                with self._guard:
                    if self._broken.is_set():
                        self._break()
                        raise BrokenBarrierError
                    try:
                        index = _within(0, native.count_waiters, self._line, False)[0]
                        if index + 1 != self._parties:
                            waiter = _within(0, native.Waiter, self._line)
                            break
                        dead = _within(0, native.count_waiters, self._line, True)[1]
                    except _PoolIsBusyError as error:
                        if time.monotonic() - began >= seconds:
                            self._break()
                            raise BrokenBarrierError(str(error)) from None
                    else:
                        self._let_all_pass(dead)
                        return index
                time.sleep(_PAUSE_SECONDS)
            if self._await_verdict(waiter, seconds) != _PASSED:
                raise BrokenBarrierError
            return index
        finally:
            if waiter is not None:
                waiter.leave()

    def _let_all_pass(self, dead: int) -> None:
        try:
            if dead:
                raise BrokenBarrierError("a party died while it waited. Call reset() to use the barrier again.")
            if self._action:
                self._guard.acting_pid = os.getpid()
                try:
                    self._action()
                finally:
                    self._guard.acting_pid = 0
            native.wake_waiters(self._line, math.inf, _PASSED)
        except BaseException:
            self._break()
            raise

    def _await_verdict(self, waiter: native.Waiter, seconds: float) -> int:
        deadline = time.monotonic() + seconds
        # Each waiter looks at all the others, so a large barrier looks less often.
        spell = max(0.1, self._parties / 100)
        while (verdict := waiter.wait(min(spell, deadline - time.monotonic()))) == _WAITING:
            with self._guard:
                if waiter.wait(0) == _WAITING and (time.monotonic() >= deadline or self._is_known_to_be_broken()):
                    self._break()
                    return waiter.withdraw()
        return verdict

    def _is_known_to_be_broken(self) -> bool:
        try:
            return self._broken.is_set() or _within(0, native.count_waiters, self._line, True)[1] > 0
        except _PoolIsBusyError:
            return False

    def _break(self) -> None:
        self._broken.set()
        with contextlib.suppress(_PoolIsBusyError):  # each waiter also looks at the flag after a spell
            _within(0, native.wake_waiters, self._line, math.inf, _REFUSED)

    def abort(self) -> None:
        with self._guard:
            if not self._is_in_action():  # as in the standard barrier, an action that returns lets its round pass
                self._break()

    def reset(self) -> None:
        while not self._is_in_action():
            with self._guard, contextlib.suppress(_PoolIsBusyError):
                _within(0, native.wake_waiters, self._line, math.inf, _REFUSED)
                self._broken.clear()
                return
            time.sleep(_PAUSE_SECONDS)
