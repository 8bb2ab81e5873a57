"""Our contexts make our queues and our process pool, and leave the start method to the standard library."""

import multiprocessing
import multiprocessing.pool

import pytest

import zerolink_mp as mp
from zerolink_mp._channels import queues


@pytest.mark.parametrize("name", ["Queue", "JoinableQueue", "SimpleQueue"])
def test_every_context_makes_our_queues(ctx, name):
    for context in (mp, ctx, ctx.get_context(), ctx.get_context("fork")):
        assert type(getattr(context, name)()) is getattr(mp.queue if name == "SimpleQueue" else queues, name)


def test_pool_is_ours_and_a_standard_one(quick_ctx):
    with quick_ctx.Pool(1) as pool:
        assert isinstance(pool, multiprocessing.pool.Pool)
        assert type(pool) is mp.pool.Pool
        assert type(pool._pool[0]) is quick_ctx.Process


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_default_context_follows_the_standard_start_method(method):
    multiprocessing.set_start_method(method, force=True)
    assert mp.get_context() is mp.get_context(method)
    assert isinstance(mp.get_context(), type(multiprocessing.get_context()))
