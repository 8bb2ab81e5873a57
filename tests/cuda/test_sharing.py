"""GPU memory crossing processes, and outliving them."""

import collections
import gc
import multiprocessing
import os
import pickle
import random
import signal
import threading

import buffers
import pytest
import standins
import torch
from buffers import new, read, values, wait_for_live_bytes
from cuda_support import on_standins
from support import (
    KIB,
    MIB,
    PATIENCE_S,
    Peer,
    dumps,
    echo,
    finish,
    forget,
    give,
    is_running,
    keep,
    kept,
    kill,
    mp,
    start,
    wait_until,
)

from zerolink_mp._memory import home, lib, slabs, statistics
from zerolink_mp._memory.locker import server
from zerolink_mp.cuda import _mappings, vmm


def fill_and_wait(name, byte):
    buffers.fill(kept[name], byte)
    return read(name)


def dump_new(nbytes, byte):
    return dumps(new(nbytes, byte))


def locker_pid():
    return slabs.locker(home()).pid()


def produce(queue, count):
    for byte in range(count):
        queue.put(new(MIB, byte))


def produce_and_die(queue):
    storage = new(MIB, 7)
    values(storage)
    queue.put(storage)
    os.kill(os.getpid(), signal.SIGKILL)


def test_both_sides_have_the_same_memory(mode, start_peer):
    peer = start_peer()
    storage = new(3000, 1)
    peer.call(keep, x=storage)
    assert peer.call(read, "x") == [1]
    peer.call(fill_and_wait, "x", 2)
    assert values(storage) == [2]
    assert peer.call(give, "x") is storage


def test_queued_storages_outlive_a_producer_that_has_exited(mode):
    queue = mp.Queue()
    finish(start(mp.get_context("fork"), produce, queue, 5))
    assert [values(queue.get()) for _ in range(5)] == [[0], [1], [2], [3], [4]]
    wait_for_live_bytes(0)


def test_a_storage_outlives_a_killed_producer(mode):
    queue = mp.Queue()
    finish(start(mp.get_context("fork"), produce_and_die, queue), exitcode=-signal.SIGKILL)
    assert mp.stats(0).live_bytes == MIB
    others = [new(MIB, 9) for _ in range(3)]
    assert values(queue.get()) == [7]
    assert values(others[0]) == [9]


def test_the_locker_waits_for_a_process_that_has_not_used_the_pool_yet(pool):
    with Peer(multiprocessing.get_context("fork")) as maker:  # making one of our own pipes would use the pool
        message = maker.call(dump_new, MIB, 3)
        kill(maker.process)
    assert not lib.zl_is_member(home().c)
    with open(f"/proc/self/fd/{home().descriptor()}", "rb") as as_the_locker_has_it:
        assert server.has_members(as_the_locker_has_it.fileno())
    assert values(pickle.loads(message)) == [3]


def test_the_locker_ends_with_the_job(pool, start_peer):
    stranger = start_peer()
    stranger.call(start_own_pool)
    stranger.call(dump_new, MIB, 3)
    locker = stranger.call(locker_pid)
    kill(stranger.process)
    wait_until(lambda: not is_running(locker))


def test_a_received_storage_can_be_sent_on(mode, start_peer):
    maker, taker = start_peer(), start_peer()
    taker.call(keep, x=maker.call(new, MIB, 5))
    assert taker.call(read, "x") == [5]
    kill(maker.process)
    wait_for_live_bytes(MIB)
    assert values(taker.call(give, "x")) == [5]


def test_memory_comes_back_from_a_killed_receiver(mode, start_peer):
    peer = start_peer()
    peer.call(keep, x=new(MIB, 1))
    wait_for_live_bytes(MIB)
    kill(peer.process)
    wait_for_live_bytes(0)


def hold_and_exec(fifo):
    kept["x"] = new(MIB, 1)
    os.execv("/bin/cat", ["cat", fifo])


def test_a_block_waits_until_the_driver_has_stopped_a_dead_members_work(pool, tmp_path):
    """After an exec the process exists but is no longer a member, which is also so for a moment during any death."""
    os.mkfifo(fifo := tmp_path / "fifo")
    child = start(mp.get_context("fork"), hold_and_exec, str(fifo))
    with open(fifo, "w"):
        assert mp.stats(0).live_bytes == MIB
    finish(child)
    assert mp.stats(0).live_bytes == 0


def test_memory_comes_back_from_an_unread_message(mode):
    queue = mp.Queue()
    queue.put(new(MIB, 1))
    assert mp.stats(0).live_bytes == MIB
    del queue
    wait_for_live_bytes(0)


def test_an_idle_receiver_gives_back_what_it_dropped(mode, start_peer):
    peer = start_peer()
    peer.call(keep, x=new(MIB, 1))
    peer.call(forget)
    wait_for_live_bytes(0)


def test_a_stale_handle_raises(mode):
    message = dumps(new(MIB, 1))
    assert values(pickle.loads(message)) == [1]
    wait_for_live_bytes(0)
    other = new(MIB, 2)
    with pytest.raises(mp.LeaseExpiredError):
        pickle.loads(message)
    assert values(other) == [2]


def test_a_dump_that_fails_keeps_nothing(mode):
    with pytest.raises((AttributeError, pickle.PicklingError)):
        dumps([new(MIB, 1), lambda: None])
    wait_for_live_bytes(0)


def see_only(devices):
    os.environ["CUDA_VISIBLE_DEVICES"] = devices


def place_of(name):
    return buffers.ordinal_of(kept[name]), read(name)


@on_standins
def test_a_device_is_found_by_its_uuid(mode, start_peer):
    peer = start_peer()
    peer.call(see_only, "1,0")
    peer.call(keep, x=new(KIB, 4, device=1), y=new(KIB, 5, device=0))
    assert (peer.call(place_of, "x"), peer.call(place_of, "y")) == ((0, [4]), (1, [5]))


@on_standins
def test_a_hidden_device_is_named_in_the_error(pool, start_peer):
    peer = start_peer()
    peer.call(see_only, "0")
    with pytest.raises(vmm.CudaUnavailableError, match=r"GPU-a1a1a1a1-.* is not visible.*CUDA_VISIBLE_DEVICES"):
        peer.call(keep, x=new(KIB, 4, device=1))
    gc.collect()  # the exception's frames have the storage
    wait_for_live_bytes(0, device=1)


def test_a_forked_child_is_told_to_spawn(pool, start_peer):
    storage = new(KIB, 1)
    late = start_peer()
    with pytest.raises(vmm.CudaUnavailableError, match="spawn"):
        late.call(keep, x=storage)
    assert late.call(echo, 3) == 3


def test_slabs_survive_a_killed_locker(pool, start_peer):
    peer = start_peer()
    storage = new(KIB, 6)
    os.kill(locker_pid(), signal.SIGKILL)
    peer.call(keep, x=storage)
    assert peer.call(read, "x") == [6]


def start_own_pool():
    mp._memory.start_new_family()


def test_a_stranger_receives_and_later_lets_go_of_the_slab(mode, start_peer, monkeypatch):
    monkeypatch.setattr(_mappings, "_FOREIGN_IDLE_SECONDS", 0.05)
    stranger = start_peer()
    stranger.call(start_own_pool)
    storage = stranger.call(new, MIB, 8)
    assert (values(storage), mp.stats(0).live_bytes) == ([8], 0)
    kill(stranger.process)
    last_use = _mappings.on_gpus()[0].used_at
    wait_until(lambda: _mappings.on_gpus()[0].used_at > last_use)  # it was found idle, and kept for the storage
    assert values(storage) == [8]
    del storage
    wait_until(lambda: not _mappings.on_gpus())


def calls_without_cuda():
    return statistics.by_device(home()), sum(standins.calls().values())


@on_standins
def test_a_viewer_reads_gpu_figures_with_no_cuda_call(pool, start_peer):
    viewer = start_peer()
    storage = new(MIB, device=1)
    figures, calls = viewer.call(calls_without_cuda)
    assert figures["GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"].live_bytes == storage.nbytes()
    assert (figures["cpu"].live_bytes, calls) == (0, 0)


def test_verify_finds_a_refill(mode):
    mp.configure(verify=True)
    storage = new(MIB, 1)
    assert pickle.loads(dumps(storage)) is storage
    message = dumps(storage)
    buffers.fill(storage, 2)
    values(storage)
    with pytest.raises(mp.IntegrityError, match="changed between its send and its receipt"):
        pickle.loads(message)


def produce_for_ever(queue, seed):
    chance = random.Random(seed)
    while True:
        byte = chance.randrange(256)
        queue.put((byte, new(int(2 ** chance.uniform(4, 20)), byte)))
        if chance.random() < 0.05:
            mp.empty_cache()


def pass_on(source, target):
    def relay():
        with buffers.Stream():
            while True:
                target.put(source.get())

    threading.Thread(target=relay, daemon=True).start()
    relay()


@on_standins
def test_no_wrong_byte_while_processes_are_killed_and_slabs_come_and_go(mode):
    """The stand-in does work as it is queued, so no kill here leaves a tensor incomplete."""
    fork, first, second = mp.get_context("fork"), mp.Queue(4), mp.Queue(4)
    producers = [start(fork, produce_for_ever, first, seed) for seed in range(3)]
    relays = [start(fork, pass_on, first, second) for _ in range(2)]
    recent = collections.deque(maxlen=8)
    for victims in ([producers[0]], [relays[0]], [producers[1]], [producers[2], relays[1]]):
        for _ in range(40):
            recent.append(second.get(timeout=PATIENCE_S))
            assert [values(storage) for _, storage in (recent[0], recent[-1])] == [[recent[0][0]], [recent[-1][0]]]
        kill(*victims)
    del first, second, recent, producers, relays, victims
    wait_for_live_bytes(0)
    mp.empty_cache()
    wait_until(lambda: standins.used_bytes() == 0)


SETUP_CALLS = ("cuMemCreate", "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle", "cuMemMap")


def host_waits(calls):
    return sum(count for name, count in calls.items() if name.endswith("Synchronize"))


def take(storage):
    pass


def born_in_the_pool():
    return new(MIB, 1)


def from_torch():
    return torch.empty(MIB, dtype=torch.uint8, device="cuda")


@on_standins
@pytest.mark.parametrize(
    ("make", "waits_each"), [(born_in_the_pool, 0), pytest.param(from_torch, 1, marks=pytest.mark.tiers("sim"))]
)
def test_steady_state_sets_nothing_up(mode, start_peer, make, waits_each):
    peer, rounds = start_peer(), 200
    peer.call(take, make())
    before = standins.calls(), peer.call(standins.calls)
    for _ in range(rounds):
        peer.call(take, make())
    sender, receiver = standins.calls() - before[0], peer.call(standins.calls) - before[1]
    assert [(sender + receiver)[name] for name in SETUP_CALLS] == [0, 0, 0, 0]
    assert (host_waits(sender), host_waits(receiver)) == (rounds * waits_each if mode == "sync" else 0, 0)
    assert sender["cuStreamWriteValue64"] == (rounds if mode == "vmm" else 0)
