"""Runs the Ray tests in namespaces that have no way out: python tests/ray_cluster/launch.py [pytest's arguments]

Ray calls cloud metadata addresses when it starts, even with usage statistics off. So this makes two machines, each with
a network and a PID namespace of its own, and joins them by one veth pair with no route beyond it. Pytest runs on the
first. On the second a shell reads commands from a pipe. Neither sees the other's processes, and so neither can reach
the other's pools. The kernel ends every process of both when this one ends.

It needs unshare, nsenter and ip, and either root or unprivileged user namespaces.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
CUDA_TESTS = HERE.parent / "cuda"
# An address range that is reserved for benchmarking, and never routed.
ADDRESSES = {"first": "198.18.0.1", "second": "198.18.0.2"}
SHELL_VARIABLE = "ZEROLINK_TEST_SECOND_MACHINE_FD"
OWN_PIDS = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
INSIDE = "--inside"


def why_not_offline():
    """None if this process is on the first machine, as far as the kernel's own tables show."""
    interfaces = {line.split(":")[0].strip() for line in Path("/proc/net/dev").read_text().splitlines()[2:]}
    routes = [line.split()[:3] for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    if SHELL_VARIABLE not in os.environ or "first" not in interfaces:
        return "this process was not started by the launcher"
    if routes != [["first", "000012C6", "00000000"]]:
        return f"this network namespace has other routes than the one to the second machine: {routes}"
    return None


def bring_up(name, prefix=()):
    commands = f"link set lo up\naddress add {ADDRESSES[name]}/30 dev {name}\nlink set {name} up\n"
    subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)


def standin_environment(scratch):
    sys.path.insert(0, str(CUDA_TESTS))
    from standins import build

    return build.environment(build.build(scratch), scratch, runtime=True)


def run_inside(scratch, arguments):
    search_path = os.pathsep.join(
        filter(None, [*map(str, (HERE, HERE.parent, CUDA_TESTS)), os.environ.get("PYTHONPATH")])
    )
    os.environ.update(RAY_TMPDIR=scratch, RAY_USAGE_STATS_ENABLED="0", PYTHONPATH=search_path)
    os.environ.pop("RAY_ADDRESS", None)
    if os.environ.get("ZEROLINK_TEST_CUDA") == "sim":
        os.environ.update(standin_environment(scratch))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    second = subprocess.Popen([*OWN_PIDS, "--net", "sh", "-c", "echo && exec sh >/dev/null"], **pipes)
    second.stdout.readline()
    subprocess.run(f"ip link add name first type veth peer name second netns {second.pid}".split(), check=True)
    bring_up("first")
    bring_up("second", ["nsenter", f"--net=/proc/{second.pid}/ns/net"])

    shell = second.stdin.fileno()
    if not any(Path(argument.partition("::")[0]).exists() for argument in arguments):
        arguments = [str(HERE), *arguments]
    # A shell is the first process, because that one must reap orphans and gets no default signal handling.
    pytest = [*OWN_PIDS, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", "pytest", *arguments]
    return subprocess.run(pytest, env=os.environ | {SHELL_VARIABLE: str(shell)}, pass_fds=[shell]).returncode


def main(arguments):
    if arguments[:1] == [INSIDE] and os.getpid() == 1:
        return run_inside(arguments[1], arguments[2:])
    if importlib.util.find_spec("ray") is None:
        return "Ray is not installed. Run: pip install '.[ray]'"
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if shutil.which(tool) is None]:
        return f"Cannot find {', '.join(missing)}. Install util-linux and iproute2."
    isolated = [*OWN_PIDS, "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*isolated, "true"]).returncode:
        return "Cannot make namespaces here, so Ray was not started. Run as root, or allow user namespaces."
    # Ray's sockets go here, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="zl", dir="/tmp") as scratch:
        return subprocess.run([*isolated, sys.executable, __file__, INSIDE, scratch, *arguments]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
