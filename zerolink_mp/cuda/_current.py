"""Which GPU a program uses, for code on a thread that cannot know.

Each thread has a current GPU of its own, and a new thread's is 0. Using that one would put tensors on the wrong GPU,
and make a context there, which takes hundreds of MiB.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from . import _driver, _streams, _torch

_last_chosen: int | None = None
_thread = threading.local()


def in_use() -> int | None:
    """A GPU on which this process has a context, and this thread's current one if possible. None if there is none."""
    try:
        active = _streams.active_ordinals() if torch.cuda.is_initialized() else []
    except _driver.CudaError:  # torch works without the bindings, but we cannot ask the driver
        return None
    current = _torch.ordinal_of("cuda")
    return current if current in active else next(iter(active), None)


def _noting_choice(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def choose(*args: Any, **kwargs: Any) -> None:
        global _last_chosen
        original(*args, **kwargs)
        _last_chosen, _thread.has_chosen = _torch.ordinal_of("cuda"), True

    return choose


@functools.cache
def follow_the_program() -> None:
    """Notes from now on which GPU the program chooses. An earlier choice shows only by the context that it made."""
    global _last_chosen
    _last_chosen = in_use()
    torch.cuda.set_device = _noting_choice(torch.cuda.set_device)
    torch.accelerator.set_device_index = _noting_choice(torch.accelerator.set_device_index)


def as_the_program() -> contextlib.AbstractContextManager[Any]:
    """Makes the program's GPU current, on a thread that has not chosen one. Call `follow_the_program` early."""
    is_programs = threading.current_thread() is threading.main_thread() or hasattr(_thread, "has_chosen")
    if is_programs or _torch.ordinal_of("cuda") != 0:
        return contextlib.nullcontext()
    ordinal = in_use() if _last_chosen is None else _last_chosen
    return contextlib.nullcontext() if ordinal is None else torch.cuda.device(ordinal)
