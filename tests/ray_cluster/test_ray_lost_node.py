"""The second node dies. This runs last, because the cluster does not get it back."""

import contextlib
import os
import signal

import psutil
import pytest
import ray
from ray_support import pattern

from zerolink_mp.ray import WorkerDiedError


def test_a_lost_node_is_an_error_and_its_workers_move(nodes, group):
    def lose_second_node(_):
        if ray.get_runtime_context().get_node_id() == nodes[1]:
            with contextlib.suppress(StopIteration, psutil.NoSuchProcess):  # The node's other worker may be first.
                next(parent for parent in psutil.Process().parents() if parent.name() == "raylet").kill()
            os.kill(os.getpid(), signal.SIGSTOP)

    def look(_):
        return ray.get_runtime_context().get_node_id(), shared.value.equal(pattern(1000))

    shared = group.broadcast(pattern(1000))
    with pytest.raises(WorkerDiedError, match=nodes[1]):
        group.map(lose_second_node, range(4))
    assert group.map(look, range(4)) == [(nodes[0], True)] * 4
