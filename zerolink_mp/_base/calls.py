"""Putting a call into a pickle."""

from typing import Any

Reduced = tuple[Any, ...]
"""What ``__reduce__`` returns: a function, its arguments, and perhaps a state."""


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Reduced:
        return self._reduced
