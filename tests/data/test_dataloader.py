"""mp.DataLoader is torch's, with its batches made in the pool and its errors intact."""

import copy
import dataclasses
import errno
import gc
import inspect
import json
import multiprocessing
import pickle
import subprocess
import threading
import traceback

import numpy as np
import pytest
import torch
from support import KIB, MIB, PATIENCE_S, finish, kept, run_script, start, values_in, wait_for_live_bytes
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import zerolink_mp as mp
from zerolink_mp._compat import probe
from zerolink_mp._data import dataloader
from zerolink_mp._memory import home, lib

from .loader_support import QUIET, Noisy, Poisoned, assert_same_as_torch, epochs, restarts

pytestmark = QUIET
TORCHS = torch.utils.data.DataLoader


def load(dataset, batch_size=1, **options):
    options = {"num_workers": 1, "timeout": PATIENCE_S, "multiprocessing_context": "fork"} | options
    return mp.DataLoader(dataset, batch_size, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "drop_last": True, "batch_size": 5},
        {"batch_size": None, "prefetch_factor": 1, "num_workers": 3},
        {"shuffle": True, "persistent_workers": True, "stop_after": 3},
        {"num_workers": 0, "timeout": 0, "multiprocessing_context": None, "batch_size": None, "collate_fn": len},
    ],
    ids=["shuffled", "unbatched", "persistent", "no workers"],
)
def test_epochs_are_torchs(options):
    assert epochs(mp.DataLoader, Noisy(), **options) == epochs(TORCHS, Noisy(), **options)


def test_a_datapipe_is_shuffled_and_sharded_as_by_torch():
    pipe = IterableWrapper(range(20)).shuffle().sharding_filter()
    assert epochs(mp.DataLoader, pipe, persistent_workers=True) == epochs(TORCHS, pipe, persistent_workers=True)


def test_it_takes_torchs_arguments_and_shows_them_unchanged():
    *torchs, last = inspect.signature(mp.DataLoader.__init__).parameters.values()
    assert torchs == list(inspect.signature(TORCHS.__init__).parameters.values())
    assert (last.name, last.default) == ("retries", 2)
    loader = mp.DataLoader(range(4), 2, num_workers=1, retries=5)
    assert len(list(loader)) == 2
    assert (loader.collate_fn, loader.worker_init_fn, loader.multiprocessing_context) == (default_collate, None, None)
    for other in (copy.copy(loader), pickle.loads(pickle.dumps(loader))):
        assert (type(other), other.retries, other.prefetch_factor) == (mp.DataLoader, 5, 2)


@pytest.mark.parametrize(("retries", "error"), [(-1, ValueError), (1.5, TypeError), (None, TypeError)])
def test_bad_retries_are_refused(retries, error):
    with pytest.raises(error, match="retries must be"):
        mp.DataLoader([1], retries=retries)


def test_a_loader_made_from_its_attributes_still_replaces_workers():
    ours = load(Poisoned(1, times=3), retries=3)
    names = ("num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    assert len(list(TORCHS(ours.dataset, **{name: getattr(ours, name) for name in names}))) == 48
    assert restarts() == 3


class Subclass(TORCHS):
    pass


def test_torchs_class_behaves_as_ours_only_once_it_is_adopted():
    loader = Subclass(range(2), num_workers=1)
    assert type(iter(loader)) is torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    expected = epochs(Subclass, Noisy(), worker_init_fn=np.random.seed)
    dataloader.adopt_all()
    options = {"worker_init_fn": np.random.seed, "multiprocessing_context": multiprocessing.get_context("fork")}
    assert epochs(Subclass, Noisy(), (1,), **options) == expected
    assert restarts() == 1


def test_a_subclass_of_ours_replaces_workers():
    assert_same_as_torch(Noisy, (1,), kind=type("Mine", (mp.DataLoader,), {}))


class Foreign(multiprocessing.context.ForkContext):
    _name = "of a library"


def test_torchs_iterator_is_the_counted_fallback():
    assert list(load(range(2), multiprocessing_context=Foreign())) == [0, 1]
    probe._results["loader iterator"] = None
    assert list(load(range(2))) == [0, 1]
    assert mp.stats().fallback_reasons == {"torch_loader": 2}


def test_while_the_pool_is_off_it_is_torchs_and_use_pool_does_nothing():
    source = """
        import torch, zerolink_mp as mp
        mp.set_start_method("fork")
        with mp.use_pool():
            print(torch.ones(1 << 16).is_shared(), [int(batch) for batch in mp.DataLoader(range(3), num_workers=1)])
    """
    assert run_script(source, env={"ZEROLINK_DISABLE": "1"}) == "False [0, 1, 2]"


def stack_and_report(samples):
    return (batch := torch.stack(samples)), mp.is_pooled(batch), get_worker_info().id


def test_a_collate_fn_runs_in_the_pool(quick_ctx):
    samples = [torch.full((4 * KIB,), float(i)) for i in range(4)]
    batches = list(load(samples, 2, collate_fn=stack_and_report, multiprocessing_context=quick_ctx, num_workers=2))
    assert [(values_in(batch), *rest) for batch, *rest in batches] == [([0, 1], True, 0), ([2, 3], True, 1)]


def test_an_array_that_the_worker_drops_is_not_copied():
    batches = list(load([np.full(MIB, i, np.uint8) for i in range(4)], 2, collate_fn=np.stack))
    assert home().figures().counters[lib.ZL_BYTES_NOT_COPIED] >= 4 * MIB
    assert [np.unique(batch).tolist() for batch in batches] == [[0, 1], [2, 3]]


def refill(samples):
    if "buffer" not in kept:
        kept["buffer"] = np.empty(2 * MIB, np.uint8)
    kept["buffer"][:] = samples[0]
    return kept["buffer"]


def test_an_array_that_the_worker_keeps_is_copied():
    assert [np.unique(batch).tolist() for batch in list(load(range(4), collate_fn=refill))] == [[0], [1], [2], [3]]


def test_a_small_slice_ships_only_itself():
    (row,) = load([0], collate_fn=lambda _: torch.from_numpy(CLIP)[3])
    assert row.untyped_storage().nbytes() == row.nbytes


CLIP = np.zeros((64, 1024))


def test_a_full_pool_is_an_error_for_tensors_and_a_detour_for_bytes():
    mp.configure(limit=8 * MIB)
    assert list(map(len, load(range(2), collate_fn=lambda _: bytes(16 * MIB)))) == [16 * MIB] * 2
    assert next(iter(load(range(9), collate_fn=lambda _: bytes(16 * MIB)))) == bytes(16 * MIB)
    with pytest.raises(mp.PoolExhaustedError, match="limit"):
        list(load(range(2), collate_fn=lambda _: torch.zeros(4 * MIB)))


@pytest.mark.parametrize("persistent", [False, True])
def test_leaving_early_leaves_nothing_and_needs_no_collector(persistent):
    gc.disable()
    loader = load([torch.ones(MIB // 4)] * 16, 2, num_workers=2, persistent_workers=persistent)
    for _ in range(4):
        next(iter(loader))
    del loader
    assert mp.active_children() == []
    wait_for_live_bytes(0)
    assert mp.stats().peak_bytes <= 20 * MIB


def test_a_stalled_worker_trips_the_timeout():
    release = mp.Event()
    batches = iter(load([0], collate_fn=lambda _: release.wait(PATIENCE_S), timeout=0.05))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    release.set()


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_a_dataset_that_cannot_be_pickled_gives_that_error():
    with pytest.raises(TypeError, match="cannot pickle"):
        iter(load([threading.Lock()], multiprocessing_context="forkserver"))


def test_a_forked_child_leaves_its_parents_workers_alone(fork):
    def in_child():
        with pytest.raises(RuntimeError, match="another process"):
            next(batches)
        batches.__del__()
        assert list(loader) == list(range(8))

    batches = iter(loader := load(range(8), persistent_workers=True))
    finish(start(fork, in_child))
    assert (list(batches), restarts()) == (list(range(8)), 0)


class BadSample(Exception):
    def __init__(self, path, *, row):
        super().__init__(f"cannot read {path}")
        self.path, self.row = path, row


class BadFile(OSError):
    __slots__ = ("attempt",)

    def __init__(self, path):
        super().__init__(errno.EIO, "unreadable", path)
        self.attempt = 3


@dataclasses.dataclass
class BadRecord(Exception):
    row: int


ERRORS = [
    (lambda: KeyError("label"), ()),
    (lambda: FileNotFoundError(errno.ENOENT, "no such file", "a.jpg"), ("errno", "filename")),
    (lambda: BadSample("a.jpg", row=7), ("path", "row")),
    (lambda: BadFile("a.jpg"), ("errno", "filename", "attempt")),
    (lambda: BadRecord(row=7), ("row",)),
    (lambda: json.JSONDecodeError("no value", "[1,", 3), ("pos", "doc")),
    (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad start"), ("object", "reason")),
    (lambda: subprocess.CalledProcessError(3, ["ffmpeg"], stderr=b"bad"), ("returncode", "stderr")),
    (lambda: ImportError("no codec", name="av"), ("name",)),
    (lambda: ExceptionGroup("two", [ValueError(1)]), ("message",)),
]


def raise_listed(numbers):
    raise ERRORS[numbers[0]][0]()


def test_an_error_has_its_type_its_fields_and_the_workers_traceback():
    batches = iter(load(range(len(ERRORS)), collate_fn=raise_listed))
    for make, fields in ERRORS:
        with pytest.raises(Exception, match="in DataLoader worker process 0") as caught:
            next(batches)
        error, original = caught.value, make()
        assert (type(error), str(error), repr(error.args)) == (type(original), str(original), repr(original.args))
        assert [getattr(error, name) for name in fields] == [getattr(original, name) for name in fields]
        assert "in raise_listed" in "".join(traceback.format_exception(error))
    assert list(batches) == []


def raise_unpicklable(numbers):
    class Local(LookupError):
        pass

    raise Local("local") if numbers[0] else BadSample("a.jpg", row=threading.Lock())


def test_what_cannot_be_pickled_of_an_error_is_stood_in_for():
    batches = iter(load(range(2), collate_fn=raise_unpicklable))
    with pytest.raises(BadSample) as caught:
        next(batches)
    assert caught.value.path == "a.jpg"
    assert "lock" in caught.value.row
    with pytest.raises(LookupError, match="local"):
        next(batches)
    assert list(batches) == []


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_batch_that_cannot_travel_is_an_error_in_its_place():
    batches = iter(load(range(3), collate_fn=lambda numbers: [threading.Lock(), Unloadable(), 2][numbers[0]]))
    with pytest.raises(TypeError, match="cannot pickle"):
        next(batches)
    with pytest.raises(ValueError, match="not a number"):
        next(batches)
    assert list(batches) == [2]


def test_an_error_in_the_worker_init_fn_reaches_the_loop():
    with pytest.raises(ZeroDivisionError):
        list(load(range(2), worker_init_fn=lambda _: 1 / 0))
