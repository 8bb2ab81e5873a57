"""The public calls that share an object by name."""

from __future__ import annotations

import numbers
import time
from typing import Any, Self

from .._base.extension import lib
from .._memory import names, registry
from .._memory.name_files import Record
from .._tensors import devices
from . import snapshot

_POLL_SECONDS = 0.02
_SEARCH_SECONDS = 1  # between looks into other mount namespaces
_MOST_LISTED = 100


class UnknownNameError(KeyError):
    def __str__(self) -> str:
        """KeyError would quote the message."""
        return str(self.args[0])


class Publication:
    """What `publish` returns. Dropping it changes nothing; closing it, or leaving its ``with``, withdraws the name."""

    __module__ = "zerolink_mp"

    def __init__(self, record: Record) -> None:
        self._record = record

    @property
    def name(self) -> str:
        return self._record.name

    def close(self) -> None:
        """Withdraws this version, if the name still stands for it. Readers keep what they have attached.

        It has effect only in the process that published.
        """
        names.unbind(self._record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Publication {self.name!r}>"


def _check(call: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{call}() takes a name first, as a str, not {type(name).__name__}")
    if not devices.host.has_pool:
        raise RuntimeError(
            f"{call}() needs the pool, which is off in this process. Run on Linux with the compiled extension and "
            "without ZEROLINK_DISABLE, or pass the object through torch.save() and torch.load(mmap=True)."
        )


def publish(name: str, obj: object) -> Publication:
    """Puts a snapshot of `obj` in the pool, where any program of this user can `attach` it by `name`.

    `obj` is a module, a state dict, or anything else that ``torch.save`` takes. Each storage is copied once, on its own
    device, and `obj` is left as it was. The name stands until it is published again by any process, which replaces it
    atomically, until the returned handle is closed, or until this process ends.
    """
    _check("publish", name)
    try:
        return Publication(names.bind(name, snapshot.take(obj)))
    except OSError as error:
        remedy = "Close publications, put more under one name, or raise ulimit -n."
        raise registry.explain(error, f"publish {name!r}", remedy) from None


def attach(name: str, timeout: float | None = None, *, writable: bool = False) -> Any:
    """The object that is published as `name`, with its tensors over the published memory.

    The tensors stay valid, and stay that version, whatever becomes of the name or the publisher.

    Args:
        name: As given to `publish`.
        timeout: How many seconds to wait for the name. None does not wait, and ``math.inf`` waits for good.
        writable: Whether writes to host tensors reach the other readers. By default they stay in this copy of the
            object. A write to a GPU tensor always reaches the others.

    Raises:
        KeyError: Nothing is published under that name. The message lists the names that are.
    """
    _check("attach", name)
    if timeout is not None and not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {type(timeout).__name__}")
    if timeout is not None and not float(timeout) >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {timeout!r}. To wait for good, pass math.inf.")
    if not isinstance(writable, bool):
        raise TypeError(f"writable must be True or False, not {writable!r}")

    search_at = time.monotonic()
    deadline = search_at + (timeout or 0)
    while (found := names.look_up(name)) is None:
        if (now := time.monotonic()) >= min(search_at, deadline):
            if (found := names.look_elsewhere(name)) is not None:
                break
            search_at = time.monotonic() + _SEARCH_SECONDS
        if now >= deadline:
            lib.zl_close_idle_pools()  # such as that of a publisher that has ended
            raise _unknown(name, timeout)
        time.sleep(min(_POLL_SECONDS, deadline - now))
    return snapshot.load(found, writable)


def _unknown(name: str, timeout: float | None) -> UnknownNameError:
    known = names.known(_MOST_LISTED + 1)
    listed = ", ".join(map(repr, known[:_MOST_LISTED])) or "none"
    if len(known) > _MOST_LISTED:
        listed += " and more"
    waited = f" after {float(timeout):g} s" if timeout else ""
    return UnknownNameError(
        f"nothing is published as {name!r}{waited}. Known names: {listed}. A name lasts as long as its publisher, "
        "which must run as the same user, with the same ZEROLINK_DIR or with none. If it is in another container, set "
        "ZEROLINK_DIR to a folder that both share, before zerolink_mp is imported. To wait for a name, pass timeout=."
    )
