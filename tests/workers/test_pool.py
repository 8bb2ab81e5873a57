"""What our process pool does beyond the standard one. tests/parity has what they have in common."""

import gc

import torch
from support import MIB, stay, wait_for_live_bytes, wait_until

import zerolink_mp as mp


def hold_for_ever(_):
    stay()


def test_terminated_pool_returns_its_waiting_tasks(quick_ctx):
    pool = quick_ctx.Pool(1)
    pool.map_async(hold_for_ever, [torch.ones(MIB // 4) for _ in range(8)], chunksize=1)
    wait_until(lambda: mp.stats().live_bytes >= 8 * MIB)
    pool.terminate()
    pool.join()
    del pool
    gc.collect()
    wait_for_live_bytes(0)
