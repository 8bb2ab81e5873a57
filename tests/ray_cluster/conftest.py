"""One cluster of two nodes for the whole run, on the machines that launch.py makes. Anywhere else the tests skip.

Starting a worker costs an import of torch, so tests share their actors. This folder is not called `ray`, which would
hide the package.
"""

import importlib.util
import os
import shlex
import sys
from pathlib import Path

import launch
import pytest

STORE_BYTES = 300 << 20
TEST_LIMIT_S = 300  # The first test also waits for the cluster and its actors.


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(TEST_LIMIT_S))
    # Losing the second node is the last thing that a run can do.
    items.sort(key=lambda item: item.path.name == "test_ray_lost_node.py")


class Unavailable(pytest.Module):
    def collect(self):
        if importlib.util.find_spec("ray") is None:
            pytest.skip("needs Ray: pip install '.[ray]'")
        pytest.skip(f"Ray calls outside addresses, and {launch.why_not_offline()}. Run: tox -e ray")


def pytest_pycollect_makemodule(module_path, parent):
    if importlib.util.find_spec("ray") is None or launch.SHELL_VARIABLE not in os.environ:
        return Unavailable.from_parent(parent, path=module_path)
    return None


@pytest.fixture(scope="session", autouse=True)
def offline():
    if reason := launch.why_not_offline():
        pytest.exit(f"Refusing to start Ray: {reason}", returncode=1)


@pytest.fixture(scope="session")
def nodes(offline):
    """The ids of the driver's node and of the other one."""
    import ray
    from ray_support import GPUS
    from support import wait_until

    first, second = launch.ADDRESSES.values()
    context = ray.init(
        address="local",
        num_cpus=1,
        num_gpus=GPUS,
        include_dashboard=False,
        object_store_memory=STORE_BYTES,
        _node_ip_address=first,
        _system_config={"health_check_period_ms": 300},
    )
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--address={context.address_info['gcs_address']}"]
    start += [f"--node-ip-address={second}", "--num-cpus=1", "--num-gpus=0", f"--object-store-memory={STORE_BYTES}"]
    log = Path(os.environ["RAY_TMPDIR"], "second-node.log")
    log.touch()
    os.write(int(os.environ[launch.SHELL_VARIABLE]), f"{shlex.join(start)} </dev/null >{log} 2>&1\n".encode())
    wait_until(lambda: len(ray.nodes()) == 2, 90, describe=log.read_text)
    by_address = {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes()}
    yield by_address[first], by_address[second]
    ray.shutdown()


@pytest.fixture(scope="session")
def actors(nodes):
    from ray_support import start_actor, when_ready

    return when_ready({"sender": start_actor(nodes[0]), "near": start_actor(nodes[0]), "far": start_actor(nodes[1])})


@pytest.fixture
def sender(actors):
    """An actor on the driver's node. The test fails if it leaves a lease in any of the shared actors' pools."""
    from ray_support import call, forget, wait_for_empty_pool

    yield actors["sender"]
    for actor in actors.values():
        call(actor, forget)
    for actor in actors.values():
        wait_for_empty_pool(actor)


@pytest.fixture
def near(sender, actors):
    return actors["near"]


@pytest.fixture
def far(sender, actors):
    return actors["far"]


@pytest.fixture(params=["near", "far"])
def receiver(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def shared_group(nodes):
    from zerolink_mp.ray import WorkerGroup

    with WorkerGroup(4, devices="cpu", limit="64M") as group:
        yield group


@pytest.fixture
def group(shared_group):
    """Two workers on each node. The test fails if it leaves a lease in their pools or in the driver's."""
    from ray_support import live_bytes
    from support import wait_until

    yield shared_group
    wait_until(lambda: not any(live_bytes(shared_group).values()), 15, describe=lambda: live_bytes(shared_group))
