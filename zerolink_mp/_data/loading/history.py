"""What a seat remembers of its worker's replies, so that a successor can reach the same point."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._compat.loaders import Outcome, Task


class Snapshot(NamedTuple):
    """An IterableDataset after one of its batches."""

    state: bytes | None
    """None if loading it would not bring the dataset back to this point."""
    digests: tuple[int | None, int | None]
    """Of the batch and of the state."""


class Mark(NamedTuple):
    """Where a worker stands after a task."""

    generators: bytes
    is_enough: bool
    """Whether a new worker needs no more than the generators' states to go on from here."""
    snapshot: Snapshot | None = None


class History:
    """A successor starts from `generators` and `state`, and does the `steps` again without replying.

    A stream starts from its last snapshot but one. So its iterator is running again, as the old one was, before an
    epoch ends or the next begins. And the batch of the last snapshot shows whether it has resumed in the right place.
    """

    def __init__(self) -> None:
        self.generators: bytes | None = None
        self.state: bytes | None = None
        self.steps: list[tuple[Task, Outcome | None]] = []
        self.marks: dict[int, Mark] = {}
        """By step. Kept are those of the last snapshot, the start of each epoch, and the last step."""
        self._last_snapshot: int | None = None

    def record(self, task: Task, outcome: Outcome | None, mark: Mark | None) -> None:
        """The outcome and the mark are None for a reply that could not be loaded."""
        if mark is not None and mark.is_enough:
            self.generators, self.state, self.steps, self.marks = mark.generators, None, [], {}
            self._last_snapshot = None
            return
        last = len(self.steps) - 1
        if last >= 0 and last != self._last_snapshot and self.steps[last][1] is not Outcome.NEW_EPOCH:
            self.marks.pop(last, None)
        self.steps.append(self._step(task, outcome))
        if mark is not None:
            if mark.snapshot is not None:
                self._pass_last_snapshot()
                self._last_snapshot = len(self.steps) - 1
            self.marks[len(self.steps) - 1] = mark

    def _step(self, task: Task, outcome: Outcome | None) -> Any:
        """A stream's tasks are all alike, and there may be millions."""
        if self.steps and outcome is Outcome.BATCH:
            before, its_outcome = step = self.steps[-1]
            if its_outcome is outcome and before.epoch == task.epoch:
                return step
        return task, outcome

    def _pass_last_snapshot(self) -> None:
        if (at := self._last_snapshot) is None:
            return
        generators, _, snapshot = self.marks.pop(at)
        # Datasets differ in what a state means that is loaded at the end of an epoch: some end, and some start over.
        if snapshot is not None and snapshot.state is not None and self.steps[at + 1][1] is Outcome.BATCH:
            self.generators, self.state = generators, snapshot.state
            del self.steps[: at + 1]
            self.marks = {step - at - 1: mark for step, mark in self.marks.items() if step > at}
