"""Finding the datasets inside a dataset, and what the training process has assigned in them since workers began."""

from __future__ import annotations

from typing import Any

from torch.utils.data import Dataset

Changes = list[tuple[Any, dict[str, Any], list[str]]]
"""For each dataset that has changed: the attributes to put back, and the names of those to remove."""


def within(dataset: object) -> list[Any]:
    """It and those that it wraps, as a Subset or a ConcatDataset does."""
    found, seen = [dataset], {id(dataset)}
    for outer in found:
        for value in list(getattr(outer, "__dict__", {}).values()):
            # A list of samples may be very long, so its first item speaks for it.
            is_many = type(value) in (list, tuple) and value and isinstance(value[0], Dataset)
            for inner in value if is_many else (value,):
                if isinstance(inner, Dataset) and id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(inner)
    return found


class Original:
    """The first workers never see an assignment such as ``dataset.epoch = 2``, so a successor must not either."""

    def __init__(self, dataset: object) -> None:
        self._attributes = [(each, dict(vars(each))) for each in within(dataset) if hasattr(each, "__dict__")]

    def changes(self) -> Changes:
        found = []
        for dataset, before in self._attributes:
            now = dict(vars(dataset))
            replaced = {name: value for name, value in before.items() if name not in now or now[name] is not value}
            if (added := [name for name in now if name not in before]) or replaced:
                found.append((dataset, replaced, added))
        return found


_set_aside: list[object] = []  # a finalizer could close a file or a connection that the training process is using


def undo(changes: Changes) -> None:
    for dataset, replaced, added in changes:
        _set_aside.append(dict(attributes := dataset.__dict__))
        attributes.update(replaced)
        for name in added:
            attributes.pop(name, None)
