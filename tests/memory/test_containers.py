"""Programs in PID, mount and network namespaces of their own, which share only a folder. Each is process 1 there."""

import contextlib
import ctypes
import fcntl
import itertools
import math
import os
import pickle
import queue
import random
import select
import signal
import subprocess
import time
import traceback
import warnings
from pathlib import Path

import pytest
import support
import torch
from support import MIB, values_in

import zerolink_mp as mp
from zerolink_mp import _memory
from zerolink_mp._base import memfd
from zerolink_mp._base.extension import lib, native
from zerolink_mp._memory import folder, name_files, names, registry, slabs
from zerolink_mp._sharing import publishing

pytestmark = pytest.mark.skipif(
    subprocess.call("unshare --pid --net --mount --fork true", shell=True, stderr=subprocess.DEVNULL) != 0,
    reason="this user cannot make namespaces",
)

CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWNET = 1 << 17, 1 << 29, 1 << 30
MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1 << 5, 1 << 12, 1 << 14, 1 << 18
MNT_DETACH, PR_SET_DUMPABLE = 2, 4


def call(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}{arguments}")


def mount(source, target, kind=None, flags=0, options=None):
    call("mount", os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options)


def leave_the_mounts():
    call("unshare", CLONE_NEWNS)
    mount("none", "/", flags=MS_REC | MS_PRIVATE)


def move_in(shared, seen_at):
    leave_the_mounts()
    call("unshare", CLONE_NEWNET)
    mount("proc", "/proc", b"proc")
    if shared is not None:
        mount(shared, seen_at, flags=MS_BIND)
        call("umount2", os.fsencode(shared), MNT_DETACH)
        os.environ["ZEROLINK_DIR"] = str(seen_at)
    _memory.start_new_family()
    return os.getpid()


@pytest.fixture
def shared(isolation, tmp_path):
    leave_the_mounts()
    (path := tmp_path / "shared").mkdir()
    mount("tmpfs", path, b"tmpfs", options=b"size=128m")
    return path


@pytest.fixture
def container(fork, shared, tmp_path):
    """Starts a `Peer` in a container, which sees the folder at a path of its own."""
    numbers = itertools.count()

    def start(with_folder=True):
        (seen_at := tmp_path / str(next(numbers))).mkdir()
        mount("tmpfs", "/dev/shm", b"tmpfs")  # before the fork: LLVM's OpenMP at once names a file there after its pid
        with open("/proc/self/ns/pid") as home:
            call("unshare", CLONE_NEWPID)
            peer = stack.enter_context(support.Peer(fork))
            call("setns", home.fileno(), CLONE_NEWPID)
        assert peer.call(move_in, shared if with_folder else None, seen_at) == 1
        call("umount2", b"/dev/shm", MNT_DETACH)
        return peer

    with contextlib.ExitStack() as stack:
        yield start


def pool_files(shared):
    return list(shared.glob("*/pool-*"))


def send(value):
    support.keep(tensor=torch.full((MIB,), value))
    return support.dumps(support.kept["tensor"])


def receive(message):
    support.keep(tensor=pickle.loads(message))
    return support.read("tensor")


def publish(name, value):
    mp.publish(name, torch.full((1000,), value))


def attach(name):
    return values_in(mp.attach(name))


def drop_all():
    support.forget()
    mp.stats()


def test_a_tensor_is_the_same_memory_in_both_and_outlives_its_killed_sender(container, shared):
    sender, receiver = container(), container()
    message = sender.call(send, 3.0)
    os.kill(sender.process.pid, signal.SIGSTOP)
    assert receiver.call(receive, message) == [3.0]
    os.kill(sender.process.pid, signal.SIGCONT)
    receiver.call(support.fill, "tensor", 4.0)
    assert sender.call(support.read, "tensor") == [4.0]
    support.kill(sender.process)
    late = container()
    assert late.call(receive, receiver.call(forward)) == [4.0]
    assert len(pool_files(shared)) == 3
    receiver.call(drop_all), late.call(drop_all)
    assert len(pool_files(shared)) == 2


def forward():
    return support.dumps(support.kept["tensor"])


def test_names_cross_and_a_restart_clears_what_a_kill_left(container, shared):
    publisher, reader = container(), container()
    publisher.call(publish, "weights", 1.0)
    assert reader.call(attach, "weights") == [1.0]
    reader.call(drop_all)
    support.kill(publisher.process)
    restarted = container()
    assert len(pool_files(shared)) == 2
    with pytest.raises(KeyError):
        reader.call(attach, "weights")
    restarted.call(publish, "weights", 2.0)
    assert reader.call(attach, "weights") == [2.0]


def test_without_the_variable_the_errors_say_to_set_it(container, name):
    sender, receiver = container(with_folder=False), container(with_folder=False)
    with pytest.raises(mp.LeaseExpiredError, match="set ZEROLINK_DIR"):
        receiver.call(receive, sender.call(send, 1.0))
    sender.call(publish, name, 1.0)
    with pytest.raises(KeyError, match="set ZEROLINK_DIR"):
        receiver.call(attach, name)
    receiver.call(publish, name, 2.0)
    assert (sender.call(attach, name), receiver.call(attach, name)) == ([1.0], [2.0])


def fill_the_folder():
    tensors = []
    with pytest.raises(mp.PoolExhaustedError, match="file system of ZEROLINK_DIR has only"):
        while True:
            tensors.append(mp.empty(MIB).fill_(1))
    support.keep(tensors=tensors)
    return len(tensors)


def test_a_full_folder_raises_and_a_killed_programs_share_comes_back(container):
    first, second = container(), container()
    assert first.call(fill_the_folder) > 15
    assert second.call(fill_the_folder) < 3
    support.kill(first.process)
    assert second.call(fill_the_folder) > 15


def flood(has_warm_pages):
    channel = mp.open_queue("a")
    if has_warm_pages:  # then only the tables grow
        mp.reserve(12 * MIB).result()
    room = os.statvfs(os.environ["ZEROLINK_DIR"])
    with open(os.environ["ZEROLINK_DIR"] + "/other", "wb") as other:
        os.posix_fallocate(other.fileno(), 0, room.f_bavail * room.f_frsize - (6 if has_warm_pages else 14) * MIB)
    with pytest.raises(mp.PoolExhaustedError, match="file system of ZEROLINK_DIR"):
        for number in itertools.count():
            channel.put(number)
    assert number > 1000 and [channel.get() for _ in range(number)] == list(range(number))
    channel.put("more")
    _memory.check()


@pytest.mark.parametrize("has_warm_pages", [False, True])
def test_small_messages_that_fill_the_folder_raise_and_none_is_lost(container, has_warm_pages):
    container().call(flood, has_warm_pages)


def take_the_lock(timeout):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return support.kept["lock"].acquire(timeout=timeout), len(caught)


@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_a_lock_tells_its_holder_from_a_namesake(container, fork, kind):
    support.keep(lock=getattr(fork, kind)())
    holder, namesake, heir = container(), container(), container()
    assert holder.call(take_the_lock, 0) == (True, 0)
    assert namesake.call(take_the_lock, 0.02) == (False, 0)
    support.kill(namesake.process)
    assert heir.call(take_the_lock, 0.02) == (False, 0)
    support.kill(holder.process)
    assert heir.call(take_the_lock, support.PATIENCE_S) == (True, 1)
    support.kill(heir.process)
    support.forget()


def subscribe():
    support.keep(subscription=mp.Topic("news").subscribe(overflow="block"))


def broadcast(*values):
    support.keep(topic=mp.Topic("news"))
    for value in values:
        support.kept["topic"].publish(torch.full((1000,), value))


def hear(count):
    return [values_in(support.kept["subscription"].get(timeout=support.PATIENCE_S)) for _ in range(count)]


def test_a_killed_subscriber_blocks_nobody_though_its_namesakes_live(container):
    publisher, reader, victim = container(), container(), container()
    victim.call(subscribe), reader.call(subscribe)
    publisher.call(broadcast, 1.0)
    support.kill(victim.process)
    assert reader.call(hear, 1) == [[1.0]]
    publisher.call(broadcast, 2.0)
    assert reader.call(hear, 1) == [[2.0]]


def read_the_cache(value):
    support.keep(cache=mp.CachedDataset([torch.full((100,), value)], name="samples"))
    return values_in(support.kept["cache"][0])


def test_a_named_cache_crosses_and_outlives_its_killed_maker(container, shared):
    mount("tmpfs", shared, flags=MS_REMOUNT, options=b"size=512m")  # a cache leaves 128 MiB free
    maker, reader, late = container(), container(), container()
    assert maker.call(read_the_cache, 1.0) == reader.call(read_the_cache, 2.0) == [1.0]
    support.kill(maker.process)
    assert late.call(read_the_cache, 3.0) == [1.0]


def change_user():
    os.chdir(os.environ["ZEROLINK_DIR"])
    os.environ["ZEROLINK_DIR"] = "/proc/self/cwd"  # the test's own folders are closed to other users
    assert mp.attach, "loaded now, since the other user may be unable to read the package"
    os.setuid(65534)
    call("prctl", PR_SET_DUMPABLE, 1, 0, 0, 0)
    _memory.start_new_family()


def test_another_user_of_the_folder_gets_no_tensor_and_no_name(container, shared):
    owner, other = container(), container()
    other.call(change_user)
    owner.call(publish, "weights", 1.0)
    with pytest.raises(mp.HandleError, match="as one user"):
        other.call(receive, owner.call(send, 1.0))
    with pytest.raises(KeyError, match="Known names: none"):
        other.call(attach, "weights")
    assert {path.stat().st_mode & 0o077 for path in shared.rglob("*")} == {0}


def exit_and_linger(pipe):
    """The C library flushes its streams after every exit handler, and this one has more than its pipe takes."""
    libc, room = ctypes.CDLL(None), fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)
    libc.fdopen.restype = ctypes.c_void_p
    stream, buffer = ctypes.c_void_p(libc.fdopen(pipe, b"w")), ctypes.create_string_buffer(4 * room)
    libc.setvbuf(stream, buffer, 0, ctypes.c_size_t(len(buffer)))
    libc.fputs(b"x" * 2 * room, stream)
    libc.exit(0)


def test_programs_that_exit_together_leave_no_file(container, shared):
    pipes, peers = (os.pipe(), os.pipe()), (container(), container())
    for sender, receiver in (peers, peers[::-1]):
        receiver.call(receive, sender.call(send, 1.0))
    for peer, (reader, writer) in zip(peers, pipes, strict=True):
        assert len(pool_files(shared)) == 2
        peer._connection.send((exit_and_linger, (writer,), {}))
        assert select.select([reader], [], [], support.PATIENCE_S)[0]
    assert list(shared.iterdir()) == []
    support.kill(*(peer.process for peer in peers))
    for end in itertools.chain(*pipes):
        os.close(end)


def open_block():
    support.keep(entry=registry.open_block("thing", "a", lib.ZL_DATA, lambda: _memory.block_with(b"x")))
    return _memory.pool.MemoryPool(support.kept["entry"].lease.pool)


def open_and_keep():
    open_block()


def use_the_pool_for_good():
    address = open_block().address
    for number in itertools.count():
        leases = [native.try_allocate(address, size, lib.ZL_DATA, True) for size in (64, 5000, 70_000)]
        for lease in leases:
            memoryview(lease)[:] = bytes([number % 251]) * lease.nbytes
        if any(bytes(lease) != bytes([number % 251]) * lease.nbytes for lease in leases):
            os._exit(1)


def check_the_pool():
    (pool := open_block()).sweep()
    return bool(lib.zl_check(pool.c)), pool.figures().live_bytes, pool.figures().counters[lib.ZL_LEASES_RECOVERED]


def kill_and_replace(running, start, delays, usual_kills, longest_delay):
    for _ in range(min(int(os.environ.get("ZEROLINK_TEST_KILLS", usual_kills)), 250)):
        time.sleep(delays.uniform(0, longest_delay))
        support.kill(running.pop(0))
        running.append(start())
    support.kill(*running)


def test_a_storm_of_kills_leaves_a_pool_that_containers_share_sound(container):
    def start():
        (peer := container()).call(open_and_keep)
        peer._connection.send((use_the_pool_for_good, (), {}))
        return peer.process

    delays, running = random.Random(0), [start(), start()]
    (keeper := container()).call(open_and_keep)
    kill_and_replace(running, start, delays, usual_kills=15, longest_delay=0.01)
    broken, live_bytes, recovered = keeper.call(check_the_pool)
    assert (broken, live_bytes) == (False, 1) and recovered > 0


def open_the_queue():
    support.keep(channel=mp.open_queue("work", maxsize=4))


def trade_for_good():
    channel, held = support.kept["channel"], []
    for number in itertools.count():
        with contextlib.suppress(queue.Full):
            channel.put_nowait((value := random.random(), torch.full((20_000,), value, dtype=torch.float64)))
            mp.publish("latest", (value, torch.full((2000,), value, dtype=torch.float64)))
        with contextlib.suppress(queue.Empty, KeyError):
            held = [*held[-4:], channel.get_nowait() if number % 3 else mp.attach("latest")]
        if any(values_in(tensor) != [value] for value, tensor in held):
            os._exit(1)


def trade(seed):
    random.seed(seed)
    try:
        trade_for_good()
    finally:
        traceback.print_exc()
        os._exit(2)


def drain_and_check():
    channel = support.kept["channel"]
    is_whole = [values_in(tensor) == [value] for value, tensor in (channel.get() for _ in range(channel.qsize()))]
    mp.configure(grace=0)
    mp.stats()
    _memory.check()
    return all(is_whole), mp.stats().live_bytes, _memory.home().figures().counters[lib.ZL_LEASES_RECOVERED]


def test_a_storm_of_kills_among_containers_that_trade_tensors_spoils_and_keeps_nothing(container, shared):
    def start():
        (peer := container()).call(open_the_queue)
        peer._connection.send((trade, (delays.random(),), {}))
        return peer.process

    (keeper := container()).call(open_the_queue)
    delays = random.Random(0)
    running = [start(), start()]
    kill_and_replace(running, start, delays, usual_kills=10, longest_delay=0.02)
    is_whole, live_bytes, recovered = keeper.call(drain_and_check)
    assert (is_whole, live_bytes) == (True, 0) and recovered > 0
    assert len(pool_files(shared)) == 1


def put_in_locker():
    os.write(fd := memfd.create("slab"), b"kept")
    slabs.locker(open_block()).put("key", fd)


def take_from_locker():
    return os.pread(slabs.locker(open_block()).get("key"), 9, 0)


def test_the_locker_serves_other_containers_and_is_refilled_when_its_own_is_killed(container):
    first, second, third = container(), container(), container()
    first.call(put_in_locker)
    assert second.call(take_from_locker) == b"kept"
    support.kill(first.process)
    assert third.call(take_from_locker) == b"kept"
    support.kill(second.process, third.process)


FAMILY = """
    import glob, os, sys, torch, zerolink_mp as mp

    if __name__ == "__main__":
        tensor = torch.zeros(3)
        child = mp.get_context("spawn").Process(target=torch.Tensor.fill_, args=(tensor, 5))
        child.start()
        child.join()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        mp.publish("name", tensor)
        print(mp.attach("name").tolist(), len(glob.glob(os.environ["ZEROLINK_DIR"] + "/*/pool-*")))
"""


@pytest.mark.long
def test_a_pools_file_outlasts_the_children_and_nothing_outlasts_the_program(shared):
    assert support.run_script(FAMILY, env={"ZEROLINK_DIR": str(shared)}) == "[5.0, 5.0, 5.0] 1"
    assert list(shared.iterdir()) == []


@pytest.mark.parametrize("typed", ["shared", "./shared/", "~/shared"])
def test_the_variable_may_be_relative_or_in_the_home_folder(peer, tmp_path, typed):
    (tmp_path / "shared").mkdir()
    peer.call(start_in, tmp_path, typed)
    assert len(pool_files(tmp_path / "shared")) == len(list(tmp_path.glob("shared/*/name-*"))) == 1


def start_in(path, typed):
    os.chdir(path)
    os.environ.update(HOME=str(path), ZEROLINK_DIR=typed)
    _memory.start_new_family()
    os.chdir("/")
    publish("weights", 1.0)


def test_a_folder_that_is_missing_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("ZEROLINK_DIR", str(tmp_path / "missing"))
    with pytest.raises(OSError, match=r"cannot keep its files in .*missing.*Set ZEROLINK_DIR"):
        _memory.start_new_family()
    assert not Path(tmp_path / "missing").exists()


def take_private_tmp():
    """As a systemd service does. It stays in this PID namespace."""
    leave_the_mounts()
    mount("tmpfs", "/tmp", b"tmpfs")
    _memory.start_new_family()


@pytest.fixture
def service(fork):
    with support.Peer(fork) as peer:
        peer.call(take_private_tmp)
        yield peer
    _memory.collect()


def test_a_name_crosses_a_private_tmp_both_ways_until_its_publisher_is_killed(service, name):
    with mp.publish(name, torch.ones(3)):
        assert service.call(attach, name) == [1.0]
    for value in (2.0, 3.0):
        service.call(publish, name, value)
        assert name_files.read("published", name) is None
        assert attach(name) == [value]
    support.kill(service.process)
    with pytest.raises(KeyError):
        mp.attach(name)


@pytest.mark.parametrize(("timeout", "search_seconds"), [(math.inf, 0.05), (0.1, 1000)])
def test_a_wait_finds_a_name_that_comes_later_in_a_private_tmp(service, name, monkeypatch, timeout, search_seconds):
    def search_then_publish(name, search=names.look_elsewhere):
        searches.append(search(name))
        service.call(publish, name, 4.0)
        return searches[-1]

    searches = []
    monkeypatch.setattr(names, "look_elsewhere", search_then_publish)
    monkeypatch.setattr(publishing, "_SEARCH_SECONDS", search_seconds)
    assert values_in(mp.attach(name, timeout)) == [4.0]
    assert len(searches) == 2


def test_no_other_tmp_is_searched_after_a_hit_or_with_the_variable(service, name, monkeypatch, tmp_path):
    service.call(publish, name, 1.0)
    monkeypatch.setattr(folder, "_namespaces_of", lambda pid: pytest.fail("it searched"))
    with mp.publish(name, torch.zeros(3)):
        assert attach(name) == [0.0]
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setenv("ZEROLINK_DIR", str(tmp_path))
        mp.attach(name)


@pytest.mark.parametrize("pattern", ["zerolink-user-*", "zerolink-user-*/name-*"])
def test_another_users_file_in_a_private_tmp_is_ignored(service, name, pattern):
    service.call(publish, name, 1.0)
    (path,) = Path(f"/proc/{service.process.pid}/root/tmp").glob(pattern)
    os.chown(path, 65534, -1)
    with pytest.raises(KeyError):
        mp.attach(name)
