"""A channel whose items need special care, such as the one on which a DataLoader's worker returns its batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from .._base.extension import native


class Route(Protocol):
    @property
    def scope(self) -> native.Lease:
        """Owns the tickets, if the channel is a standard queue."""

    def substitute_in(self, item: Any) -> Callable[[Any], Any]:
        """The `Owner.substitute` for one item."""

    def report_of_failure(self, item: Any) -> object:
        """What to send in place of an item that could not be. It is called while that error is being handled."""


find: Callable[[object], Route | None] = lambda queue: None  # noqa: E731
"""The route of one of our queues, or for None that of the standard queue which this thread feeds."""
