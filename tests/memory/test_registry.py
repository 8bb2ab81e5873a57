"""Named blocks: who gets which, for how long, and what is left afterwards."""

import contextlib
import os
import pickle
import random
import select
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest
import support

from zerolink_mp import _memory
from zerolink_mp._base.extension import lib, native
from zerolink_mp._memory import discovery, folder, registry

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
NOBODY = 65534


@pytest.fixture(autouse=True)
def parent(isolation, monkeypatch):
    """Stands for /tmp."""
    with tempfile.TemporaryDirectory() as path:
        os.chmod(path, 0o1777)
        monkeypatch.setattr(folder, "_USUAL_PARENTS", (path,))
        yield Path(path)
    _memory.collect()


def open_named(name, text=b"new", kind="thing"):
    return registry.open_block(kind, name, lib.ZL_DATA, lambda: _memory.block_with(text))


def contents(entry):
    return bytes(entry.lease), entry.made


def keep_named(name, text=b"new"):
    support.keep(entry=open_named(name, text))
    return contents(support.kept["entry"])


def test_a_name_outlives_its_killed_maker_and_ends_with_its_last_holder(parent, stranger):
    assert stranger.call(keep_named, "a", b"first") == (b"first", True)
    entry = open_named("a")
    support.kill(stranger.process)
    assert contents(entry) == contents(open_named("a")) == (b"first", False)
    assert open_named("a", kind="other").made
    (row,) = registry.listing()
    assert (row.kind, row.name, row.block) == ("thing", "a", entry.lease.block)
    del entry
    assert list(parent.iterdir()) == []
    assert contents(open_named("a")) == (b"new", True)


def hold(entry, ready):
    ready.set()
    support.stay()


def test_a_child_keeps_the_name_and_its_kill_leaves_only_litter(parent, quick_ctx):
    entry, ready = open_named("a", b"first"), quick_ctx.Event()
    child = support.start(quick_ctx, hold, entry, ready)
    assert ready.wait(support.PATIENCE_S)
    entry.close()
    assert contents(open_named("a")) == (b"first", False)
    support.kill(child)
    assert registry.listing() == []
    assert list(parent.iterdir()) == []


def test_a_child_that_exits_last_removes_the_files(parent, fork):
    support.finish(support.start(fork, keep_named, "a"))
    assert list(parent.iterdir()) == []


def test_an_entry_is_pickled_only_for_a_child():
    with pytest.raises(RuntimeError, match="inheritance"):
        pickle.dumps(open_named("a"))


def test_the_pool_of_a_dead_maker_is_found_without_a_search(fork, stranger, monkeypatch):
    with support.Peer(fork) as holder:
        stranger.call(keep_named, "a", b"first")
        holder.call(keep_named, "a")
        support.kill(stranger.process)
        monkeypatch.setattr(discovery, "descriptors", lambda: pytest.fail("searched /proc"))
        assert bytes(open_named("a").lease) == b"first"


def race(number, barrier, results):
    _memory.start_new_family()
    for round in range(30):
        barrier.wait()
        entry = open_named(str(round), b"%d" % number)
        results.put(contents(entry))
        barrier.wait()
        del entry  # so that they also race to make the folder


@pytest.mark.parametrize("usual_path", ["free", "taken"])
def test_racing_programs_get_one_block(parent, fork, usual_path):
    if usual_path == "taken":
        (parent / f"zerolink-user-{os.geteuid()}").touch()
    barrier, results = fork.Barrier(4), fork.Queue()
    rivals = [support.start(fork, race, number, barrier, results) for number in range(4)]
    for _ in range(30):
        texts, made = zip(*(results.get(timeout=support.PATIENCE_S) for _ in rivals), strict=True)
        assert len(set(texts)) == 1 and sum(made) == 1
    support.finish(*rivals)
    assert [path for path in parent.iterdir() if path.is_dir()] == []


def come_and_go():
    while True:
        first, second = open_named("a", os.urandom(8)), open_named("a")
        assert bytes(first.lease) == bytes(second.lease)
        for end in first.open_bell():
            os.close(end)
        del first, second


def test_a_storm_of_kills_never_blocks_or_splits_a_name(parent, fork):
    delays = random.Random(0)
    others = [support.start(fork, come_and_go) for _ in range(2)]
    for _ in range(int(os.environ.get("ZEROLINK_TEST_KILLS", 40))):
        time.sleep(delays.uniform(0, 0.01))
        support.kill(others.pop(0))
        others.append(support.start(fork, come_and_go))
    support.kill(*others)
    assert open_named("a").made
    assert list(parent.iterdir()) == []


def ring(handle):
    entry = registry.for_block(native.claim(handle, lib.ZL_DATA))
    os.write(entry.open_bell()[1], b"!")


def test_all_who_have_a_block_get_one_bell(parent, stranger):
    entry = registry.for_block(_memory.block_with(b"x"))
    bell, ringer = entry.open_bell()
    assert select.select([bell], [], [], 0)[0] == [] == registry.listing()
    stranger.call(ring, entry.lease.name(b""))
    assert os.read(bell, 9) == b"!"
    os.close(bell), os.close(ringer)
    entry.close()
    assert list(parent.iterdir()) == []


def test_a_signal_handler_can_open_the_name_that_it_interrupts(monkeypatch):
    inner = []

    def interrupted(*arguments):
        monkeypatch.setattr(os, "posix_fallocate", allocate)
        signal.raise_signal(signal.SIGUSR1)

    allocate = os.posix_fallocate
    signal.signal(signal.SIGUSR1, lambda *_: inner.append(open_named("a", b"inner")))
    monkeypatch.setattr(os, "posix_fallocate", interrupted)
    assert bytes(open_named("a").lease) == bytes(inner.pop().lease) == b"inner"


@needs_root
@pytest.mark.parametrize("obstacle", ["folder", "link"])
def test_another_user_cannot_take_the_folders_place(parent, peer, tmp_path, obstacle):
    usual = parent / f"zerolink-user-{os.geteuid()}"
    tmp_path.chmod(0o1700)
    usual.mkdir(0o1700) if obstacle == "folder" else usual.symlink_to(tmp_path)
    os.chown(usual, NOBODY, NOBODY, follow_symlinks=False)
    entry = open_named("a", b"first")
    assert list(usual.iterdir()) == []
    with contextlib.suppress(NotADirectoryError):
        usual.rmdir()  # which must not lead to a second folder
    assert peer.call(keep_named, "a") == (b"first", False) and entry.made


def open_as_nobody():
    os.seteuid(NOBODY)
    open_named("a")


@needs_root
def test_a_parent_that_cannot_be_listed_is_refused(parent, peer):
    parent.chmod(0o1733)
    (parent / f"zerolink-user-{NOBODY}").touch()
    with pytest.raises(OSError, match=r"cannot keep its files in .*can list and write to"):
        peer.call(open_as_nobody)
    assert len(list(parent.iterdir())) == 1


def open_and_leave_a_thread(connection):
    def outlast_the_target():
        connection.send(threading.main_thread().join())
        connection.recv()

    keep_named("a", b"first")
    threading.Thread(target=outlast_the_target).start()


def test_a_child_keeps_its_names_until_its_last_thread_has_ended(parent, fork):
    near, far = fork.Pipe()
    child = support.start(fork, open_and_leave_a_thread, far)
    support.receive(near)
    assert [row.name for row in registry.listing()] == ["a"]
    near.send(None)
    support.finish(child)
    assert list(parent.iterdir()) == []


def test_with_no_folder_to_write_to_the_error_says_what_to_set(parent):
    parent.rmdir()
    with pytest.raises(OSError, match=r"cannot keep its files in .*Set ZEROLINK_DIR"):
        open_named("a")
    assert registry.listing() == []
    parent.mkdir()
