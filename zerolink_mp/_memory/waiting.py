"""What a thread does while another process keeps the pool's lock for long, as one that has been stopped does."""

import re
import time
from multiprocessing import popen_fork
from typing import Any

from .._base.extension import lib
from .._base.log import logger
from . import family, machine

_LOG_AFTER_SECONDS = 10
# A call waits this long whatever its timeout, so that it does not fail for an owner that a profiler has paused for a
# moment, or that is waiting for a core.
_LEAST_WAIT_IF_STOPPED_SECONDS = 0.04
_LEAST_WAIT_SECONDS = 1

_logged_at = -float(_LOG_AFTER_SECONDS)


def _describe(thread_id: int) -> tuple[str, bool]:
    """The owner's process, and whether that is stopped."""
    if thread_id < 0:
        return f"a process in another container (as thread {-thread_id} there)", False
    status = dict(re.findall(r"^(Name|State|Tgid):\t(.*)", machine.thread_status(thread_id), re.MULTILINE))
    stopped = status.get("State", "").startswith(("T", "t"))
    name = f" ({status['Name']!a})" if "Name" in status else ""
    return f"{'stopped ' * stopped}process {status.get('Tgid', thread_id)}{name}", stopped


def between_sleeps(owner_thread_id: int, waited: float, overdue_error: type[Exception] | None) -> None:
    """The C code calls this, and gives up if it raises. Merely running it lets signal handlers run.

    `overdue_error` is given once the caller's timeout has passed.
    """
    global _logged_at
    if overdue_error is not None and waited >= _LEAST_WAIT_IF_STOPPED_SECONDS:
        owner, stopped = _describe(owner_thread_id)
        if stopped or waited >= _LEAST_WAIT_SECONDS:
            raise overdue_error(f"the time ran out while {owner} had the pool's lock. Let it continue, or kill it.")
    if waited >= _LOG_AFTER_SECONDS and _logged_at < time.monotonic() - waited:
        _logged_at = time.monotonic()
        message = "waited %.0f s for the pool's lock, which %s has. Let it continue, or kill it: no data is lost."
        logger.warning(message, waited, _describe(owner_thread_id)[0])


def install() -> None:
    """A fork takes the lock in a handler that cannot be interrupted. So a process's start waits for it beforehand."""
    launch = popen_fork.Popen._launch  # type: ignore[attr-defined]

    def _launch(self: Any, process: Any) -> None:
        if (pool := family.home_so_far()) is not None:
            lib.zl_trim(pool.c)
        launch(self, process)

    popen_fork.Popen._launch = _launch  # type: ignore[attr-defined]
