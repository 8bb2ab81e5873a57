"""Who finds a name, for how long, and what a replacement or a death does to it."""

import contextlib
import ctypes
import itertools
import math
import os
import pickle
import random
import resource
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import support
import torch
from support import MIB, values_in

import zerolink_mp as mp
from zerolink_mp import _memory
from zerolink_mp._memory import discovery, folder, name_files

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
NOBODY = 65534
PR_SET_DUMPABLE = 4


@pytest.fixture(autouse=True)
def leave_other_pools(isolation):
    """A reader that attaches often keeps its publisher's pool open."""
    yield
    _memory.collect()


def version(number):
    return [torch.full((size,), float(number)) for size in (1, 1000, MIB // 4)]


def number_of(attached):
    """Fails on a mixture of versions."""
    (number,) = {value for tensor in attached for value in values_in(tensor)}
    return number


def publish_version(name, number):
    support.keep(publication=mp.publish(name, version(number)))


def attach_and_keep(name):
    support.keep(attached=mp.attach(name))


def close_publication():
    support.kept["publication"].close()


def current(name):
    try:
        return number_of(mp.attach(name))
    except KeyError:
        return None


def live_bytes():
    return mp.stats().live_bytes


def file_of(name):
    file = name_files.file_name(name_files.own_realm(), "published", name)
    (path,) = Path(folder.parent()).glob(f"zerolink-user-{os.geteuid()}*/{file}")
    return path


def pools_mapped():
    return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "/memfd:zerolink" in line}


@pytest.mark.long
def test_an_unrelated_program_attaches_and_outlives_the_publisher(name):
    reader = """
        import sys, zerolink_mp as mp
        tensors = mp.attach(sys.argv[1], timeout=60)
        print("attached")
        input()
        print([tensor.unique().item() for tensor in tensors])
    """
    publisher = """
        import sys, torch, zerolink_mp as mp
        mp.publish(sys.argv[1], [torch.full((size,), 7.0) for size in (1, 1 << 20)])
        input()
    """
    with support.script(reader, name) as reading, support.script(publisher, name) as publishing:
        assert reading.stdout.readline() == "attached\n"
        assert publishing.communicate("\n") == ("", "")
        assert current(name) is None
        assert reading.communicate("\n") == ("[7.0, 7.0]\n", "")
    assert (reading.returncode, publishing.returncode) == (0, 0)


def test_tensors_outlive_a_killed_publisher_and_its_pool_ends_with_them(name, stranger):
    before = pools_mapped()
    stranger.call(publish_version, name, 1)
    attached = mp.attach(name)
    support.kill(stranger.process)
    assert current(name) is None
    assert number_of(attached) == 1
    assert len(pools_mapped() - before) == 1
    del attached
    assert pools_mapped() == before


def test_a_frequent_reader_leaves_the_pool_when_it_finds_the_publisher_gone(name, stranger):
    before = pools_mapped()
    stranger.call(publish_version, name, 1)
    support.wait_until(lambda: current(name) == 1 and pools_mapped() != before)
    support.kill(stranger.process)
    assert current(name) is None
    assert pools_mapped() == before


def publish_much(name):
    mp.publish(name, torch.empty(65 * MIB, dtype=torch.uint8))


def test_a_reader_of_something_large_always_leaves_the_pool_with_it(name, stranger):
    before = pools_mapped()
    stranger.call(publish_much, name)
    for _ in range(3):
        mp.attach(name)
        assert pools_mapped() == before


def test_a_killed_publishers_snapshot_returns_to_its_family(name, peer):
    peer.call(publish_version, name, 1)
    assert live_bytes() > MIB
    support.kill(peer.process)
    assert live_bytes() == 0


def test_a_killed_readers_version_returns(name, stranger):
    with mp.publish(name, version(1)):
        stranger.call(attach_and_keep, name)
    assert live_bytes() > MIB
    support.kill(stranger.process)
    assert live_bytes() == 0


def test_a_stopped_publisher_delays_nobody(name, stranger):
    stranger.call(publish_version, name, 1)
    os.kill(stranger.process.pid, signal.SIGSTOP)
    try:
        support.wait_until(lambda: psutil.Process(stranger.process.pid).status() == psutil.STATUS_STOPPED)
        assert current(name) == 1
        with mp.publish(name, version(2)):
            assert current(name) == 2
    finally:
        os.kill(stranger.process.pid, signal.SIGCONT)


def test_the_handle_withdraws_only_its_own_version_and_only_when_closed(name):
    first = mp.publish(name, version(1))
    assert isinstance(first, mp.Publication) and first.name == name and name in repr(first)
    mp.publish(name, version(2))
    first.close()
    assert current(name) == 2
    with mp.publish(name, version(3)) as third:
        assert current(name) == 3
    assert current(name) is None
    third.close()
    assert live_bytes() == 0


def test_earlier_readers_keep_their_version_until_they_drop_it(name):
    mp.publish(name, version(1))
    one_version = live_bytes()
    early = mp.attach(name)
    for number in range(2, 20):
        latest = mp.publish(name, version(number))
    with latest:
        assert (number_of(early), current(name)) == (1, 19)
        assert live_bytes() == one_version + sum(tensor.nbytes for tensor in early)
        del early
        assert live_bytes() == one_version


def test_another_program_takes_a_name_over_and_the_old_version_never_returns(name, stranger):
    stranger.call(publish_version, name, 1)
    early = mp.attach(name)
    with mp.publish(name, version(2)):
        assert (number_of(early), stranger.call(current, name)) == (1, 2)
        del early
        assert stranger.call(live_bytes) == 0
    assert current(name) is None
    with mp.publish(name, version(3)):
        stranger.call(close_publication)
        assert current(name) == 3
    stranger.call(publish_version, name, 4)
    assert current(name) == 4


def publish_in_turn(name, numbers, lock, own_pool):
    if own_pool:
        _memory.start_new_family()
    while True:
        with lock:
            numbers.value += 1
            mp.publish(name, version(numbers.value))
        time.sleep(0.001)


@pytest.mark.parametrize("publishers", [1, 3])
def test_a_reader_always_finds_one_whole_version_and_never_an_older_one(name, fork, publishers):
    numbers, lock = fork.RawValue("q", 0), fork.Lock()
    children = [support.start(fork, publish_in_turn, name, numbers, lock, own) for own in range(publishers)]
    seen = [number_of(mp.attach(name, support.PATIENCE_S))]
    while len(set(seen)) < 40:
        finished = numbers.value - 1
        seen.append(number_of(mp.attach(name)))
        assert seen[-1] >= max(seen[-2], finished)
    support.kill(*children)


def test_a_look_up_that_a_replacement_overtakes_is_repeated(name, stranger, monkeypatch):
    stranger.call(publish_version, name, 1)

    def replace_and_then_look(fd):
        monkeypatch.undo()
        stranger.call(publish_version, name, 2)
        return name_files._found_in(fd)

    monkeypatch.setattr(name_files, "_found_in", replace_and_then_look)
    assert current(name) == 2


def publish_through_interrupts(name):
    """In a peer, since an interrupt that comes as a descriptor is being returned loses that descriptor."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    delays, interrupts = random.Random(0), 0
    mp.publish(name, [torch.zeros(1)])
    for number in range(50):
        with contextlib.suppress(KeyboardInterrupt):
            try:
                tensors = [torch.full((size,), float(number)) for size in (1, 9000)]
                interrupts += 1
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-3))
                mp.publish(name, tensors)
                interrupts -= 1
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        assert number_of(mp.attach(name)) <= number
    mp.publish(name, None).close()
    return interrupts


def test_ctrl_c_at_any_moment_leaves_one_whole_version(name, peer):
    assert peer.call(publish_through_interrupts, name) > 0


@pytest.mark.parametrize("renamed", [False, True])
def test_ctrl_c_in_a_replacement_leaves_the_name_standing(name, monkeypatch, renamed):
    def interrupt(*arguments, **folders):
        monkeypatch.undo()
        if renamed:
            os.rename(*arguments, **folders)
        raise KeyboardInterrupt

    mp.publish(name, version(1))
    monkeypatch.setattr(os, "rename", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mp.publish(name, version(2))
    assert current(name) == 1 + renamed
    mp.publish(name, None).close()


def publish_at_once(name, number, barrier, results):
    _memory.start_new_family()
    for _ in range(10):
        barrier.wait()
        mp.publish(name, version(number))
        barrier.wait()
        results.put((current(name), live_bytes() > 0))
    barrier.wait()


def test_rivals_agree_on_one_winner_and_the_rest_is_freed(name, fork):
    barrier, results = fork.Barrier(3), fork.Queue()
    rivals = [support.start(fork, publish_at_once, name, number, barrier, results) for number in range(3)]
    for _ in range(10):
        winners, holding = zip(*(results.get(timeout=support.PATIENCE_S) for _ in rivals), strict=True)
        assert len(set(winners)) == 1 and winners[0] is not None
        assert sum(holding) == 1
    support.finish(*rivals)


def test_threads_publish_and_attach_one_name(name):
    seen, handles = [], []

    def work(number):
        for _ in range(10):
            handles.append(mp.publish(name, version(number)))
            seen.append(current(name))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for handle in handles:
        handle.close()
    assert len(seen) == 40 and set(seen) <= {0, 1, 2, 3}
    assert current(name) is None


def publish_for_good(name):
    for number in itertools.count():
        mp.publish(name, version(number))


def test_a_publisher_killed_at_any_moment_leaves_nothing_torn_or_leased(name, fork):
    delays = random.Random(0)
    for _ in range(10):
        publisher = support.start(fork, publish_for_good, name)
        attached = mp.attach(name, support.PATIENCE_S)
        number = number_of(attached)
        time.sleep(delays.uniform(0, 0.02))
        support.kill(publisher)
        assert (current(name), number_of(attached)) == (None, number)
        del attached
        assert live_bytes() == 0
        _memory.check()


def close_and_stay(publication, closed):
    publication.close()
    closed.set()
    support.stay()


def test_a_forked_child_neither_withdraws_a_name_nor_keeps_it(name, fork):
    closed = fork.Event()
    with mp.publish(name, version(1)) as publication:
        child = support.start(fork, close_and_stay, publication, closed)
        assert closed.wait(support.PATIENCE_S)
        assert current(name) == 1
    assert (current(name), live_bytes()) == (None, 0)
    support.kill(child)


def test_a_copy_of_the_record_in_another_process_does_not_keep_the_name(name, peer):
    peer.call(publish_version, name, 1)
    with open(file_of(name), "rb"):
        support.kill(peer.process)
        assert current(name) is None


def test_a_descriptor_that_the_program_has_reused_is_left_alone(name, tmp_path):
    first = mp.publish(name, version(1))
    number = next(file.fd for file in psutil.Process().open_files() if file.path == str(file_of(name)))
    with open(tmp_path / "log", "wb") as log:
        os.dup2(log.fileno(), number)
    with mp.publish(name, version(2)):
        first.close()
        assert current(name) == 2
    os.write(number, b"still mine")
    os.close(number)
    assert (tmp_path / "log").read_bytes() == b"still mine"


def publish_without_stderr(name):
    os.close(2)
    with mp.publish(name, version(1)):
        with contextlib.suppress(OSError):
            os.write(2, b"a stray warning")
        return current(name)


def test_output_to_a_closed_stream_does_not_damage_a_name(name, peer):
    peer.call(publish_version, name, 0)
    peer.call(close_publication)
    assert peer.call(publish_without_stderr, name) == 1


def publish_until_refused(name):
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20,) * 2)
    publications = []
    with pytest.raises(OSError, match=r"cannot publish .*too many open files.*Close publications"):
        for number in range(100):
            publications.append(mp.publish(f"{name} {number}", number))
    publications.pop().close()
    return mp.attach(f"{name} 3")


def test_running_out_of_descriptors_is_explained_and_loses_no_name(name, peer):
    assert peer.call(publish_until_refused, name) == 3


def test_names_are_plain_text(name, stranger):
    endings = ["", "/", "/../../etc", "\0", "\0x", "\n", " ", "*", "%s{0}", "A", "a", "é", "e\u0301", "x" * 100_000]
    endings += ["\U0001f600", "\ud83d\ude00", "\udc80", " (deleted)", "\x1b[2J"]
    with contextlib.ExitStack() as stack:
        for number, ending in enumerate(endings):
            stack.enter_context(mp.publish(name + ending, number))
        assert [stranger.call(mp.attach, name + ending) for ending in endings] == list(range(len(endings)))
        with pytest.raises(KeyError) as caught:
            mp.attach(name + "?")
    assert all(repr(name + ending) in str(caught.value) for ending in endings)
    assert str(caught.value).isprintable()


def test_an_unknown_name_lists_those_of_every_program(name, stranger):
    stranger.call(publish_version, f"{name} theirs", 1)
    mp.publish(f"{name} withdrawn", 1).close()
    with mp.publish(f"{name} ours", 1), pytest.raises(KeyError) as caught:
        mp.attach(name)
    message = str(pickle.loads(pickle.dumps(caught.value)))
    assert message.startswith(f"nothing is published as '{name}'. Known names: ")
    assert f"'{name} ours', '{name} theirs'" in message
    assert "withdrawn" not in message


def test_an_unknown_name_does_not_read_all_the_others(name, monkeypatch):
    def counted(*arguments):
        reads.append(found := read(*arguments))
        return found

    reads, read = [], name_files._read
    with contextlib.ExitStack() as stack:
        for number in range(300):
            stack.enter_context(mp.publish(f"{name} {number}", number))
        monkeypatch.setattr(name_files, "_read", counted)
        with pytest.raises(KeyError, match=r"' and more\."):
            mp.attach(name)
    assert 100 < len(list(filter(None, reads))) < 200


def test_attach_waits_as_long_as_it_is_told(name):
    start = time.monotonic()
    with pytest.raises(KeyError, match=r"after 0\.1 s"):
        mp.attach(name, timeout=0.1)
    assert time.monotonic() - start >= 0.1

    found = []
    waiter = threading.Thread(target=lambda: found.append(mp.attach(name, math.inf)), daemon=True)
    waiter.start()
    support.wait_until_asleep(waiter.native_id)
    with mp.publish(name, "late"):
        waiter.join(support.PATIENCE_S)
    assert found == ["late"]


def test_bad_arguments_are_named():
    for call, error, message in [
        (lambda: mp.publish(torch.ones(1), "name"), TypeError, "publish.. takes a name first, as a str, not Tensor"),
        (lambda: mp.attach(b"name"), TypeError, "attach.. takes a name first, as a str, not bytes"),
        (lambda: mp.attach("name", "5"), TypeError, "timeout must be a number"),
        (lambda: mp.attach("name", -1), ValueError, "0 or more seconds, not -1"),
        (lambda: mp.attach("name", math.nan), ValueError, "0 or more seconds, not nan"),
        (lambda: mp.attach("name", writable="no"), TypeError, "writable must be True or False"),
    ]:
        with pytest.raises(error, match=message):
            call()


class Tripwire:
    """Makes a directory when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def become_another_user():
    assert mp.publish, "loaded now, since the other user may be unable to read the package"
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # as a program that this user had started would be
    _memory.start_new_family()


@needs_root
def test_another_user_can_neither_attach_nor_replace(name, peer):
    peer.call(become_another_user)
    with mp.publish(name, version(1)):
        with pytest.raises(KeyError, match="same user") as caught:
            peer.call(mp.attach, name)
        assert str(caught.value).count(name) == 1, "the name is among the known ones"
        with pytest.raises(PermissionError):
            peer.call(os.open, file_of(name), os.O_RDONLY)
        peer.call(publish_version, name, 2)
        assert (current(name), peer.call(current, name)) == (1, 2)


def send_one():
    return support.dumps(torch.ones(1000))


def test_a_dying_program_is_not_taken_for_another_users(stranger, monkeypatch):
    """Many kernels refuse its descriptors to all but root. Names and messages carry on only past an expired pool."""

    def refuse(path, pool_id):
        raise PermissionError(path)

    message = stranger.call(send_one)
    monkeypatch.setattr(discovery, "open_at", refuse)
    with pytest.raises(mp.HandleError, match="permission denied"):
        pickle.loads(message)
    stranger.process.kill()
    os.waitid(os.P_PID, stranger.process.pid, os.WEXITED | os.WNOWAIT)
    with pytest.raises(mp.LeaseExpiredError, match="have all ended"):
        pickle.loads(message)


def publish_tripwire(name, path):
    mp.publish(name, Tripwire(path))


@needs_root
def test_what_another_user_has_put_in_our_place_is_never_unpickled(name, peer, tmp_path):
    """Root is the reader, so the kernel refuses nothing and only the package's own checks stand in the way."""
    peer.call(become_another_user)
    peer.call(publish_tripwire, name, tmp_path / "tripped")
    with pytest.raises(KeyError):
        mp.attach(name)
    assert not (tmp_path / "tripped").exists()


@needs_root
def test_a_record_is_believed_only_if_the_file_itself_is_ours(name, tmp_path):
    with mp.publish(name, Tripwire(tmp_path / "tripped")):
        path = file_of(name)
        os.chown(path, NOBODY, NOBODY)
        with pytest.raises(KeyError):
            mp.attach(name)
        assert not (tmp_path / "tripped").exists()
        os.chown(path, 0, 0)
        mp.attach(name)
        assert (tmp_path / "tripped").exists()
