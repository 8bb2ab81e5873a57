"""What the DataLoader hook adds: batches born in the pool, small slices, and nothing stranded."""

import gc
import multiprocessing
import threading
import zlib

import numpy as np
import pytest
import torch
from support import KIB, MIB, PATIENCE_S, kept, values_in, wait_for_live_bytes, wait_until
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

import zerolink_mp as mp
from zerolink_mp._memory import home, lib

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Numbered(Dataset):
    def __init__(self, count, length=16 * KIB):
        self.count, self.length = count, length

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return torch.full((self.length,), float(i))


def load(dataset, ctx, **options):
    options = {"num_workers": 2, "worker_init_fn": mp.worker_init_fn, "timeout": PATIENCE_S} | options
    return DataLoader(dataset, multiprocessing_context=ctx, **options)


def collate_and_report(samples):
    batch = default_collate(samples)
    return batch, mp.is_pooled(batch), kept.get("initialised")


def note_worker(worker_id):
    kept["initialised"] = (worker_id, get_worker_info().id)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_hook_alone_collates_into_the_pool_and_runs_the_users_hook(method):
    hook = mp.with_worker_init(note_worker)
    batches = list(load(Numbered(8), method, batch_size=2, collate_fn=collate_and_report, worker_init_fn=hook))
    assert [values_in(batch) for batch, _, _ in batches] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert [born_pooled for _, born_pooled, _ in batches] == [True] * 4
    assert [worker for _, _, worker in batches] == [(0, 0), (1, 1)] * 2
    assert (mp.stats().live_blocks, mp.stats().fallbacks) == (4, 0)


def noise(*shape, dtype=torch.float32, seed=0):
    return torch.randint(0, 2 if dtype is torch.bool else 100, shape, generator=torch.manual_seed(seed)).to(dtype)


def several(*shape, count=3, **options):
    return [noise(*shape, seed=seed, **options) for seed in range(count)]


SAMPLES = {
    **{str(dtype): lambda dtype=dtype: several(5, 7, dtype=dtype) for dtype in (torch.bool, torch.half, torch.int64)},
    "large, with odd starts and ends": lambda: [t[3:] for t in several(3 * MIB + 40, dtype=torch.uint8)],
    "large, of small samples": lambda: several(1001, count=2200),
    "scalars": several,
    "one sample": lambda: several(4, count=1),
    "one tensor again and again": lambda: [noise(4)] * 3,
    "rows of one tensor": lambda: list(noise(6, 4)),
    "sides of 1 with any stride": lambda: [t[:1, None] for t in several(4, 6)],
    "arrays": lambda: [np.arange(6.0).reshape(2, 3) + i for i in range(3)],
    "pairs": lambda: list(zip(several(2), several(3, 1), strict=True)),
    "eight dimensions": lambda: several(*[2] * 8),
    "empty": lambda: several(0, 3),
    "complex": lambda: several(4, dtype=torch.complex64),
    "transposed": lambda: [t.t() for t in several(3, 3)],
    "last one transposed": lambda: [*several(3, 3), noise(3, 3).t()],
    "last one expanded": lambda: [*several(3), torch.ones(1).expand(3)],
    "last one negative": lambda: [*several(3), torch._neg_view(noise(3))],
    "last one of another dtype": lambda: [*several(3), noise(3, dtype=torch.int32)],
    "last one of another shape": lambda: [*several(2, 3), noise(3, 2)],
    "last one of another rank": lambda: [*several(3), noise(3, 1)],
    "last one needs a gradient": lambda: [*several(3), noise(3).requires_grad_()],
    "last one is no tensor": lambda: [*several(3), None],
    "views of no memory": lambda: [torch._efficientzerotensor(9)[3:]] * 2,
    "sparse": lambda: [t.to_sparse() for t in several(3)],
}


def collate_and_describe(names):
    def describe(tensor):
        values = tensor.contiguous().numpy().tobytes()
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.untyped_storage().nbytes(), zlib.crc32(values)

    try:
        batch = default_collate(SAMPLES[names[0]]())
    except (RuntimeError, TypeError, AttributeError) as error:
        return names[0], repr(error)
    return names[0], [describe(tensor) for tensor in (batch if isinstance(batch, list) else [batch])]


@pytest.mark.long
def test_the_hook_collates_as_torch_does(fork):
    options = {"num_workers": 1, "collate_fn": collate_and_describe}
    expected = dict(load(list(SAMPLES), fork, worker_init_fn=None, **options))
    assert dict(load(list(SAMPLES), fork, **options)) == expected
    assert sum(isinstance(outcome, str) for outcome in expected.values()) == 6


def refuse_to_stack(worker_id):
    torch.stack = None


def test_the_hook_stacks_plain_samples_itself(fork):
    batches = list(load(Numbered(4), fork, batch_size=2, worker_init_fn=mp.with_worker_init(refuse_to_stack)))
    assert [values_in(batch) for batch in batches] == [[0, 1], [2, 3]]


def test_the_hook_leaves_a_users_own_default_for_tensors(fork):
    default_collate_fn_map[torch.Tensor] = lambda batch, collate_fn_map: len(batch)
    assert list(load(Numbered(3), fork, batch_size=2)) == [2, 1]


def test_error_in_the_users_hook_reaches_the_loop(fork):
    with pytest.raises(ZeroDivisionError):
        list(load(Numbered(2), fork, worker_init_fn=mp.with_worker_init(lambda _: 1 / 0)))


class Frames(Dataset):
    """Decodes an 8 MiB clip for each 64 KiB that it returns."""

    def __init__(self, cut):
        self.cut = cut

    def __len__(self):
        return 3

    def __getitem__(self, i):
        return self.cut(torch.arange(2.0 * MIB).reshape(128, 128, 128) + i)


@pytest.mark.parametrize("cut", [lambda clip: clip[7], lambda clip: clip[:, 7].t()], ids=["dense", "strided"])
def test_small_slice_of_a_private_storage_ships_only_itself(fork, cut):
    dataset = Frames(cut)
    for i, frame in enumerate(load(dataset, fork, batch_size=None, num_workers=1)):
        assert torch.equal(frame, dataset[i])
        assert frame.untyped_storage().nbytes() <= 2 * frame.nbytes
    assert mp.stats().peak_bytes < 8 * MIB


def test_overlapping_views_of_one_sample_stay_one_storage(fork):
    dataset = Frames(lambda clip: (clip, clip[7]))
    clip, frame = next(iter(load(dataset, fork, batch_size=None, num_workers=1)))
    clip.fill_(-1)
    assert values_in(frame) == [-1]


def break_early(loader, times):
    for _ in range(times):
        for batch in loader:
            assert values_in(batch) == [0, 1]
            break


@pytest.mark.parametrize("times", [8, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ctx", [mp.get_context("fork"), "fork"], ids=["our queues", "hook alone"])
def test_early_breaks_leave_memory_flat(ctx, times):
    break_early(load(Numbered(64, 128 * KIB), ctx, batch_size=2), times)
    wait_for_live_bytes(0)
    assert mp.stats().peak_bytes <= 16 * MIB


def test_early_breaks_with_persistent_workers_leave_memory_flat():
    break_early(load(Numbered(64, 128 * KIB), "fork", batch_size=2, persistent_workers=True), 40)
    wait_for_live_bytes(0)
    assert mp.stats().peak_bytes <= 16 * MIB


class Reporting(Numbered):
    def __init__(self, side_channel):
        super().__init__(2)
        self.side_channel = side_channel

    def __getitem__(self, i):
        self.side_channel.send(super().__getitem__(i))
        return i


def test_what_a_worker_sends_elsewhere_outlives_it():
    here, there = mp.Pipe()
    assert len(list(load(Reporting(there), "fork", num_workers=1))) == 2
    assert mp.stats().live_blocks == 2
    assert [values_in(here.recv()) for _ in range(2)] == [[0], [1]]


@pytest.mark.parametrize("batch_size", [1, None], ids=["while collating", "while sending"])
@pytest.mark.parametrize("ctx", [mp.get_context("fork"), "fork"], ids=["our queues", "hook alone"])
def test_full_pool_is_an_error_in_the_loop_and_not_a_hang(ctx, batch_size):
    mp.configure(limit=16 * MIB)
    hoard, batches = [], iter(load(Numbered(64, 256 * KIB), ctx, batch_size=batch_size))
    with pytest.raises(mp.PoolExhaustedError, match="limit"):
        hoard.extend(batches)
    # If the iterator went with the exception's cycle, torch would wait five seconds for each worker.
    gc.collect()
    assert 4 <= len(hoard) <= 16
    assert [values_in(batch) for batch in hoard] == [[i] for i in range(len(hoard))]


class Logging(Dataset):
    """Puts on a standard queue, whose feeder is then held up while it looks for the worker's result queue."""

    def __init__(self):
        self.log, self.looking, self.batches_sent = multiprocessing.Queue(), threading.Event(), threading.Event()

    def __len__(self):
        return 3

    def hold_up(self, frame, event, _):
        is_log = threading.current_thread() is self.log._thread
        if is_log and event == "return" and frame.f_code.co_name == "find_result_queue":
            self.looking.set()
            self.batches_sent.wait(PATIENCE_S)

    def __getitem__(self, i):
        if i == 0:
            threading.setprofile(self.hold_up)
            self.log.put(torch.empty(0))  # a feeder looks only when it meets a tensor
            assert self.looking.wait(PATIENCE_S)
        if i == 2:
            wait_until(lambda: home().figures().counters[lib.ZL_TENSORS_SENT] == 2)
            self.batches_sent.set()
        return torch.full((4,), i)


def test_another_queues_feeder_does_not_free_the_unread_batches():
    dataset, fork = Logging(), multiprocessing.get_context("fork")
    batches = iter(load(dataset, fork, num_workers=1, prefetch_factor=3))
    assert dataset.log.get(timeout=PATIENCE_S).shape == (0,)
    assert [values_in(batch) for batch in batches] == [[0], [1], [2]]
