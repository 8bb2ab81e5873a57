"""CachedDataset. A source counts its reads in shared memory, so a test knows what was served from the cache."""

import collections
import copy
import faulthandler
import os
import pickle
import random
import resource
import signal
import threading
import time

import numpy
import pytest
import torch
from support import KIB, MIB, Peer, finish, kept, kill, run_script, start, wait_until
from torch.utils.data import DataLoader, IterableDataset

import zerolink_mp as mp
from zerolink_mp._memory import census, home, machine, samples

Point = collections.namedtuple("Point", "x y")


def sample_for(index, nbytes):
    return torch.arange(nbytes // 4, dtype=torch.int32) + index, index


class Source:
    def __init__(self, length, nbytes=40 * KIB):
        self.reads, self.nbytes = mp.empty(length, dtype=torch.int64).zero_(), nbytes

    def __len__(self):
        return len(self.reads)

    def __getitem__(self, index):
        self.reads[index] += 1
        return sample_for(index, self.nbytes)


def read_all(cached, order=None):
    for index in order or range(len(cached)):
        values, label = cached[index]
        assert label == index and torch.equal(values, sample_for(index, cached.dataset.nbytes)[0])


def figures():
    (cache,) = census.take(home()).caches
    return cache


def add_noise(sample):
    return sample[0].add_(torch.randint(1000, ())), sample[1]


class Noisy(Source):
    def __getitem__(self, index):
        return add_noise(super().__getitem__(index))


def epochs(make_loader, dataset, count, **options):
    torch.manual_seed(0)
    loader = make_loader(dataset, 4, shuffle=True, num_workers=2, **options)
    return [[torch.cat([labels, values.flatten()]) for values, labels in loader] for _ in range(count)]


def assert_same_epochs(ours, theirs):
    assert torch.equal(*(torch.cat([torch.cat(epoch) for epoch in each]) for each in (ours, theirs)))


def test_workers_of_torchs_loader_make_each_sample_once_and_augment_each_time(quick_ctx):
    cached = mp.CachedDataset(Source(24), transform=add_noise)
    options = {"multiprocessing_context": quick_ctx.get_start_method(), "persistent_workers": True}
    expected = epochs(DataLoader, Noisy(24), 3, persistent_workers=True)
    assert_same_epochs(epochs(DataLoader, cached, 3, **options), expected)
    assert cached.dataset.reads.tolist() == [1] * 24
    assert (figures().hits, figures().misses, figures().samples) == (48, 24, 24)


@pytest.mark.slow
def test_a_spawned_child_fills_the_cache_of_its_parent():
    cached = mp.CachedDataset(Source(8))
    finish(start(mp.get_context("spawn"), read_all, cached))
    read_all(cached)
    assert cached.dataset.reads.tolist() == [1] * 8


def test_the_cache_outlasts_the_workers_of_each_epoch():
    cached = mp.CachedDataset(Source(24), transform=add_noise)
    assert_same_epochs(epochs(mp.DataLoader, cached, 2), epochs(DataLoader, Noisy(24), 2))
    assert cached.dataset.reads.tolist() == [1] * 24


def kinds_of_sample():
    image = torch.arange(3 * 40 * 50).view(40, 50, 3)
    array, tagged = image.numpy().astype("float32"), torch.ones(500)
    tagged.note = "kept"
    frozen = array.copy()
    frozen.flags.writeable = False
    return [
        *(image, image.permute(2, 0, 1), image[3], image[:, ::2], image[:1].expand(4, 50, 3), image[0, 0, 0]),
        *(torch.empty(0, 3), image.bfloat16(), image > 9, (image * 1j).conj(), torch.eye(40).to_sparse(), tagged),
        *(image[:0], torch.ones(400, 2)[:, :1], torch._neg_view(image.float()), numpy.asfortranarray(array)),
        *(torch.ones(400, requires_grad=True), torch.nn.Parameter(torch.ones(400)), mp.share(image.clone())),
        *(array, array.T, array.transpose(2, 0, 1), array[::-1, ::2], array.astype(">i2"), frozen, array[:0]),
        *(numpy.array(5), numpy.array(["a", None]), numpy.zeros(400, "i4,f8"), numpy.arange(400).astype("M8[s]")),
        {"pair": (image, [array, Point(1.5, "text")]), "long": bytes(range(256)) * 400, "scalar": numpy.float32(2)},
        *(None, 7, "", torch.arange(5 * MIB // 8), [torch.full((300,), n) for n in range(200)]),
    ]


def assert_copy(found, original):
    assert type(found) is type(original)
    if isinstance(original, torch.Tensor):
        assert (found.dtype, found.requires_grad, vars(found)) == (
            original.dtype,
            original.requires_grad,
            vars(original),
        )
        assert torch.equal(found.to_dense(), original.to_dense())
        if not original.is_sparse and original.numel():
            assert found.stride() == original.clone().stride() and not found.is_shared()
            assert found.untyped_storage().nbytes() == found.nbytes and found.untyped_storage().resizable()
    elif isinstance(original, numpy.ndarray):
        assert found.dtype == original.dtype and numpy.array_equal(found, original) and found.flags.writeable
        assert not numpy.shares_memory(found, original)
        assert not original.size or found.strides == original.copy("K").strides
    elif isinstance(original, dict):
        assert_copy(list(found.items()), list(original.items()))
    elif isinstance(original, list | tuple):
        for pair in zip(found, original, strict=True):
            assert_copy(*pair)
    else:
        assert found == original


def test_any_sample_comes_back_the_same_on_a_miss_and_on_a_hit():
    originals = kinds_of_sample()
    cached = mp.CachedDataset(originals)
    for _ in range(2):
        assert_copy(list(cached), originals)
    assert figures().hits == len(originals)


@pytest.mark.parametrize("mode", ["RGB", "P", "I;16"])
def test_an_image_that_was_not_loaded_yet_comes_back_whole(mode, tmp_path):
    image = pytest.importorskip("PIL.Image")
    pixels = numpy.random.default_rng(0).integers(0, 256, (60, 80, 3), numpy.uint8)
    original = (
        image.fromarray(pixels[..., 0].astype("uint16")) if mode == "I;16" else image.fromarray(pixels).convert(mode)
    )
    original.save(tmp_path / "a.png")
    with image.open(tmp_path / "a.png") as opened:
        cached = mp.CachedDataset([opened])
        for _ in range(3):
            found = cached[0]
            assert (found.mode, found.tobytes(), found.getpalette()) == (
                mode,
                original.tobytes(),
                original.getpalette(),
            )
            found.paste(0, (0, 0, 9, 9))


@pytest.mark.parametrize("limit", [None, 0])
def test_writing_to_a_read_changes_neither_the_cache_nor_the_dataset(limit):
    source = [{"tensor": torch.ones(size), "array": numpy.ones(size), "list": [1]} for size in (4, 4000)]
    cached = mp.CachedDataset(source, limit)
    for sample in (cached[index] for index in (0, 1) * 3):
        assert all(min(values) == 1 for values in sample.values())
        for values in sample.values():
            values[0] = 0
    assert all(min(values) == 1 for sample in source for values in sample.values())


@pytest.mark.parametrize("limit", ["3M", "3 MiB", "3mb", 3 * MIB, 3.0 * MIB, numpy.int64(3 * MIB)])
def test_it_stops_at_its_limit_and_keeps_what_it_has(limit):
    cached = mp.CachedDataset(Source(40, 100 * KIB), limit)
    read_all(cached)
    read_all(cached, range(39, -1, -1))
    assert cached.dataset.reads.tolist() == [1] * 30 + [2] * 10
    assert figures().size_bytes <= figures().limit_bytes == 3 * MIB
    assert mp.stats().live_bytes <= 3 * MIB + KIB and not mp.stats().fallbacks


def test_samples_take_little_more_memory_than_their_size():
    read_all(cached := mp.CachedDataset(Source(200, 130 * KIB)))
    assert figures().samples == len(cached) and mp.stats().resident_bytes < 200 * 130 * KIB + 6 * MIB


def test_the_table_of_a_very_long_dataset_keeps_within_the_limit():
    cached = mp.CachedDataset(range(10**12), "1M")
    assert [cached[index] for index in (5, 5, -1, -1)] == [5, 5, 10**12 - 1, 10**12 - 1]
    assert figures().hits == 1 and figures().size_bytes < MIB


def test_the_default_limit_is_half_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(machine, "headroom", lambda: (1000 * MIB, "the machine"))
    cached = mp.CachedDataset([1])
    assert (cached[0], figures().limit_bytes) == (1, 500 * MIB)


def test_it_waits_while_the_machine_is_short_of_memory(monkeypatch):
    cached = mp.CachedDataset(Source(10), "1P")
    with monkeypatch.context() as patch:
        patch.setattr(machine, "headroom", lambda: (100 * MIB, "the machine"))
        read_all(cached)
    assert (figures().samples, mp.stats().fallback_reasons) == (0, {"cache_no_room": 1})
    monkeypatch.setattr(samples, "_RETRY_SECONDS", 0)
    read_all(cached)
    assert figures().samples == 10


def test_it_gives_memory_back_to_a_pool_that_is_full():
    mp.configure(limit="32M")
    read_all(cached := mp.CachedDataset(Source(100, 300 * KIB), "1G"))
    before = figures().samples
    batch = mp.empty(20 * MIB, dtype=torch.uint8).fill_(255)
    assert 0 < (after := figures().samples) < before < 100
    read_all(cached)
    assert figures().hits == after and batch.min() == 255
    with pytest.raises(mp.PoolExhaustedError):
        mp.empty(40 * MIB, dtype=torch.uint8)
    assert figures().samples == after


def test_it_gives_memory_back_when_the_job_grows_outside_the_pool(monkeypatch):
    monkeypatch.setattr(samples, "_LOOK_SECONDS", 0)
    machine_bytes = 1000 * MIB
    monkeypatch.setattr(machine, "headroom", lambda: (machine_bytes - home().figures().resident_bytes, "the machine"))
    read_all(cached := mp.CachedDataset(Source(40, MIB)))
    machine_bytes = 200 * MIB
    read_all(cached)
    assert (figures().hits, mp.stats().fallbacks) == (40, 0)
    machine_bytes = 145 * MIB
    read_all(cached)
    assert 10 < figures().samples < 20 and mp.stats().resident_bytes < 21 * MIB
    assert mp.stats().fallback_reasons["cache_no_room"]


def test_a_named_cache_in_another_programs_pool_gives_memory_back_too(stranger, name, monkeypatch):
    stranger.call(open_and_read, name, 100, None)
    cached = mp.CachedDataset(Source(100, 300 * KIB), name=name)
    theirs = cached._store.samples.pool
    with monkeypatch.context() as patch:
        patch.setattr(machine, "headroom", lambda: (64 * MIB - theirs.figures().resident_bytes, "the machine"))
        batch = mp.empty(12 * MIB, dtype=torch.uint8).fill_(255)
    read_all(cached)
    assert 0 < cached.dataset.reads.sum() < 50 and batch.min() == 255
    del cached
    assert mp.stats().fallback_reasons["cache_no_room"]


def test_a_sample_that_is_given_back_during_its_read_is_made_again(monkeypatch):
    mp.configure(limit="16M")
    read_all(cached := mp.CachedDataset(Source(4, MIB)))
    read = samples.Samples.read

    def crowd_out_and_read(self, index, start, *rest):
        if start:
            kept["batch"] = mp.empty(15 * MIB, dtype=torch.uint8).fill_(255)
        return read(self, index, start, *rest)

    monkeypatch.setattr(samples.Samples, "read", crowd_out_and_read)
    read_all(cached, [3])
    assert cached.dataset.reads.tolist() == [1, 1, 1, 2] and kept.pop("batch").min() == 255


def test_it_can_be_made_in_a_pool_that_is_full():
    mp.configure(limit="4M")
    source, held = Source(5000, 4), mp.empty(3 * MIB + 900 * KIB, dtype=torch.uint8)
    read_all(mp.CachedDataset(source, "1G"), [0, 0, 4999])
    assert held.numel() and mp.stats().fallback_reasons["cache_no_room"]


def read_for_ever(cached):
    while True:
        read_all(cached, random.Random().sample(range(len(cached)), len(cached)))


def test_a_storm_of_kills_leaves_no_sample_half_made_and_no_memory_lost(fork):
    for _ in range(int(os.environ.get("ZEROLINK_TEST_KILLS", 24)) // 12):
        cached = mp.CachedDataset(Source(96, 700 * KIB))
        for _ in range(6):
            before = figures().misses
            workers = [start(fork, read_for_ever, cached) for _ in range(2)]
            wait_until(lambda before=before: figures().misses > before + 2 or figures().samples == 96)
            time.sleep(random.random() / 500)
            kill(*workers)
        read_all(cached)
        hits = figures().hits
        read_all(cached)
        assert figures().hits == hits + 96 and figures().size_bytes < 96 * 701 * KIB
        del cached, workers
        wait_until(lambda: not mp.stats().live_bytes)


def test_memory_that_is_given_back_and_reused_under_readers_and_writers_is_never_read(fork):
    cached = mp.CachedDataset(Source(96, 300 * KIB))
    workers = [start(fork, read_for_ever, cached) for _ in range(2)]
    wait_until(lambda: figures().samples > 48)
    while samples.give_back(home(), 1):
        mp.empty(2 * MIB, dtype=torch.uint8).fill_(255)
    misses = figures().misses
    wait_until(lambda: figures().misses > misses + 8)
    kill(*workers)  # one that had read a wrong byte would have ended by itself


def test_the_range_of_a_writer_that_died_in_its_copy_is_taken_over(fork):
    cached = mp.CachedDataset(Source(2))
    read_all(cached, [0])
    one_sample = figures().size_bytes

    def copy_from_nowhere():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        table, nbytes = cached._store.samples._table, cached._store.samples.find(0)
        nowhere, wanted = samples.ffi.cast("char *", 64), samples.ffi.new("zl_wanted_chunk_t *")
        samples.lib.zl_samples_write(*table, 1, nowhere, nbytes, wanted)

    finish(start(fork, copy_from_nowhere), exitcode=-signal.SIGSEGV)
    reserved = figures().size_bytes
    assert reserved > one_sample and figures().samples == 1
    read_all(cached, [1, 1])
    assert (figures().size_bytes, cached.dataset.reads.tolist()) == (reserved, [1, 1])


def test_threads_fill_it_together():
    cached = mp.CachedDataset(Source(100))
    threads = [threading.Thread(target=read_all, args=(cached,)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    hits = figures().hits
    read_all(cached)
    assert figures().hits == hits + 100 and figures().size_bytes < 100 * 41 * KIB


def open_and_read(name, length, order):
    cached = kept["cached"] = mp.CachedDataset(Source(length, 300 * KIB), name=name)
    read_all(cached, order)
    return cached.dataset.reads.tolist()


def test_programs_share_a_name_and_it_outlasts_its_maker(fork, name):
    with Peer(fork) as first, Peer(fork) as second, Peer(fork) as third:
        for rank in (first, second, third):
            rank.call(mp._memory.start_new_family)
        assert first.call(open_and_read, name, 20, range(5)) == [1] * 5 + [0] * 15
        assert second.call(open_and_read, name, 20, range(10)) == [0] * 5 + [1] * 5 + [0] * 10
        with pytest.raises(ValueError, match=f"'{name}' is in use for a dataset of 20 samples, and this one has 21"):
            third.call(open_and_read, name, 21, None)
        kill(first.process)
        assert third.call(open_and_read, name, 20, None) == [0] * 10 + [1] * 10
    assert list(mp.CachedDataset("abc", name=name)) == ["a", "b", "c"]


def test_a_pickle_or_a_deep_copy_starts_empty_and_a_shallow_copy_shares():
    cached = mp.CachedDataset(["old"], "1M")
    assert cached[0] == "old"
    cached.dataset[0] = "new"
    copies = pickle.loads(pickle.dumps(cached)), copy.deepcopy(cached), copy.copy(cached)
    assert [each[0] for each in copies] == ["new", "new", "old"]


class Stream(IterableDataset):
    def __iter__(self):
        yield 1

    def __len__(self):
        return 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dataset": Stream()}, TypeError, "map-style"),
        ({"dataset": iter([1])}, TypeError, "map-style"),
        *(({"limit": limit}, ValueError, "must be a size") for limit in ("lots", -1, True, "50%", float("nan"))),
        *(({"limit": limit}, ValueError, "counts bytes") for limit in (0.5, 8, "8", "0.5")),
        ({"transform": "flip"}, TypeError, "function of one sample"),
        ({"name": 3}, TypeError, "must be a string"),
        ({"name": ""}, ValueError, "empty"),
    ],
)
def test_a_bad_argument_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        mp.CachedDataset(**{"dataset": [1]} | arguments)


def test_a_bad_index_or_sample_is_refused_and_the_rest_still_read():
    cached = mp.CachedDataset({0: threading.Lock(), 2: "fine", 3: None})
    for index, error, message in [
        (0, TypeError, "cannot cache sample 0"),
        (1, KeyError, "1"),
        (3, IndexError, "out of range"),
        ([0, 1], TypeError, "one integer at a time"),
    ]:
        with pytest.raises(error, match=message):
            cached[index]
    assert [cached[index] for index in (2, -1, numpy.int64(2), torch.tensor(2))] == ["fine"] * 4
    assert list(mp.CachedDataset([])) == []


def test_with_the_pool_off_each_read_is_made_anew():
    program = """
        import torch
        import zerolink_mp as mp

        mp.set_start_method("fork")
        cached = mp.CachedDataset([torch.zeros(1)], "1G", transform=lambda sample: sample.add_(1), name="off")
        print(cached[0].item(), cached[0].item(), *torch.utils.data.DataLoader(cached, num_workers=1))
    """
    assert run_script(program, env={"ZEROLINK_DISABLE": "1"}) == "1.0 1.0 tensor([[1.]])"
