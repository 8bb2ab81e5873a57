"""An IterableDataset resumes from its state_dict(), or the loop gets an error. No sample is lost or repeated."""

import random
import threading

import pytest
import torch
from support import die, wait_until_asleep
from torch.utils.data import IterableDataset

import zerolink_mp as mp
from zerolink_mp._data.loading import streams

from .loader_support import QUIET, Counting, assert_same_as_torch, augmented, epochs, kill_worker, restarts, share_of

pytestmark = QUIET


@pytest.fixture(autouse=True)
def snapshot_after_each_batch(monkeypatch):
    monkeypatch.setattr(streams, "_WORK_PER_SNAPSHOT", 0)


class StartsOver(IterableDataset):
    """A loaded state is for the next pass only."""

    start = place = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for number in share_of(45)[self.place :]:
            self.place += 1
            yield augmented(number)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class Cursor:
    def __init__(self):
        self.left = random.sample(share_of(45), len(share_of(45)))

    def __next__(self):
        if not self.left:
            raise StopIteration
        return augmented(self.left.pop())

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class StateInIterator(IterableDataset):
    def __iter__(self):
        return Cursor()


WAYS = {
    "fresh": {},
    "persistent": {"persistent_workers": True},
    "left early": {"persistent_workers": True, "stop_after": 4, "count": 5},
}


@pytest.mark.parametrize(
    ("dataset", "way"),
    [
        pytest.param(dataset, way, marks=() if row == column else pytest.mark.slow)
        for row, dataset in enumerate([StateInIterator, StartsOver, Counting])
        for column, way in enumerate(WAYS)
    ],
)
def test_a_stream_with_a_state_resumes(dataset, way):
    assert_same_as_torch(dataset, (1, 4, 9, 11, 12, 13, 16), **WAYS[way])


def test_a_stream_resumes_unbatched_and_under_a_fork_server():
    assert_same_as_torch(Counting, (9,), count=1, batch_size=None, multiprocessing_context="forkserver")


def test_a_stream_resumes_when_snapshots_are_rare(monkeypatch):
    monkeypatch.setattr(streams, "_WORK_PER_SNAPSHOT", 1e9)
    assert_same_as_torch(Counting, (3, 6, 16), persistent_workers=True)


class Tallied(Counting):
    def __init__(self):
        super().__init__(100)
        self.reads = mp.RawValue("i")

    def __iter__(self):
        for sample in super().__iter__():
            self.reads.value += 1
            yield sample


def test_resuming_does_not_read_from_the_beginning():
    epochs(mp.DataLoader, dataset := Tallied(), (15,), count=1, num_workers=1)
    assert restarts() == 1
    assert 100 < dataset.reads.value <= 100 + 2 * 4


class Stateless(IterableDataset):
    def __iter__(self):
        return iter(share_of(45))


class Unpicklable(Counting):
    def state_dict(self):
        return {"lock": threading.Lock()}


class Lagging(Counting):
    def __iter__(self):
        for number in share_of(self.count)[self.place :]:
            yield number
            self.place += 1


@pytest.mark.parametrize(
    ("dataset", "words"),
    [(Stateless, "no state_dict"), (Unpicklable, "could not be saved.*lock"), (Lagging, "another place")],
)
def test_a_stream_that_cannot_resume_raises_and_goes_on_raising(dataset, words):
    assert len(epochs(mp.DataLoader, dataset(), count=1)) == 12 + 1
    batches = iter(mp.DataLoader(dataset(), 2, num_workers=2))
    for _ in range(6):
        next(batches)
    kill_worker(batches, 0)
    for _ in range(2):
        with pytest.raises(mp.WorkerDiedError, match=f"SIGKILL.*cannot be resumed: .*{words}"):
            list(batches)
    assert mp.active_children() == []


class TakesAShard(IterableDataset):
    def __init__(self):
        self.taken = mp.RawValue("i")

    def __iter__(self):
        self.taken.value += 1
        return iter([1]) if self.taken.value > 1 else die()


def test_a_stateless_stream_that_dies_before_its_first_sample_raises():
    with pytest.raises(mp.WorkerDiedError, match="cannot be resumed"):
        epochs(mp.DataLoader, TakesAShard(), num_workers=1)


def test_a_stateless_stream_needs_no_worker_after_its_end():
    batches = iter(mp.DataLoader(Stateless(), 4, num_workers=2, multiprocessing_context="fork"))
    seen = [next(batches).tolist() for _ in range(12)]
    wait_until_asleep(batches._workers[0].pid, or_ended=True)  # so it has said that its share is over
    kill_worker(batches, 0)
    assert seen + list(batches) == epochs(torch.utils.data.DataLoader, Stateless(), count=1)[:-1]


class OrderNotInState(Counting):
    def __iter__(self):
        for number in random.sample(range(45), 45)[self.place :]:
            self.place += 1
            yield number


def test_a_state_that_does_not_decide_the_samples_gives_a_warning():
    with pytest.warns(RuntimeWarning, match="not in its state"):
        epochs(mp.DataLoader, OrderNotInState(), (6,), count=1)


class CannotLoad(Counting):
    def load_state_dict(self, state):
        raise FileNotFoundError("the shard has gone")


def test_an_error_in_load_state_dict_reaches_the_loop():
    with pytest.raises(FileNotFoundError, match="the shard has gone"):
        epochs(mp.DataLoader, CannotLoad(), (6,))


class Deadly(Counting):
    def __iter__(self):
        for sample in super().__iter__():
            yield sample if self.place != 10 else die()


def test_a_stream_that_always_kills_raises():
    with pytest.raises(mp.WorkerDiedError, match="try 3 at its next batch"):
        epochs(mp.DataLoader, Deadly(), num_workers=1)
