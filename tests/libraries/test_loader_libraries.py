"""mp.DataLoader over other libraries' streams, and as other libraries rebuild it."""

import random

import pytest
import torch
from data.loader_support import QUIET, Poisoned, assert_same_as_torch, restarts
from torch.utils.data import IterableDataset

import zerolink_mp as mp
from zerolink_mp._data.loading import streams

pytestmark = [QUIET, pytest.mark.isolated]


@pytest.fixture(autouse=True)
def snapshot_after_each_batch(monkeypatch):
    monkeypatch.setattr(streams, "_WORK_PER_SNAPSHOT", 0)


def noisy(row):
    return {"x": row["x"] + random.random()}


STAGES = {
    "plain": lambda rows: rows.with_format("torch"),
    "random map, filter": lambda rows: rows.filter(lambda row: row["x"] % 7).map(noisy),
    "batched map": lambda rows: rows.map(lambda rows: {"x": [-x for x in rows["x"]]}, batched=True, batch_size=7),
    "random batched map": lambda rows: rows.map(
        lambda rows: {"x": [x + random.random() for x in rows["x"]]}, batched=True, batch_size=7
    ),
    "shuffle buffer": lambda rows: rows.shuffle(seed=1, buffer_size=16),
}


class Wrapper(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (row["x"] for row in self.rows)

    def state_dict(self):
        return {"rows": self.rows.state_dict()}

    def load_state_dict(self, state):
        self.rows.load_state_dict(state["rows"])


@pytest.mark.parametrize("way", ["as it is", "set_epoch", "wrapped"])
@pytest.mark.parametrize("stages", STAGES)
def test_a_hugging_face_stream_resumes_exactly(stages, way):
    datasets = pytest.importorskip("datasets")
    rows = STAGES[stages](datasets.Dataset.from_dict({"x": range(90)}).to_iterable_dataset(num_shards=6))
    dataset = Wrapper(rows) if way == "wrapped" else rows
    each_epoch = rows.set_epoch if way == "set_epoch" else None
    assert_same_as_torch(lambda: dataset, (5, 9, 14, 23, 24, 31), persistent_workers=True, each_epoch=each_epoch)


def pipeline():
    from torchdata import nodes

    return Wrapper(nodes.Loader(nodes.Mapper(nodes.IterableWrapper([{"x": x} for x in range(24)]), noisy)))


class Sampled(IterableDataset):
    def __iter__(self):
        from torchdata.stateful_dataloader.sampler import RandomSampler

        return iter(RandomSampler(range(23), generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize("dataset", [pipeline, Sampled])
def test_torchdatas_iterators_resume_exactly(dataset):
    pytest.importorskip("torchdata.nodes")
    assert_same_as_torch(dataset, (3, 6, 9, 12, 13, 17), persistent_workers=True)


def test_it_still_replaces_workers_after_accelerate_has_prepared_it():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    assert len(list(accelerator.prepare(mp.DataLoader(Poisoned(13, times=3), 4, num_workers=2, retries=3)))) == 12
    assert restarts() == 3


def test_lightning_can_give_it_another_sampler():
    pytest.importorskip("lightning")
    from lightning.fabric.utilities.data import _replace_dunder_methods
    from lightning.pytorch.utilities.data import _update_dataloader

    def make():
        return mp.DataLoader(Poisoned(13, times=3), 4, shuffle=True, num_workers=2, retries=3)

    with _replace_dunder_methods(torch.utils.data.DataLoader, "dataset"):  # as around train_dataloader()
        watched = make()
    for loader in (watched, make()):
        rebuilt = _update_dataloader(loader, torch.utils.data.SequentialSampler(range(20)))
        assert (type(rebuilt), len(list(rebuilt))) == (mp.DataLoader, 5)
    assert restarts() == 6
