"""The locker, with real processes, descriptors and signals. A bare memfd stands in for the pool."""

import contextlib
import fcntl
import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from zerolink_mp._base import memfd
from zerolink_mp._memory.locker import Locker, LockerError, client, server

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: has_ended(pid))


def put_bytes(locker, key, data):
    with open(memfd.create("value"), "wb", buffering=0) as file:
        file.write(data)
        locker.put(key, file.fileno())


def get_bytes(locker, key, timeout=60):
    with open(locker.get(key, timeout), "rb") as file:
        return os.pread(file.fileno(), 100, 0)


def put_pipe(locker, key):
    """Return a reader that sees the end of file once no process has the descriptor under `key`."""
    reader, writer = os.pipe()
    locker.put(key, writer)
    os.close(writer)
    return open(reader, "rb")


class Pool:
    def __init__(self):
        self.id = uuid.uuid4().hex
        self.fd = memfd.create("pool")
        self.address = "\0" + server.socket_name(self.id)
        self.membership = None
        self.children = []

    def join(self, byte):
        self.leave()
        self.membership = os.open(f"/proc/self/fd/{self.fd}", os.O_RDWR)
        fcntl.fcntl(self.membership, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, byte, 1, 0))

    def leave(self):
        if self.membership is not None:
            os.close(self.membership)
        self.membership = None

    def connect(self):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            connection.connect(self.address)
        except OSError:
            connection.close()
            raise
        return connection

    def has_locker(self):
        with open("/proc/net/unix") as table:
            return any(line.split()[-1] == "@" + self.address[1:] for line in table)

    def fork_member(self, action, wait=True):
        """Run `action(locker)` in another member, which then lives until it is killed."""
        reader, writer = os.pipe()
        pid = os.fork()
        if not pid:
            try:
                self.join(1023 - len(self.children))
                action(Locker(self.id, self.fd))
                os.write(writer, b"done")
                while True:
                    signal.pause()
            except BaseException:
                os.write(writer, traceback.format_exc().encode())
            finally:
                os._exit(1)
        self.children.append(pid)
        os.close(writer)

        def finish():
            report = os.read(reader, 65536).decode()
            os.close(reader)
            assert report == "done"
            return pid

        return finish() if wait else finish


@pytest.fixture
def pool():
    pool = Pool()
    pool.join(1)
    yield pool
    for pid in pool.children:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    pool.leave()
    wait_until(lambda: not pool.has_locker())
    os.close(pool.fd)


@pytest.fixture
def locker(pool):
    with contextlib.closing(Locker(pool.id, pool.fd)) as locker:
        yield locker


def test_nothing_starts_before_first_need(pool, locker):
    assert not pool.has_locker()
    assert locker.keys() == []
    assert pool.has_locker()


def test_descriptors_are_put_replaced_and_dropped(locker):
    put_bytes(locker, "b", b"first")
    put_bytes(locker, "a", b"other")
    put_bytes(locker, "b", b"second")
    assert locker.keys() == ["a", "b"]
    assert get_bytes(locker, "b") == b"second"
    assert (locker.drop("b"), locker.drop("b")) == (True, False)
    with pytest.raises(KeyError, match="b"):
        locker.get("b", timeout=0)


def test_keys_are_any_text_and_listed_beyond_one_packet(locker):
    keys = ["", "a/b\0\n", "\udc80", *(f"{index:02}" + "\N{SNAKE}" * 1022 for index in range(20))]
    for key in keys:
        put_bytes(locker, key, b"x")
    assert locker.keys() == sorted(keys)


def test_bad_arguments_raise_in_the_caller(pool, locker):
    with pytest.raises(ValueError, match="at most 1024"):
        locker.put("k" * 1025, pool.fd)
    with pytest.raises(TypeError, match="must be a str"):
        locker.get(b"key")
    with pytest.raises(OSError, match="Bad file descriptor"):
        locker.put("key", 1 << 20)


def test_descriptor_outlives_its_killed_sender(pool, locker):
    kill(pool.fork_member(lambda other: put_bytes(other, "slab", b"kept")))
    assert get_bytes(locker, "slab") == b"kept"


def test_members_that_start_together_share_one_locker(pool, locker):
    starting = [pool.fork_member(lambda other: put_bytes(other, str(os.getpid()), b""), wait=False) for _ in range(6)]
    pids = [finish() for finish in starting]
    assert locker.keys() == sorted(map(str, pids))


def test_locker_is_no_child_and_inherits_nothing(locker):
    children = psutil.Process().children()
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)
    locker.keys()
    process = psutil.Process(locker.pid())
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b""
    assert psutil.Process().children() == children
    assert os.getsid(process.pid) != os.getsid(0)
    assert {os.readlink(f"/proc/{process.pid}/fd/{fd}") for fd in (1, 2)} == {os.devnull}
    assert not any("libtorch" in mapping.path for mapping in process.memory_maps())


def test_locker_ends_with_the_last_member(pool, locker):
    pid = locker.pid()
    last = pool.fork_member(lambda other: None)
    pool.leave()
    assert locker.keys() == []
    assert locker.pid() == pid
    kill(last)
    wait_until(lambda: has_ended(pid))
    with pytest.raises(LockerError, match="no living member"):
        locker.keys()


def test_locker_does_not_keep_a_members_lock_alive(pool):
    pid = Locker(pool.id, pool.membership).pid()
    pool.leave()
    wait_until(lambda: has_ended(pid))
    assert not server.has_members(pool.fd)


@pytest.mark.parametrize("holder", ["sender", "receiver"])
def test_idle_member_refills_a_killed_locker(pool, locker, holder):
    sender = pool.fork_member(lambda other: put_bytes(other, "slab", b"kept"))
    if holder == "receiver":
        pool.fork_member(lambda other: get_bytes(other, "slab"))
        kill(sender)
    for _ in range(2):
        kill(locker.pid())
        wait_until(pool.has_locker)
        assert get_bytes(locker, "slab") == b"kept"
        locker.close()


def test_slow_member_brings_back_nothing_stale(pool, locker):
    slow = pool.fork_member(lambda other: [put_bytes(other, key, b"old") for key in ("dropped", "replaced", "last")])
    os.kill(slow, signal.SIGSTOP)
    os.waitpid(slow, os.WUNTRACED)
    kill(locker.pid())
    locker.drop("dropped")
    put_bytes(locker, "replaced", b"new")
    os.kill(slow, signal.SIGCONT)
    assert get_bytes(locker, "last") == b"old"
    assert get_bytes(locker, "replaced") == b"new"
    assert locker.keys() == ["last", "replaced"]


@pytest.mark.parametrize("retire", [lambda other: other.drop("slab"), lambda other: put_bytes(other, "slab", b"")])
def test_retired_descriptor_is_closed_in_every_member(pool, locker, retire):
    with put_pipe(locker, "slab") as pipe:
        pool.fork_member(lambda other: os.close(other.get("slab")))
        assert not select.select([pipe], [], [], 0)[0]
        pool.fork_member(retire)
        assert pipe.read() == b""


def test_forgotten_descriptor_stays_only_in_the_locker(locker):
    with put_pipe(locker, "slab") as pipe:
        locker.forget("slab")
        assert locker.keys() == ["slab"]
        kill(locker.pid())
        assert pipe.read() == b""


def test_forked_child_can_use_the_inherited_client(pool, locker):
    put_bytes(locker, "parent", b"value")
    pool.fork_member(lambda _: put_bytes(locker, "child", get_bytes(locker, "parent")))
    assert get_bytes(locker, "child") == b"value"


def test_close_leaves_no_thread_or_descriptor(locker):
    before = psutil.Process().num_fds()
    put_bytes(locker, "slab", b"kept")
    watchers = [thread for thread in threading.enumerate() if thread.name == "zerolink-locker"]
    locker.close()
    assert [thread.is_alive() for thread in watchers] == [False]
    assert psutil.Process().num_fds() == before


@pytest.mark.parametrize(
    "packet", [pickle.dumps({"op": "list"}), b"7", b"{}", b'{"op": "get", "key": []}', b"[" * 50000], ids=range(5)
)
def test_bad_request_costs_only_its_connection(pool, locker, packet):
    pid = locker.pid()
    with pool.connect(), pool.connect() as connection:
        connection.send(packet)
        assert connection.recv(100) == b""
        assert locker.keys() == []
    assert locker.pid() == pid


def test_full_locker_says_so_and_goes_on(pool, locker):
    def start_small(other):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        other.keys()

    pool.fork_member(start_small)
    for index in range(128):
        put_bytes(locker, str(index), b"")
    with pytest.raises(LockerError, match=r"holds 128 descriptors.*ulimit"):
        put_bytes(locker, "more", b"")
    locker.drop("0")
    put_bytes(locker, "more", b"fits")
    assert get_bytes(locker, "more") == b"fits"


def test_stopped_locker_raises_instead_of_hanging(locker, monkeypatch):
    pid = locker.pid()
    os.kill(pid, signal.SIGSTOP)
    monkeypatch.setattr(client, "_PATIENCE_SECONDS", 0.1)
    try:
        with pytest.raises(LockerError, match="did not answer"):
            locker.keys()
    finally:
        kill(pid)


def test_failed_start_gives_the_reason(locker, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(LockerError, match=r"Cannot start the locker.*No such file"):
        locker.keys()


def test_caller_with_closed_standard_streams_can_start_it(pool, locker):
    pool.fork_member(lambda other: (os.closerange(0, 3), other.keys(), put_bytes(other, "slab", b"kept")))
    assert get_bytes(locker, "slab") == b"kept"


def test_requests_from_many_threads_survive_repeated_kills(locker):
    def work(key):
        count = 0
        while not done.is_set() or not count:
            count += 1
            put_bytes(locker, key, b"%d" % count)
            assert get_bytes(locker, key) == b"%d" % count
        return b"%d" % count

    done = threading.Event()
    with ThreadPoolExecutor(3) as executor:
        results = {key: executor.submit(work, key) for key in "abc"}
        try:
            for _ in range(8):
                kill(locker.pid())
        finally:
            done.set()
    assert {key: get_bytes(locker, key) for key in results} == {key: last.result() for key, last in results.items()}


@needs_root
def test_another_user_gets_no_answer(pool, locker):
    def ask_as_another_user(_):
        os.setuid(NOBODY)
        with pool.connect() as connection, pytest.raises(ConnectionError):
            server.send(connection, {"op": "get", "key": "slab"})
            server.receive(connection)

    put_bytes(locker, "slab", b"private")
    pool.fork_member(ask_as_another_user)


@needs_root
def test_another_users_socket_is_sent_nothing(pool, locker):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(pool.address)
        pool.fork_member(lambda _: (os.setuid(NOBODY), listener.listen()))
        with pytest.raises(LockerError, match=f"of user {NOBODY}"):
            put_bytes(locker, "slab", b"private")
        with listener.accept()[0] as connection:
            assert connection.recv(100) == b""
