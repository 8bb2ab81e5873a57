"""Programs that close descriptors or change user between the import and their first tensor."""

import os

import pytest
from support import run_script

ROUND_TRIP = """
        queue = mp.Queue()
        child = mp.get_context("fork").Process(target=lambda: queue.put(torch.ones(3)))
        child.start()
        child.join()
        got = queue.get(timeout=30)
        print(got.tolist(), mp.is_pooled(got), mp.stats().limit_bytes >> 20)
"""


@pytest.mark.parametrize("step", ["os.closerange(3, 4096)", "os.setuid(65534)"])
def test_a_process_that_is_shut_out_before_its_first_tensor_gets_a_pool_of_its_own(step):
    if "setuid" in step and os.geteuid() != 0:
        pytest.skip("only root can change user")
    start = f"""
        import multiprocessing.popen_fork, os, torch, zerolink_mp as mp
        mp.configure(limit="64M")
        {step}
    """
    assert run_script(start + ROUND_TRIP) == "[1.0, 1.0, 1.0] True 64"


def test_a_write_to_a_closed_standard_stream_does_not_land_in_the_pool():
    start = """
        import contextlib, os, torch
        os.close(2)
        import zerolink_mp as mp
        mp.configure(limit="64M")
        with contextlib.suppress(OSError):
            os.write(2, b"a warning from some C library " * 100)
    """
    assert run_script(start + ROUND_TRIP) == "[1.0, 1.0, 1.0] True 64"
