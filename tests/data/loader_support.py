"""Datasets, and a way to run epochs with deaths in them, for the tests of mp.DataLoader."""

import random
import warnings

import numpy as np
import pytest
import torch
from support import PATIENCE_S, die
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import zerolink_mp as mp
from zerolink_mp._memory import home, lib

QUIET = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*has taken its place")


def augmented(number):
    """Draws from each global generator. The normal draws leave a spare value in two of them."""
    return torch.rand(2, dtype=torch.float64) + np.random.normal() + random.gauss() + 100 * number


class Noisy(Dataset):
    def __init__(self, count=48):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return augmented(i)


class Poisoned(Noisy):
    def __init__(self, poison, times=1000, act=die):
        super().__init__()
        self.poison, self.times, self.act, self.tries = poison, times, act, mp.RawValue("i")

    def __getitem__(self, i):
        if i == self.poison:
            self.tries.value += 1
            if self.tries.value <= self.times:
                self.act()
        return super().__getitem__(i)


def share_of(count):
    worker = get_worker_info()
    return range(count)[worker.id :: worker.num_workers]


class Counting(IterableDataset):
    """Its place and its epoch carry over from one pass to the next."""

    def __init__(self, count=45):
        self.count, self.place, self.epoch = count, 0, 0

    def __iter__(self):
        for number in share_of(self.count)[self.place :]:
            self.place += 1
            yield augmented(number + 1000 * self.epoch)
        self.place, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"place": self.place, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


def restarts():
    return home().figures().counters[lib.ZL_LOADER_RESTARTS]


def kill_worker(batches, worker_id):
    worker = batches._workers[worker_id]
    worker.kill()
    worker.join(PATIENCE_S)


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return batch.tolist() if hasattr(batch, "tolist") else batch


def epochs(kind, dataset, kills=(), count=2, stop_after=None, each_epoch=None, **options):
    """All batches, and last a draw that shows what the loader has taken from this process's generator.

    After each number of batches in `kills` a worker is killed, each in turn.
    """
    torch.manual_seed(0)
    options = {"batch_size": 4, "num_workers": 2, "timeout": PATIENCE_S, "multiprocessing_context": "fork"} | options
    loader, seen = kind(dataset, **options), []
    for epoch in range(count):
        if each_epoch:
            each_epoch(epoch)
        for number, batch in enumerate(batches := iter(loader), 1):
            seen.append(plain(batch))
            if len(seen) in kills:
                kill_worker(batches, kills.index(len(seen)) % loader.num_workers)
            if number == stop_after:
                break
    return [*seen, torch.rand(1).item()]


def assert_same_as_torch(make_dataset, kills, kind=mp.DataLoader, **options):
    expected = epochs(torch.utils.data.DataLoader, make_dataset(), **options | {"multiprocessing_context": "fork"})
    before = restarts()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert epochs(kind, make_dataset(), kills, **options) == expected
    said = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert 1 <= len(said) == restarts() - before <= len(kills), said
    assert all("was killed by SIGKILL" in text for text in said), said
