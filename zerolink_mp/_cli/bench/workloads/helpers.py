"""The processes at the far end of a measurement."""

import contextlib
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from .transports import Transport


def _serve(target: Callable[..., None], control: Connection, *arguments: Any) -> None:
    try:
        target(control, *arguments)
    except Exception:
        # End the measuring process, or it would hang: it waits with no timeout, since one would add to the time.
        traceback.print_exc()
        os.kill(os.getppid(), signal.SIGTERM)


def _fail_if_a_helper_crashed(*_: object) -> None:
    try:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return
    if ended is not None and ended.si_code != os.CLD_EXITED:
        raise RuntimeError(f"the process at the far end was ended by {signal.Signals(ended.si_status).name}")


def orders(control: Connection) -> Iterator[Any]:
    """In a helper: report that it is ready, then yield what the parent sends until that is None."""
    control.send("ready")
    return iter(control.recv, None)


@contextlib.contextmanager
def helper(transport: Transport, target: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """Run ``target(control, *arguments)`` in a child, and give the other end of ``control`` once it is ready."""
    signal.signal(signal.SIGCHLD, _fail_if_a_helper_crashed)
    control, far_end = transport.context.Pipe()
    process = transport.context.Process(target=_serve, args=(target, far_end, *arguments), daemon=True)
    process.start()
    far_end.close()
    control.recv()
    yield control
    control.send(None)
    process.join()
    control.close()
