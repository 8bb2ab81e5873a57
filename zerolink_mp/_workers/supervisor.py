"""Sees each task of a Pool or an executor through to exactly one outcome, whatever becomes of its worker.

    caller --a plain task, if there is room--------> tasks ---claim---> worker
       `----> backlog ---> feeder thread -----------'  ^                  |
                                                       | retry            v
    deliver() <--- collector thread <------------------+-------------- results
                          ^--- notices <--- watcher thread (crew.py)

A task is in `_sent` from just before its put until its outcome, and only the collector takes it out to deliver one.
No lock is shared with the caller, who may be a signal handler or the garbage collector. In its place, a thread says
what it waits for and then looks once more, and whoever makes a change looks afterwards at who waits.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import queue
import select
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from .._base import handlers
from .._base.errors import PoolExhaustedError, WorkerDiedError
from .._base.extension import native
from .._base.log import logger
from .._channels import spill
from . import messages
from .crew import Crew
from .endings import Death
from .task_files import TaskFiles
from .threads import Thread

_HAND_OVER_SECONDS = 0.1  # a callback may keep the collector for any time
_GRACE_SECONDS = 0.05  # for idle workers to exit by themselves, and so flush what they have printed
_POLL_SECONDS = 0.05

Task = tuple[Any, int, Any, Any, Any]
"""Two values that tell `Client.deliver` whose task it is, and then a function, its args and its kwargs."""


class Job(NamedTuple):
    tasks: Iterable[Task | None]
    """An iterator gives None to pause until `Supervisor.resume`."""
    set_length: Callable[[int], object] | None


class Client(NamedTuple):
    """What differs between a Pool and an executor."""

    begin: Callable[[Any], bool]
    """Called once or more before a task that was submitted alone is sent. False if it has been cancelled."""
    deliver: Callable[[Any, int, tuple[bool, Any]], None]
    died_error: type[WorkerDiedError]
    remote_traceback: Callable[[Any], BaseException]
    most_sent: int


class Supervisor:
    def __init__(self, crew: Crew, client: Client, retries: int, workers: int) -> None:
        self.crew, self._client, self._retries = crew, client, retries
        self.backlog: deque[Task | Job] = deque()
        self.failure: Callable[[], WorkerDiedError] | None = None
        """Makes the error for every task, once no worker can be started."""
        self._tasks, self._results = crew.tasks._channel, crew.results._channel
        self._numbers = itertools.count(messages.STOP + 1)
        self._sent: dict[int, tuple[Any, int]] = {}
        self._deaths: dict[int, int] = {}
        self._tracebacks: dict[int, str] = {}
        self._files = TaskFiles()
        self._paused: deque[Job] = deque()
        self._notices: deque[Callable[[], None]] = deque()
        self._window = client.most_sent
        self._sending = threading.Lock()  # the feeder's or the collector's right to the head of the backlog
        self._stirs: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stir_at = -1  # the feeder waits for so few tasks to be left in `_sent`
        self._is_idle = self._is_resumed = self._is_closed = self._is_over = False
        self._watcher = Thread(target=crew.watch, args=(self,), name="zerolink-watcher", daemon=True)
        self._feeder = Thread(target=self._feed, name="zerolink-feeder", daemon=True)
        self._collector = Thread(target=self._collect, name="zerolink-collector", daemon=True)
        try:
            crew.grow(workers)  # before there are threads, which a fork is safer without
            for thread in (self._watcher, self._collector, self._feeder):
                thread.start()
        except BaseException:
            self.terminate()
            if self._watcher.ident is None:
                crew.watch(self)
            raise

    def grow(self) -> None:
        """Starts a worker for the next task, unless one is free or there are enough."""
        self.crew.grow(len(self._sent) + len(self.backlog) + 1)

    def submit(self, work: Task | Job) -> None:
        if os.getpid() != self.crew.pid:
            raise RuntimeError(f"only process {self.crew.pid}, which started these workers, can give them tasks")
        self.crew.has_had_tasks = True
        if self.backlog or len(self._sent) >= self._window or not self._dispatch_if_plain(work):
            self.backlog.append(work)
            if self._is_idle:
                self._stirs.put(None)

    def _dispatch_if_plain(self, work: Task | Job) -> bool:
        """Spares a task the way through the feeder. False if it must go that way.

        Pickling a task that is not plain runs its code, which may need a lock that the submitter has.
        """
        if isinstance(work, Job):
            return False
        key, index, function, args, kwargs = work
        if not self._client.begin(key):
            return True
        if (name := messages.name_of(function)) is None:
            return False
        number = next(self._numbers)
        try:
            self._sent[number] = key, index
            if self.failure is None and (size := native.put_numbered(self._tasks, number, (name, args, kwargs))):
                self._note_put(size)
                return True
        except BaseException as error:
            if not isinstance(error, Exception) or handlers.raised(error):
                self._sent.pop(number, None)
                self._stirs.put(None)
                raise
        # If it is gone, the collector has failed it. If not, the feeder will meet any error again, and report it.
        is_gone = self._sent.pop(number, None) is None
        if len(self._sent) <= self._stir_at:
            self._stirs.put(None)
        return is_gone

    def resume(self) -> None:
        self._is_resumed = True
        if self._is_idle:
            self._stirs.put(None)

    def resume_if_feeding(self) -> None:
        """The input of one job may be the results of a paused one. The feeder then must not just wait for them."""
        if threading.current_thread() is self._feeder:
            self._feed_paused()

    def close(self) -> None:
        """The workers exit once every task has its outcome."""
        self._is_closed = True
        self._stirs.put(None)

    def terminate(self) -> None:
        """The tasks that are left get no outcome."""
        self._is_over = True
        self.crew.stop(signal.SIGTERM, 0 if self._sent else _GRACE_SECONDS)
        self._stirs.put(None)
        native.rouse(self._results)
        native.discard_unread(self._results)  # a worker that ignores the signal may be waiting for room there

    def abort(self, signal_number: int) -> None:
        """Signals the workers, and fails the tasks that are left."""
        text = f"the workers were stopped with {signal.Signals(signal_number).name} before this task had finished"
        self._notify(self._fail_all, functools.partial(self._client.died_error, text))
        self._notify(self.crew.stop, signal_number)

    def join(self) -> bool:
        """False if it cannot wait for all: a callback or the garbage collector may call it on one of the threads."""
        current = threading.current_thread()
        threads = self._watcher, self._feeder, self._collector
        # The tasks that are left need each of the threads, and a forked child has none.
        if (current in threads and not self._is_over) or os.getpid() != self.crew.pid:
            return False
        for thread in threads:
            if thread is current:
                return False
            thread.wait()
        return True

    def _note_put(self, size_bytes: int) -> None:
        fitting = messages.most_waiting(size_bytes)
        most = self._client.most_sent
        self._window = most if fitting >= most else max(fitting, self.crew.size + 1)
        if self.crew.is_dozing:
            self.crew.wake()

    # The feeder

    def _feed(self) -> None:
        while not self._is_over:
            self.crew.halt_if_forked()
            if self._is_resumed:
                self._is_resumed = False
                with self._sending:
                    self._feed_paused()
            if self.backlog:
                if len(self._sent) >= self._window:
                    self._wait_for_room()
                with self._sending:
                    if self.backlog and len(self._sent) < self._window and not self._is_over:
                        # It stays in the backlog until it has been sent, so that no later task overtakes it.
                        self._feed_work(self.backlog[0])
                        self.backlog.popleft()
                continue
            is_ending = self._is_closed and not self._paused
            self._is_idle, self._stir_at = True, 0 if is_ending else -1
            if not self.backlog and not self._is_resumed:
                if is_ending and not self._sent:
                    break
                self._stirs.get()
            self._is_idle = False
        self.crew.stop()
        self._watcher.wait()
        self._is_over = True
        native.rouse(self._results)
        with self._sending:
            self.backlog.clear()
        self._paused.clear()
        for number in list(self._files):
            self._files.drop(number)
        native.discard_unread(self._tasks)
        native.discard_unread(self._results)

    def _wait_until_sent(self, most: int) -> None:
        while True:
            self._stir_at = most
            if len(self._sent) <= most or self._is_over:
                break
            self._stirs.get()
        self._stir_at = -1

    def _wait_for_room(self) -> None:
        """Waiting for more than one place saves switches between threads. Each worker has a task meanwhile."""
        self._wait_until_sent(max(self._window // 2, self.crew.size))

    def _feed_paused(self) -> None:
        for _ in range(len(self._paused)):
            if self._paused:  # a job's input may have called this again, and finished the others
                self._feed_work(self._paused.popleft())

    def _feed_work(self, work: Task | Job) -> None:
        try:
            if not isinstance(work, Job):
                if self._client.begin(work[0]):
                    self._send(work, messages.name_of(work[2]))
            elif not self._feed_job(work):
                self._paused.append(work)
        except BaseException:
            logger.error("a process pool could not get its next task:\n%s", traceback.format_exc())

    def _feed_job(self, job: Job) -> bool:
        """False if it has paused."""
        length, function, name = 0, None, None
        for task in job.tasks:
            if task is None or self._is_over:
                return False
            length = task[1] + 1
            if task[2] is not function:
                function, name = task[2], messages.name_of(task[2])
            self._send(task, name)
            if len(self._sent) >= self._window:
                self._wait_for_room()
        if job.set_length is not None:
            job.set_length(length)
        return True

    def _send(self, task: Task, name: tuple[str, str] | None) -> None:
        key, index, function, args, kwargs = task
        self._sent[number := next(self._numbers)] = key, index
        item = name or function, args, kwargs
        try:
            while self.failure is None:
                others = len(self._sent) - 1
                try:
                    if not (size := native.put_numbered(self._tasks, number, item)):
                        to = messages.Numbered(self._tasks, number)
                        size = messages.put_pickled(to, item, self._files.put, delegated=True)
                    return self._note_put(size)
                except PoolExhaustedError:
                    if not others or self._is_over:
                        raise
                self._wait_until_sent(others)  # they may be what takes the room
            raise self.failure()
        except BaseException as error:
            self._notify(self._settle, number, (False, error))

    # The collector

    def _notify(self, action: Callable[..., None], *arguments: object) -> None:
        """Has the collector call `action`, after it has dealt with the results that are in the queue now."""
        self._notices.append(functools.partial(action, *arguments))
        native.rouse(self._results)

    def _collect(self) -> None:
        due: list[Callable[[], None]] = []
        results_first = 0
        while not self._is_over:
            if not due and self._notices:
                due = [self._notices.popleft() for _ in range(len(self._notices))]
                results_first = self._results.length()
            try:
                # The count may have included a put that a death has since undone.
                if due and not (results_first and self._results.length()):
                    due.pop(0)()
                elif self._collect_one() and results_first:
                    results_first -= 1
            except Exception:  # such as when this process can map nothing more
                if self.failure is None:
                    self.on_fault()
                self._notify(native.discard_unread, self._results)
                while due or self._notices:
                    with contextlib.suppress(Exception):
                        (due.pop(0) if due else self._notices.popleft())()
                time.sleep(_POLL_SECONDS)
        self._notices.clear()

    def _collect_one(self) -> bool:
        if type(select.select) is not BuiltinFunctionType:  # green threads, all of which the take's wait would stop
            is_ready = self._results.poll(_POLL_SECONDS)
            self.crew.halt_if_forked()
            if not is_ready:
                return False
        if (taken := native.take_numbered(self._results, False)) is None:
            return False
        number = taken[0]
        try:
            outcome = messages.load(taken[1])
        except BaseException as error:
            with contextlib.suppress(Exception):  # an error's class may forbid it
                error.add_note("This was raised while loading what a worker process had sent back for the task.")
            outcome = False, error.with_traceback(None)
        del taken
        if outcome is spill.ABSENT:  # its worker has died with the claim, or will send an error in its place
            return True
        if outcome[0] is not None:
            self._settle(number, outcome)
        elif number in self._sent:
            self._tracebacks[number] = outcome[1]
        return True

    def _settle(self, number: int, outcome: tuple[bool, Any]) -> None:
        if self._deaths:
            self._deaths.pop(number, None)
        if self._files:
            self._files.drop(number)
        if self._tracebacks and (text := self._tracebacks.pop(number, None)) and not outcome[0]:
            with contextlib.suppress(Exception):  # an error's class may forbid it
                outcome[1].__cause__ = self._client.remote_traceback(f'\n"""\n{text}"""')
        # In this order, because a closed pool may be over as soon as its last task has been taken out.
        if self._is_over or (task := self._sent.pop(number, None)) is None:
            return
        if self.backlog and self._sending.acquire(False):
            self._top_up()
        if len(self._sent) <= self._stir_at:
            self._stir_at = -1
            self._stirs.put(None)
        try:
            self._client.deliver(task[0], task[1], outcome)
        except BaseException:
            logger.error("a callback of a process pool raised:\n%s", traceback.format_exc())

    def _top_up(self) -> None:
        """An executor sends only a few tasks ahead, and waking the feeder for so few would cost more than they do."""
        try:
            while self.backlog and len(self._sent) < self._window and self._dispatch_if_plain(self.backlog[0]):
                self.backlog.popleft()
        finally:
            self._sending.release()

    def _retry_or_fail(self, death: Death, number: int, message: native.Lease) -> None:
        if number not in self._sent:
            return
        deaths = self._deaths[number] = self._deaths.get(number, 0) + 1
        if deaths <= self._retries:
            self._tracebacks.pop(number, None)
            with contextlib.suppress(PoolExhaustedError):
                return native.unget(self._tasks, message)
        remedy = f"It was tried {deaths} times." if deaths > 1 else "With retries=1, such a task is run again."
        text = f"{death.account} while it ran this task. {remedy}"
        self._settle(number, (False, self._client.died_error(text, pid=death.pid, exitcode=death.exitcode)))

    def _fail_all(self, failure: Callable[[], WorkerDiedError]) -> None:
        self.failure = failure
        with contextlib.suppress(PoolExhaustedError, OSError):
            native.discard_unread(self._tasks)
        for number in list(self._sent):
            self._settle(number, (False, failure()))

    # The watcher

    def is_busy(self) -> bool:
        return bool(self._sent)

    def on_death(self, death: Death, task: tuple[int, native.Lease] | None) -> None:
        if task is not None and not self._is_over:
            self._notify(self._retry_or_fail, death, *task)
            # A replacement that was forked now would inherit the lease, and keep the task's memory all its life.
            self._notify((is_done := threading.Event()).set)
            is_done.wait(_HAND_OVER_SECONDS)
        else:
            native.rouse(self._results)  # it may have died between a put and the wake-up

    def on_fault(self) -> None:
        """Called for an error after which some task might never get its outcome."""
        text = f"this pool can run no more tasks, because of an error in process {self.crew.pid}:\n"
        self._notify(self._fail_all, functools.partial(self._client.died_error, text + traceback.format_exc()))

    def on_timeout(self, number: int, pid: int) -> None:
        text = f"the task ran past its task_timeout of {self.crew.task_timeout} s, so worker process {pid} was killed"
        self._notify(self._settle, number, (False, TimeoutError(text)))

    def on_giving_up(self, death: Death, report: str) -> None:
        text = f"this pool's workers keep failing to start, so it can run no task. At the last try, {death.account}"
        text += f":\n{report}" if report else ". See what it wrote to stderr."
        error = functools.partial(self._client.died_error, text, pid=death.pid, exitcode=death.exitcode)
        self._notify(self._fail_all, error)
