"""Tests that fill a GPU or read its free memory, and so need it to themselves."""

import kernels
import pytest
import torch
from support import forget, keep, mp

pytestmark = [pytest.mark.tiers("sim", "gpu"), pytest.mark.usefixtures("pool")]


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def allocate(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def test_use_pool_and_torch_can_each_have_what_the_other_has_cached():
    most = free_bytes() * 6 // 10
    allocate(most)
    with mp.cuda.use_pool():
        assert mp.is_pooled(allocate(most))
    assert not mp.is_pooled(allocate(most))


def test_the_pool_can_have_what_torch_has_cached():
    most = free_bytes() * 6 // 10
    allocate(most)
    assert mp.is_pooled(mp.empty(most, dtype=torch.uint8, device="cuda"))


def test_another_program_can_have_the_memory_when_empty_cache_returns(start_peer):
    """The tensor was mapped by another process, and is dropped while a kernel keeps its block."""
    peer = start_peer()
    kernels.load()
    most = free_bytes() * 6 // 10
    tensor = mp.empty(most, dtype=torch.uint8, device="cuda")
    peer.call(keep, x=tensor)
    peer.call(forget)
    peer.call(mp.empty_cache)
    with torch.cuda.stream(torch.cuda.Stream()):
        kernels.spin(0.5)
    del tensor
    assert free_bytes() < most
    mp.empty_cache()
    assert free_bytes() > most
