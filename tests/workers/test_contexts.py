"""Our contexts make our queues and our process pool, and leave the start method to the standard library."""

import multiprocessing
import multiprocessing.pool

import pytest
from support import run_script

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


def test_a_start_method_that_a_library_has_added_is_handed_out(monkeypatch):
    added = type("Added", (multiprocessing.context.SpawnContext,), {"_name": "added"})()
    monkeypatch.setitem(multiprocessing.context._concrete_contexts, "added", added)
    assert mp.get_context("added") is added


def test_with_the_pool_off_our_additions_do_nothing_or_say_why_they_cannot():
    source = """
        import pickle, zerolink_mp as mp

        def refuses(call, *args, **keywords):
            try:
                call(*args, **keywords)
            except RuntimeError as error:
                print(str(error).split()[0], "ZEROLINK_DISABLE" in str(error))

        mp.set_start_method("fork")
        assert pickle.loads(pickle.dumps(mp.get_context("spawn"))).get_start_method() == "spawn"
        for context in (mp, mp.get_context("fork")):
            with context.Pool(1, retries=0) as pool:
                assert list(pool.imap(abs, [-1], buffersize=None)) == list(pool.imap_unordered(abs, [-1], 2)) == [1]
                refuses(pool.imap, abs, [], buffersize=1)
                refuses(pool.imap_unordered, abs, [], buffersize=1)
            refuses(context.Pool, retries=1)
            refuses(context.Queue().claim)
            refuses(context.JoinableQueue().claim, timeout=1)
        refuses(mp.pool.Pool, retries=1)
        refuses(mp.ProcessPoolExecutor, task_timeout=1)
    """
    named = ["buffersize", "buffersize", "retries", "claim()", "claim()"] * 2 + ["retries", "task_timeout"]
    assert run_script(source, env={"ZEROLINK_DISABLE": "1"}).splitlines() == [f"{name} True" for name in named]
