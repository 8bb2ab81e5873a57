"""The table of kinds: the types that the codec does not leave to ordinary pickling."""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import MethodType
from typing import Any

from .owners import Owner

Reducer = Callable[[Any, Any], Any]
"""Takes the owner and an object, and returns what ``__reduce__`` would."""

forking_table: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
"""What the standard library's channels use. It has the last word on sending, so a user's own entry wins over ours."""
entries: dict[type, Callable[[Any], Any]] = {}
"""Our entries for that table. Our picklers swap each for its reducer in `senders`, so an entry itself runs only in
another library's pickler. That names no owner, so the outbox is used."""
senders: dict[object, Reducer] = {}
"""The `send` reducer that each known entry of that table stands for."""
by_way: dict[str, dict[type, Reducer]] = {"send": {}, "split": {}, "store": {}}
shortcuts: dict[type, Callable[[Any], list[Any] | None]] = {}
classes: tuple[type, ...] = ()
"""The keys of `entries`, in a form that another thread's `register` does not change under a loop."""
free_buffers: Callable[[list[Any]], None] = list.clear
"""Empties a list of the memory that moved storages have left, if it can without the GIL."""

_in_forking_table = False
_yielding: set[type] = set()


def _send_by_outbox(send: Reducer, obj: object) -> Any:
    return send(Owner(), obj)


def register(
    cls: type,
    *,
    send: Reducer | None = None,
    in_place_of: object = None,
    yields: bool = False,
    send_on_queue: Reducer | None = None,
    shortcut: Callable[[Any], list[Any] | None] | None = None,
    split: Reducer | None = None,
    store: Reducer | None = None,
) -> None:
    """Makes `cls` a kind. Where a reducer is left out, its objects are pickled as usual.

    All reducers but `send` also get the subclasses of `cls`, and may return NotImplemented for ordinary pickling.

    Args:
        send: For any channel. It calls ``owner.keep`` on each block to be shared, or returns Blocks or tensors.
        in_place_of: Another library's entry for ForkingPickler. Wherever that is found, `send` is used instead.
        yields: Whether any other entry that ForkingPickler already has for `cls` stays there.
        send_on_queue: Takes the place of `send` on our own queues and pipes, which pickle with protocol 5.
        shortcut: For an object that is the whole item there. It returns the parts of its pickle, or else None.
        split: For `publish` and Ray. Only a Block or a bare tensor may go to ``owner.set_aside``. Most kinds just
            return those among their arguments, and the same reducer then serves as `send`.
        store: For a SharedList. It puts the memory's bytes into the pickle.
    """
    global classes
    if yields:
        _yielding.add(cls)
    if shortcut is not None:
        shortcuts[cls] = shortcut
    if send is not None:
        entries[cls] = functools.partial(_send_by_outbox, send)
        senders.update({entry: send for entry in (entries[cls], in_place_of) if entry})
        classes = tuple(entries)
        if _in_forking_table:
            _enter(cls)
    for way, reducer in {"send": send_on_queue, "split": split, "store": store}.items():
        if reducer is not None:
            by_way[way][cls] = reducer


def bind(table: dict[type, Any], owner: Owner) -> dict[type, Any]:
    """Makes the kinds in one pickler's copy of the table send for `owner`. Returns the entries that it replaced."""
    ours = {cls: entry for cls in classes if (entry := table.get(cls)) in senders}
    for cls, entry in ours.items():
        table[cls] = MethodType(senders[entry], owner)
    return ours


def _enter(cls: type) -> None:
    if cls not in _yielding or forking_table.get(cls, entries[cls]) in senders:
        forking_table[cls] = entries[cls]


def enter_forking_table() -> None:
    """From now on ForkingPickler uses the kinds, those that are registered later too."""
    global _in_forking_table
    _in_forking_table = True
    restore_forking_table()


def restore_forking_table() -> None:
    """Puts our entries back over torch's, if they were there before."""
    if _in_forking_table:
        for cls in classes:
            _enter(cls)
