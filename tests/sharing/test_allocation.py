"""empty, empty_like, share, is_pooled, stats, empty_cache and empty_async."""

import collections
import random
from concurrent.futures import Future

import psutil
import pytest
import torch
from support import (
    KIB,
    MIB,
    PATIENCE_S,
    Peer,
    address,
    fill,
    forget,
    keep,
    kept,
    send_to_self,
    values_in,
)

import zerolink_mp as mp


def block(size_bytes):
    return mp.empty(size_bytes, dtype=torch.uint8)


@pytest.mark.parametrize("size", [(2, 3), ((2, 3),), ([2, 3],), (torch.Size([2, 3]),), (5,), ((),)], ids=str)
def test_empty_reads_sizes_as_torch_does(size):
    tensor, expected = mp.empty(*size), torch.empty(*size)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == (expected.shape, expected.stride(), expected.dtype)
    assert tensor.untyped_storage().nbytes() == expected.nbytes
    assert mp.is_pooled(tensor)
    assert tensor.is_shared()


def test_empty_follows_the_given_or_default_dtype():
    for dtype in (torch.bool, torch.bfloat16, torch.complex128, torch.float8_e4m3fn):
        tensor = mp.empty(3, dtype=dtype, device=torch.device("cpu"))
        assert (tensor.dtype, tensor.untyped_storage().nbytes()) == (dtype, 3 * dtype.itemsize)
    torch.set_default_dtype(torch.float64)
    assert mp.empty(3, device="cpu").dtype == torch.float64


def test_tensor_without_elements_takes_no_block():
    tensor = mp.empty(3, 0)
    assert (tensor.shape, mp.is_pooled(tensor), mp.stats().live_blocks) == ((3, 0), False, 0)


@pytest.mark.parametrize("size", [(-1,), (-2, -2), (2.5,), ("3",), (1 << 62, 4), (1 << 64,)], ids=str)
def test_empty_refuses_an_impossible_size(size):
    with pytest.raises((TypeError, ValueError, RuntimeError, OverflowError, MemoryError)):
        mp.empty(*size)
    assert mp.stats().live_blocks == 0


def test_empty_like_lays_out_memory_as_torch_does():
    images = torch.zeros(2, 3, 4, 5, dtype=torch.int16)
    for model in (images, images.contiguous(memory_format=torch.channels_last), images.mT, images[:, ::2]):
        tensor, expected = mp.empty_like(model), torch.empty_like(model)
        assert (tensor.shape, tensor.stride(), tensor.dtype) == (expected.shape, expected.stride(), torch.int16)
        assert (mp.is_pooled(tensor), mp.is_pooled(model)) == (True, False)
    assert mp.empty_like(images, dtype=torch.float64).dtype == torch.float64


def test_tensor_born_in_the_pool_is_sent_without_a_copy(peer):
    tensor = block(MIB).zero_()
    before = address(tensor)
    peer.call(keep, tensor=tensor)
    peer.call(fill, "tensor", 3)
    assert (address(tensor), values_in(tensor), mp.stats().live_blocks) == (before, [3], 1)


def test_share_moves_a_tensor_in_place_and_only_once():
    tensor = torch.arange(100.0)
    assert mp.share(tensor) is tensor
    before = address(tensor)
    assert (address(mp.share(tensor)), tensor.tolist(), mp.is_pooled(tensor)) == (before, list(range(100)), True)


def test_share_reaches_into_modules_and_containers():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    weight, expected = model[0].weight, model[0].weight.tolist()
    tensors = [torch.ones(2) for _ in range(3)]
    pair = collections.namedtuple("Pair", "tensor text")(tensors[2], "left alone")
    bundle = {"model": model, "nested": [tensors[0], (None, {"deep": tensors[1]})], "pair": pair}
    bundle["cycle"] = bundle
    assert mp.share(bundle) is bundle
    assert all(mp.is_pooled(tensor) for tensor in (*tensors, *model.parameters(), *model.buffers()))
    assert model[0].weight is weight
    assert (weight.tolist(), weight.requires_grad) == (expected, True)


def test_share_memory_moves_a_storage_into_the_pool_with_its_views():
    tensor = torch.ones(100)
    view = tensor[10:]
    tensor.share_memory_()
    assert (mp.is_pooled(tensor), mp.is_pooled(view), mp.stats().live_blocks) == (True, True, 1)


def test_is_pooled_is_true_of_views_and_false_of_everything_else():
    pooled = mp.empty(10)
    assert mp.is_pooled(pooled[3:].view(torch.int32))
    torchs_own = torch.empty(0).set_(torch.UntypedStorage._new_using_fd_cpu(40))
    others = (pooled.clone(), torchs_own, torch.empty(3, device="meta"), torch.eye(2).to_sparse())
    assert [mp.is_pooled(tensor) for tensor in others] == [False] * 4


def test_stats_is_a_frozen_snapshot():
    before = mp.stats("cpu")
    with pytest.raises(AttributeError):
        before.live_bytes = 1
    tensor = block(MIB)
    assert (before.live_bytes, mp.stats(device=tensor.device).live_bytes) == (0, MIB)


def test_stats_follows_allocation_and_release():
    tensors = [block(4 * MIB).zero_() for _ in range(3)]
    full = mp.stats()
    assert (full.live_bytes, full.live_blocks, full.fallbacks) == (12 * MIB, 3, 0)
    assert full.live_bytes <= full.resident_bytes <= full.limit_bytes
    view = tensors[0][:1]
    tensors.clear()
    assert (mp.stats().live_bytes, mp.stats().live_blocks) == (4 * MIB, 1)
    del view
    assert (mp.stats().live_bytes, mp.stats().live_blocks) == (0, 0)
    assert mp.stats().peak_bytes >= 12 * MIB


def allocate_and_keep(size_bytes):
    kept["block"] = block(size_bytes)


def test_stats_covers_the_whole_family(ctx):
    with Peer(ctx) as peer:
        peer.call(allocate_and_keep, 2 * MIB)
        assert mp.stats().live_bytes == peer.call(mp.stats).live_bytes == 2 * MIB
        peer.call(forget)
        assert mp.stats().live_bytes == 0


def test_awkward_size_is_not_rounded_to_a_power_of_two():
    tensor = block(37 * MIB).zero_()
    assert tensor.nbytes <= mp.stats().resident_bytes <= 42 * MIB


def test_steady_traffic_reuses_the_same_pages():
    for _ in range(200):
        send_to_self(torch.zeros(MIB, dtype=torch.uint8))
    assert mp.stats().resident_bytes <= 8 * MIB


def test_empty_cache_returns_free_pages_to_the_kernel_and_moves_nothing():
    tensors = [block(4 * MIB).fill_(i) for i in range(16)]
    addresses = [address(tensor) for tensor in tensors[::4]]
    mapped = psutil.Process().memory_info().shared
    tensors = tensors[::4]
    assert mp.stats().resident_bytes >= 64 * MIB
    mp.empty_cache()
    assert mp.stats().resident_bytes <= 18 * MIB
    assert psutil.Process().memory_info().shared <= mapped - 44 * MIB
    assert [address(tensor) for tensor in tensors] == addresses
    assert [values_in(tensor) for tensor in tensors] == [[0], [4], [8], [12]]


def test_free_pages_beyond_the_cache_limit_go_back():
    mp.configure(cache_limit=8 * MIB)
    tensors = [block(4 * MIB).zero_() for _ in range(16)]
    assert mp.stats().resident_bytes >= 64 * MIB
    tensors.clear()
    assert mp.stats().resident_bytes <= 10 * MIB


def test_empty_cache_leaves_little_waste_after_a_long_churn():
    rng, tensors = random.Random(1), [None] * 100
    for _ in range(3000):
        tensor = block(int(KIB * (24 * KIB) ** rng.random()))
        tensor[:: 4 * KIB] = 1
        tensors[rng.randrange(len(tensors))] = tensor
    mp.empty_cache()
    in_use = sum(tensor.nbytes for tensor in tensors)
    assert in_use <= mp.stats().resident_bytes <= 1.15 * in_use
    assert all(values_in(tensor[:: 4 * KIB]) == [1] for tensor in tensors)


def test_empty_async_delivers_a_pooled_tensor():
    future = mp.empty_async(4, 5, dtype=torch.int64)
    assert isinstance(future, Future)
    tensor = future.result(PATIENCE_S)
    assert (tensor.shape, tensor.dtype, mp.is_pooled(tensor)) == ((4, 5), torch.int64, True)


def test_background_failures_arrive_through_the_future():
    mp.configure(limit=16 * MIB)
    for future in (mp.reserve(64 * MIB), mp.empty_async(64 * MIB)):
        assert isinstance(future.exception(PATIENCE_S), mp.PoolExhaustedError)


def allocate_in_background():
    return mp.empty_async(8).result(PATIENCE_S).fill_(2)


def test_background_allocation_works_on_both_sides_of_a_fork(fork):
    allocate_in_background()
    with Peer(fork) as child:
        assert values_in(child.call(allocate_in_background)) == values_in(allocate_in_background()) == [2]
