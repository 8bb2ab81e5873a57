"""Runs the programs of the Compose file and of the pod as those say, with `unshare` in place of a container engine."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import yaml

RECIPES = Path(__file__).parents[2] / "examples/containers"
NAMESPACES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--ipc", "--uts"]

pytestmark = pytest.mark.skipif(
    subprocess.call("unshare --pid --net --mount --fork unshare --map-user=1000 true", shell=True) != 0,
    reason="this user cannot make namespaces",
)


class Container(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    mount_path: str
    user: str
    options: list[str]


def compose():
    """The tmpfs's options, and the containers."""
    file = yaml.safe_load((RECIPES / "compose.yaml").read_text())
    ((name, volume),) = file["volumes"].items()
    assert volume["driver_opts"]["type"] == "tmpfs"
    return volume["driver_opts"]["o"], [
        Container(
            each["command"],
            each["environment"],
            each["volumes"][0].removeprefix(f"{name}:"),
            each["user"].partition(":")[0],
            ["--net"],
        )
        for each in file["services"].values()
    ]


def pod():
    """The containers of a pod have one network namespace."""
    spec = yaml.safe_load((RECIPES / "pod.yaml").read_text())["spec"]
    (volume,) = spec["volumes"]
    assert volume["emptyDir"]["medium"] == "Memory"
    return f"size={volume['emptyDir']['sizeLimit'].removesuffix('i')},mode=777", [
        Container(
            each["command"],
            {variable["name"]: variable["value"] for variable in each["env"]},
            next(mount["mountPath"] for mount in each["volumeMounts"] if mount["name"] == volume["name"]),
            str(spec["securityContext"]["runAsUser"]),
            [],
        )
        for each in spec["containers"]
    ]


@contextlib.contextmanager
def running(container, volume):
    """The program is process 1, has no capabilities, and has a /run and a /dev/shm of its own."""
    script = """set -e; volume=$1 path=$2 user=$3; shift 3
        mount -t tmpfs tmpfs /dev/shm; mount -t tmpfs tmpfs /run; mkdir "$path"; mount --bind "$volume" "$path"
        exec unshare --map-user="$user" --map-group="$user" "$@"
    """
    arguments = [volume, container.mount_path, container.user, sys.executable, *container.command[1:]]
    command = [*NAMESPACES, *container.options, "sh", "-c", script, "sh", *arguments]
    environment = os.environ | container.environment | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=RECIPES, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def end(process, how):
    psutil.Process(process.pid).children()[0].send_signal(how)
    return process.wait()


def prints(process, words):
    return any(words in line for line in process.stdout)


@pytest.mark.isolated
@pytest.mark.parametrize("recipe", [compose, pytest.param(pod, marks=pytest.mark.slow)])
def test_the_client_carries_on_when_the_model_is_killed_and_restarted(recipe, tmp_path):
    options, (model, client) = recipe()
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", tmp_path], check=True)
    try:
        with running(client, tmp_path) as asking:
            with running(model, tmp_path) as serving:
                assert prints(asking, "matches the published weights")
                end(serving, signal.SIGKILL)
            assert prints(asking, "waiting for the model")
            with running(model, tmp_path) as serving:
                assert prints(asking, "matches the published weights")
                assert end(serving, signal.SIGTERM) == end(asking, signal.SIGTERM) == 0
        assert list(tmp_path.rglob("*")) == []
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
