"""Isolation for the tests that start processes.

Each test in `ISOLATED_SUITES`, or marked `isolated`, runs in a fork of its own, with a fresh pool and a watchdog. It
fails if it breaks an invariant of the pool or leaves behind a process, a descriptor, a file in /dev/shm or a block.
"""

import contextlib
import ctypes
import faulthandler
import gc
import multiprocessing
import os
import re
import signal
import sys
import time
import uuid
from multiprocessing import forkserver, resource_sharer, resource_tracker
from pathlib import Path

import parts
import psutil
import pytest
import pytest_forked

TESTS = Path(__file__).parent
ISOLATED_SUITES = ("parity", "base", "memory", "codec", "channels", "workers", "compat", "tensors", "sharing", "data")
TESTING_OURS = os.environ.get("ZEROLINK_TEST_MODULE", "zerolink_mp") == "zerolink_mp"

TEST_LIMIT_S = 90
SLOW_TEST_LIMIT_S = 1800
SETTLE_S = 5
PR_SET_CHILD_SUBREAPER = 36
CLONE_NEWNS, MS_REC, MS_SLAVE = 0x20000, 0x4000, 0x80000
BODY_PASSED = pytest.StashKey[bool]()

pytest.register_assert_rewrite("support", "parity.kinds")


def serialize_report(report, serialize=pytest_forked.serialize_report):
    """From pytest 9.2 a report holds its id as an object, which pytest-forked 1.7.5 cannot marshal."""
    fields = serialize(report)
    fields.pop("_id", None)
    return fields | {"nodeid": report.nodeid}


pytest_forked.serialize_report = serialize_report


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests at full scale (minutes, 10 GiB of memory)")
    parser.addoption("--part", choices=parts.NAMES, help="run only this part of the tests (see tests/parts.py)")
    parser.addoption("--thin", default="", help="folders, with commas between, of which --part takes few tests")


def take_private_dev_shm():
    """Where that is allowed, so that the leak check sees no other run's files, and torch's own leaks end with ours."""
    libc = ctypes.CDLL(None)
    if libc.unshare(CLONE_NEWNS) == 0 and libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_SLAVE), None) == 0:
        libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), None)


def pytest_configure(config):
    # A shell starts a background job with SIGINT ignored, and every child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "slow: runs at full scale; skipped without --slow")
    config.addinivalue_line("markers", "long: takes seconds, and so is left out of --part quick")
    config.addinivalue_line("markers", "isolated: runs in a fork of its own, with a fresh pool and the leak checks")
    config.addinivalue_line("markers", "watchdog(seconds): the time limit of an isolated test")


def pytest_ignore_collect(collection_path):
    """Importing zerolink_mp changes torch's reducers, so a run against torch collects the parity suite alone."""
    if not TESTING_OURS and collection_path.parent == TESTS and collection_path.name != "parity":
        return True
    return None


def time_limit_s(item):
    if marker := item.get_closest_marker("watchdog"):
        return marker.args[0]
    return SLOW_TEST_LIMIT_S if item.get_closest_marker("slow") else TEST_LIMIT_S


def pytest_collection_modifyitems(config, items):
    if part := config.getoption("--part"):
        included = {item: parts.includes(part, item, config.getoption("--thin").split(",")) for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not included[item]])
        items[:] = filter(included.get, items)
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
        elif item.get_closest_marker("isolated") or item.path.parent.name in ISOLATED_SUITES:
            item.add_marker(pytest.mark.isolated)
            item.add_marker(pytest.mark.forked)
            # Without func_only the timer would run in the parent, which cannot interrupt the fork.
            item.add_marker(pytest.mark.timeout(time_limit_s(item), func_only=True))


def pytest_collection_finish(session):
    """Start one fork server for the whole run: one for each test would import torch each time."""
    if not session.config.option.collectonly and any(item.get_closest_marker("isolated") for item in session.items):
        take_private_dev_shm()
        forkserver.set_forkserver_preload(["torch", "numpy", "psutil", "pytest"])
        resource_tracker.ensure_running()
        forkserver.ensure_running()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    item.stash[BODY_PASSED] = True
    return result


def open_descriptors():
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.add((int(fd), os.readlink(f"/proc/self/fd/{fd}")))
    # The standard library never closes the arenas behind Value, Array and Barrier.
    return {(fd, target) for fd, target in found if "/pym-" not in target}


def shm_files():
    """The files that this test may have made. Other programs on the machine use /dev/shm at the same time."""
    semaphores = "sem." + multiprocessing.current_process()._config["semprefix"].lstrip("/")

    def may_be_ours(name):
        if made_by_torch := re.match(r"torch_(\d+)_", name):
            pid = int(made_by_torch[1])
            return pid == os.getpid() or (pid > os.getpid() and not psutil.pid_exists(pid))
        return name.startswith((semaphores, "zerolink", "zl"))

    return set(filter(may_be_ours, os.listdir("/dev/shm")))


def running_children():
    found = []
    for parent_pid in (os.getpid(), forkserver._forkserver._forkserver_pid):
        for child in psutil.Process(parent_pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.status() != psutil.STATUS_ZOMBIE:
                    found.append(child)
    return found


def what_remains(find):
    deadline = time.monotonic() + SETTLE_S
    while True:
        multiprocessing.active_children()
        gc.collect()
        if not (found := find()) or time.monotonic() > deadline:
            return found
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def isolation(request):
    if not request.node.get_closest_marker("isolated"):
        yield
        return

    import torch
    from support import mp

    # A hang inside C never reaches pytest-timeout's Python signal handler.
    faulthandler.dump_traceback_later(time_limit_s(request.node) + 30, exit=True, file=sys.__stderr__)
    # Orphans become our children, where the leak check sees them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # The standard library probes the fork server with waitpid(), which only the server's own parent may call.
    forkserver._forkserver.ensure_running = forkserver.ensure_running = lambda: None
    multiprocessing.current_process()._config["semprefix"] = f"/test{os.getpid()}"
    gc.freeze()
    # OpenMP hangs in the child of a process that has used it.
    torch.set_num_threads(1)
    if TESTING_OURS:
        mp._memory.start_new_family()
        mp.stats()
    descriptors, files = open_descriptors(), shm_files()

    yield

    # The traceback of a failed test keeps its objects alive, which would only add noise.
    passed = request.node.stash.get(BODY_PASSED, False)
    children = what_remains(running_children) if passed else running_children()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    if TESTING_OURS:
        mp._memory.check()
    else:
        assert "zerolink_mp" not in sys.modules, "the run against torch imported zerolink_mp"
    if not passed:
        return

    resource_sharer.stop()
    leaks = {
        "processes": children,
        "descriptors": what_remains(lambda: open_descriptors() - descriptors),
        "files in /dev/shm": what_remains(lambda: shm_files() - files),
    }
    if TESTING_OURS:
        mp.configure(grace=0)
        leaks["leased blocks"] = what_remains(lambda: mp.stats().live_blocks)
    if report := [f"leaked {kind}: {found}" for kind, found in leaks.items() if found]:
        pytest.fail("\n".join(report), pytrace=False)


@pytest.fixture(params=["fork", "forkserver", "spawn"])
def ctx(request):
    """A context for each start method."""
    from support import mp

    return mp.get_context(request.param)


@pytest.fixture(params=["fork", "forkserver"])
def quick_ctx(request):
    """One context that inherits and one that pickles, without the import of torch that spawn pays in each child."""
    from support import mp

    return mp.get_context(request.param)


@pytest.fixture
def fork():
    from support import mp

    return mp.get_context("fork")


@pytest.fixture
def peer(isolation, fork):
    """A forked child that runs functions on request. It starts before the test's tensors exist, so it inherits none."""
    from support import Peer

    with Peer(fork) as child:
        yield child


@pytest.fixture
def stranger(peer):
    """A peer with a pool of its own, which the test's process has never joined."""
    from zerolink_mp._memory import start_new_family

    peer.call(start_new_family)
    return peer


@pytest.fixture
def job(stranger):
    """The same, as a program that the reports look at."""
    return stranger


@pytest.fixture
def name():
    """A name to publish under. Names are common to all of a user's processes, other runs of the tests included."""
    return f"test-{uuid.uuid4().hex}"
