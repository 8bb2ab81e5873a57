"""The worker processes of a process pool, and the thread that watches them and replaces those that end."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Protocol

from .._base.extension import native
from .._base.log import logger
from .._channels.queues import Queue
from . import endings, lifeline, messages, worker
from .endings import Death

_TRIES_PER_WORKER = 3
_REST_SECONDS = 0.25  # between failed starts, in a pool that has had no task
_EXIT_SECONDS = 1
_LONGEST_SLEEP_SECONDS = 86400  # poll() refuses much more


class Listener(Protocol):
    """The watching thread calls these."""

    def is_busy(self) -> bool: ...
    def on_death(self, death: Death, task: tuple[int, native.Lease] | None) -> None: ...
    def on_timeout(self, number: int, pid: int) -> None: ...
    def on_giving_up(self, death: Death, report: str) -> None: ...
    def on_fault(self) -> None: ...


@dataclass(eq=False)
class _Hand:
    """One worker: its process, our end of its lifeline, and the last thing that it reported there."""

    process: BaseProcess
    end: int
    report: bytes = b""


class Crew:
    def __init__(
        self, make_process: Callable[..., BaseProcess], size: int, duty: worker.Duty, task_timeout: float | None
    ) -> None:
        self.processes: list[BaseProcess] = []
        self.size, self.task_timeout = size, task_timeout
        # Only a bounded queue wakes the workers that wait for it to get shorter.
        self.tasks, self.results = Queue(), Queue(2**31 - 1)
        self.is_dozing = False
        """Whether the thread must be woken to time the next task."""
        self.has_had_tasks = False
        """Until then failed starts are not counted, since a program may do all its work in the initializer."""
        self.pid = os.getpid()
        self._make_process, self._duty = make_process, duty
        self._hands: list[_Hand] = []
        # A failed take is a worker that started and could not take its first task. It counts as a failed start too.
        self._wanted = self._failed_starts = self._failed_takes = 0
        self._rest_until = self._signal_at = 0.0
        self._last_failure = Death(None, None, ""), ""
        self._endings = endings.Endings()
        self._hiring = threading.RLock()
        self._is_stopping = False
        self._stop_signal: int | None = None
        self._bell_pipe = connection.Pipe(duplex=False)
        os.set_blocking(self._bell_pipe[1].fileno(), False)

    def watch(self, listener: Listener) -> None:
        """All that the watcher thread does: it keeps the workers up until `stop`, and then sees them out."""
        try:
            self._keep_up(listener)
            self._dismiss(listener)
        except Exception:
            self._is_stopping = True
            listener.on_fault()
            with self._hiring:
                while self._hands:
                    lifeline.close((hand := self._hands.pop()).end)  # which kills it
                    with contextlib.suppress(ValueError):  # the program has closed the Process
                        hand.process.join(_EXIT_SECONDS)

    def halt_if_forked(self) -> None:
        """Green threads, such as gevent's, live on in a forked child. One that ended there would print an error."""
        if os.getpid() != self.pid:
            threading.Event().wait()

    def _keep_up(self, listener: Listener) -> None:
        gave_up = False
        while not self._is_stopping:
            if time.monotonic() >= self._rest_until:
                self.replace()
            if self._wanted and not self._hands and not gave_up and not self._may_hire():
                gave_up = True
                listener.on_giving_up(*self._last_failure)
            self._look(listener, _REST_SECONDS if len(self._hands) < self._wanted and self._may_hire() else 0)

    def _dismiss(self, listener: Listener) -> None:
        with self._hiring:
            native.discard_unread(self.tasks._channel)
            for _ in self._hands:
                native.put_numbered(self.tasks._channel, messages.STOP, ())
        while self._hands:
            if (grace := self._signal_at - time.monotonic()) <= 0:
                number, self._stop_signal = self._stop_signal, None
                for hand in self._hands if number else ():
                    (hand.process.kill if number == signal.SIGKILL else hand.process.terminate)()
            self._look(listener, grace)

    def wake(self) -> None:
        self.is_dozing = False
        with contextlib.suppress(BlockingIOError):
            os.write(self._bell_pipe[1].fileno(), b"\0")

    def stop(self, signal_number: int | None = None, grace_seconds: float = 0) -> None:
        """Each worker exits after its present task, or gets the signal, which is SIGTERM or SIGKILL."""
        if signal_number:
            self._signal_at, self._stop_signal = time.monotonic() + grace_seconds, signal_number
        self._is_stopping = True
        self.wake()

    def grow(self, wanted: int) -> None:
        """Starts workers on the calling thread, so that an error reaches the program."""
        if self._wanted >= min(wanted, self.size):
            return
        with self._hiring:
            try:
                while self._wanted < min(wanted, self.size) and not self._is_stopping:
                    self._hire()
                    self._wanted += 1
            finally:
                self.wake()

    def _hire(self) -> None:
        end, far_end = lifeline.create()
        try:
            with far_end:
                arguments = far_end, self.tasks, self.results, self._duty, self.size
                process = self._make_process(target=worker.serve, args=arguments)
                process.start()
        except BaseException:
            lifeline.close(end)
            raise
        self._hands.append(_Hand(process, end))
        self.processes.append(process)

    def _may_hire(self) -> bool:
        return self._failed_starts < _TRIES_PER_WORKER * self._wanted and not self._is_stopping

    def replace(self) -> None:
        with self._hiring:
            while len(self._hands) < self._wanted and self._may_hire():
                try:
                    self._hire()
                except Exception:
                    self._note_failed_start(Death(None, None, "no process could be made"), traceback.format_exc())
                    if time.monotonic() < self._rest_until:
                        return

    def _note_failed_start(self, death: Death, report: str) -> None:
        if not self.has_had_tasks:
            self._rest_until = time.monotonic() + _REST_SECONDS
            return
        self._failed_starts += 1
        self._last_failure = death, report
        if self._failed_starts == _TRIES_PER_WORKER * self._wanted:
            logger.warning("a process pool has stopped replacing workers that fail to start: %s", death.account)

    def _look(self, listener: Listener, seconds: float) -> None:
        """Waits until something happens, and deals with it. If `seconds` is above 0, it waits no longer than that."""
        hands, bell = list(self._hands), self._bell_pipe[0].fileno()
        # A process that a worker has forked keeps the sentinel open. One forked here during a start keeps the lifeline.
        watched = [bell, *(end for hand in hands for end in (hand.end, hand.process.sentinel))]
        timeout = self._enforce_timeout(listener)
        if seconds > 0 and (timeout is None or seconds < timeout):
            timeout = seconds
        ready = set(connection.wait(watched, timeout))
        self.halt_if_forked()
        if bell in ready:
            os.read(bell, 4096)
        for hand in hands:
            if hand.end in ready and (report := os.read(hand.end, lifeline.REPORT_BYTES)):
                if report == lifeline.READY:
                    self._failed_starts = self._failed_takes  # a start is no proof that it can take a task
                elif hand.report == lifeline.READY:
                    self._failed_takes += 1
                hand.report = report
            elif hand.end in ready or hand.process.sentinel in ready:
                self._bury(hand, listener)

    def _enforce_timeout(self, listener: Listener) -> float | None:
        """Returns how long no other task can become overdue."""
        if self.task_timeout is None:
            return None
        self.is_dozing = True
        if not listener.is_busy():
            return None
        self.is_dozing = False
        while True:
            task, pid, age_ns = native.seize(self.tasks._channel, 0, int(min(self.task_timeout, 1e9) * 1e9))
            if task is None:
                return min(self.task_timeout - age_ns / 1e9, _LONGEST_SLEEP_SECONDS)
            for hand in self._hands:
                if hand.process.pid == pid:
                    hand.process.kill()
            listener.on_timeout(task[0], pid)

    def _bury(self, hand: _Hand, listener: Listener) -> None:
        process = hand.process
        endings.collect(process)
        lifeline.close(hand.end)
        self._hands.remove(hand)
        if not self._is_stopping:
            self.processes.remove(process)
        death = Death(
            process.pid, process.exitcode, f"worker process {process.pid} {self._endings.describe(process.exitcode)}"
        )
        if hand.report == lifeline.READY:
            self._failed_starts = self._failed_takes = 0
        elif not self._is_stopping:
            self._note_failed_start(death, hand.report.decode(errors="replace"))
        assert process.pid is not None
        listener.on_death(death, native.seize(self.tasks._channel, process.pid, 0)[0])
        native.rouse(self.tasks._channel)  # it may have been woken for a task that it never took
