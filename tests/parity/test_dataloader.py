"""DataLoader gives the same batches whichever module supplies its context and hook."""

import os

import numpy as np
import pytest
import torch
from support import PATIENCE_S, die, mp, values_in
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

HOOK = getattr(mp, "worker_init_fn", None)


def load(dataset, ctx, **options):
    options = {"num_workers": 2, "worker_init_fn": HOOK, "timeout": PATIENCE_S} | options
    return DataLoader(dataset, multiprocessing_context=ctx, **options)


def plain(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.shape, batch.tolist()
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return [plain(item) for item in batch] if isinstance(batch, list | tuple) else batch


class Records(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, i):
        image = torch.arange(24.0).reshape(2, 3, 4).transpose(0, 2) + i
        extras = (np.full(3, i, np.int16), torch.tensor(i % 2 == 0), torch.empty(0))
        return {"image": image, "label": i, "weight": i / 2, "name": f"record {i}", "extras": extras}


def test_persistent_workers_give_the_batches_of_a_single_process(ctx):
    expected = [plain(batch) for batch in DataLoader(Records(), batch_size=4)]
    loader = load(Records(), ctx, batch_size=4, persistent_workers=True)
    first_epoch = list(loader)
    next(iter(loader))
    assert [plain(batch) for batch in loader] == expected
    assert [plain(batch) for batch in first_epoch] == expected
    assert all(batch["image"].is_shared() for batch in first_epoch)


@pytest.mark.parametrize("context", ["module", "name", "default"])
@pytest.mark.parametrize("hook", [HOOK, None], ids=["hook", "no hook"])
def test_hook_and_context_are_each_optional(context, hook):
    ctx = {"module": mp.get_context(), "name": "forkserver", "default": None}[context]
    batches = load(Records(), ctx, batch_size=4, worker_init_fn=hook, num_workers=1)
    assert plain(list(batches)) == plain(list(DataLoader(Records(), batch_size=4)))


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (torch.full((5,), i) for i in range(worker.id, 21, worker.num_workers))


def test_iterable_dataset_yields_each_item_once(quick_ctx):
    rows = torch.cat(list(load(Stream(), quick_ctx, batch_size=4)))
    assert sorted(values_in(row) for row in rows) == [[i] for i in range(21)]


def test_shuffling_follows_the_seed(quick_ctx):
    dataset = TensorDataset(torch.arange(40.0).reshape(20, 2), torch.arange(20))

    def options():
        return {"batch_size": 3, "shuffle": True, "drop_last": True, "generator": torch.Generator().manual_seed(1)}

    assert plain(list(load(dataset, quick_ctx, **options()))) == plain(list(DataLoader(dataset, **options())))


def test_unbatched_rows_and_custom_collation_arrive_intact(fork):
    rows = torch.arange(6000.0).reshape(6, 1000)
    assert torch.equal(torch.stack(list(load(rows, fork, batch_size=None))), rows)
    ragged = [torch.ones(length) for length in range(1, 7)]
    options = {"batch_size": 3, "collate_fn": torch.nn.utils.rnn.pad_sequence}
    assert plain(list(load(ragged, fork, **options))) == plain(list(DataLoader(ragged, **options)))


def test_samples_of_mixed_dtypes_are_promoted(fork):
    samples = [torch.ones(4, dtype=torch.float64), torch.full((4,), 2, dtype=torch.int32)]
    assert plain(list(load(samples, fork, batch_size=2))) == plain(list(DataLoader(samples, batch_size=2)))


class Visits(Dataset):
    def __init__(self):
        self.counts = torch.zeros(8).share_memory_()

    def __len__(self):
        return 8

    def __getitem__(self, i):
        self.counts[i] += 1
        return self.counts[i : i + 1]


def test_shared_state_of_a_dataset_stays_shared(quick_ctx):
    dataset = Visits()
    slices = list(load(dataset, quick_ctx, batch_size=None))
    assert values_in(dataset.counts) == [1]
    dataset.counts.fill_(5)
    assert values_in(torch.cat(slices)) == [5]


class Faulty(Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return self.fault() if i == 2 else torch.full((4,), i)


def test_exception_in_a_worker_is_raised_in_its_place(fork):
    batches = iter(load(Faulty(lambda: 1 / 0), fork))
    assert [values_in(next(batches)) for _ in range(2)] == [[0], [1]]
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        next(batches)
    assert [values_in(batch) for batch in batches] == [[3]]


def test_death_of_a_worker_is_reported_instead_of_hanging(fork):
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(load([0], fork, num_workers=1, collate_fn=lambda _: die(), timeout=0))


def test_stalled_worker_trips_the_timeout(fork):
    release = fork.Event()
    batches = iter(load([0], fork, num_workers=1, collate_fn=lambda _: release.wait(PATIENCE_S), timeout=0.1))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    release.set()


def test_leaving_the_loop_early_ends_the_workers(fork):
    loader = load(range(100), fork, collate_fn=lambda _: torch.tensor(os.getpid()))
    for batch in loader:
        assert batch.item() in [worker.pid for worker in mp.active_children()]
        break
    assert mp.active_children() == []
