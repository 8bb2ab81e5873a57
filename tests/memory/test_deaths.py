"""Any process may die: its messages still arrive, the others carry on, and what it held comes back."""

import multiprocessing
import os
import signal
import sys

import psutil
import pytest
import torch
from support import (
    MIB,
    PATIENCE_S,
    Peer,
    die,
    finish,
    forget,
    is_running,
    keep,
    kept,
    kill,
    read,
    receive,
    start,
    stay,
    values_in,
    wait_for_live_bytes,
    wait_until,
    wait_until_asleep,
)

import zerolink_mp as mp
from zerolink_mp import _memory


def ramp():
    """Larger than a pipe's buffer, so it cannot travel inline."""
    return torch.arange(200_000.0)


def overwrite_free_memory():
    mp.stats()
    scribbles = [mp.empty_like(ramp()).fill_(-1) for _ in range(8)]
    scribbles.clear()
    mp.empty_cache()


def send_and_end(send, killed):
    send(ramp())
    if killed:
        die()


@pytest.mark.parametrize("killed", [False, True], ids=["exited", "killed"])
@pytest.mark.parametrize("channel", ["Queue", "SimpleQueue", "Pipe", "standard Pipe"])
def test_tensor_arrives_after_its_sender_is_gone(quick_ctx, channel, killed):
    if channel.endswith("Pipe"):
        here, there = (quick_ctx if channel == "Pipe" else multiprocessing).Pipe()
        send, get = there.send, here.recv
    else:
        queue = getattr(quick_ctx, channel)()
        send, get = queue.put, queue.get
    finish(start(quick_ctx, send_and_end, send, killed), exitcode=-signal.SIGKILL if killed else 0)
    overwrite_free_memory()
    assert torch.equal(get(), ramp())


def test_tensor_on_a_standard_queue_arrives_after_its_spawned_sender_exited():
    ctx = multiprocessing.get_context("spawn")
    queue = ctx.Queue()
    finish(start(ctx, send_and_end, queue.put, False))
    overwrite_free_memory()
    assert torch.equal(queue.get(timeout=PATIENCE_S), ramp())


def test_tensor_arrives_after_its_sender_and_a_relay_are_gone(fork):
    first, second = fork.Queue(), fork.Queue()
    finish(start(fork, send_and_end, first.put, False))
    finish(start(fork, lambda: second.put(first.get(timeout=PATIENCE_S))))
    overwrite_free_memory()
    assert torch.equal(second.get_nowait(), ramp())


def test_readers_killed_in_get_take_nothing_from_the_one_that_is_left(fork):
    queue, results = fork.Queue(), fork.Queue()
    readers = [start(fork, lambda: results.put(queue.get())) for _ in range(3)]
    for reader in readers:
        wait_until_asleep(reader.pid)
    kill(*readers[:2])
    queue.put(ramp())
    assert torch.equal(results.get(timeout=PATIENCE_S), ramp())
    finish(readers[2])


def test_stopped_waiter_does_not_hold_up_the_others(fork):
    queue = fork.Queue()
    frozen = start(fork, queue.get)
    wait_until_asleep(frozen.pid)
    other = start(fork, queue.get)
    wait_until_asleep(other.pid)
    os.kill(frozen.pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    queue.put("for whoever can run")
    finish(other)
    kill(frozen)


def test_writer_killed_in_a_blocked_put_leaves_no_trace(fork):
    queue = fork.Queue(1)
    queue.put("first")
    writer = start(fork, lambda: queue.put(ramp()))
    wait_until_asleep(writer.pid)
    kill(writer)
    assert queue.get_nowait() == "first"
    wait_for_live_bytes(0)
    queue.put_nowait("second")
    assert queue.get_nowait() == "second"


class KillsItsSender:
    def __reduce__(self):
        die()


class KillsItsReceiver:
    def __reduce__(self):
        return die, ()


def test_writer_killed_half_way_through_a_message_delivers_none_of_it(fork):
    queue = fork.JoinableQueue(1)
    message = [ramp(), bytes(4 * MIB), KillsItsSender()]
    finish(start(fork, queue.put, message), exitcode=-signal.SIGKILL)
    assert queue.empty()
    wait_for_live_bytes(0)
    queue.join()
    queue.put_nowait("next")
    assert queue.get_nowait() == "next"


def test_reader_killed_half_way_through_a_message_loses_only_that_one(fork):
    queue = fork.Queue()
    queue.put([ramp(), KillsItsReceiver(), ramp()])
    queue.put("next")
    finish(start(fork, queue.get), exitcode=-signal.SIGKILL)
    assert queue.get_nowait() == "next"
    wait_for_live_bytes(0)


def test_killed_holder_returns_its_blocks_but_not_those_that_others_hold(quick_ctx):
    shared = torch.ones(MIB)
    with Peer(quick_ctx) as holder:
        holder.call(keep, shared=shared, own=torch.ones(MIB))
        assert mp.stats().live_bytes == 8 * MIB
        kill(holder.process)
    wait_for_live_bytes(4 * MIB)
    overwrite_free_memory()
    assert values_in(shared) == [1]


def test_unreaped_zombie_holds_nothing(peer):
    peer.call(keep, tensor=torch.ones(MIB))
    os.kill(peer.process.pid, signal.SIGKILL)
    wait_for_live_bytes(0)
    wait_until(lambda: psutil.Process(peer.process.pid).status() == psutil.STATUS_ZOMBIE)


def test_stopped_holder_is_not_taken_for_dead(peer):
    peer.call(keep, tensor=torch.ones(200_000))
    os.kill(peer.process.pid, signal.SIGSTOP)
    overwrite_free_memory()
    os.kill(peer.process.pid, signal.SIGCONT)
    assert peer.call(read, "tensor") == [1]


def fork_then_allocate():
    if (pid := os.fork()) == 0:
        stay()
    kept["tensor"] = mp.empty(MIB)
    return pid


def test_death_is_noticed_while_the_dead_members_child_lives(peer):
    orphan = peer.call(fork_then_allocate)
    assert mp.stats().live_bytes == 4 * MIB
    kill(peer.process)
    wait_for_live_bytes(0)
    assert is_running(orphan)
    os.kill(orphan, signal.SIGKILL)


def test_exec_returns_what_the_process_held(fork):
    kept["tensor"] = mp.empty(MIB)
    child = start(fork, os.execv, sys.executable, [sys.executable, "-c", "import signal; signal.pause()"])
    forget()
    wait_for_live_bytes(0)
    assert child.is_alive()
    kill(child)


def carry_on_without(founder_pid, queue, report):
    wait_until(lambda: not is_running(founder_pid))
    overwrite_free_memory()
    fork = mp.get_context("fork")
    finish(start(fork, send_and_end, queue.put, False))
    intact = [torch.equal(queue.get_nowait(), ramp()) for _ in range(2)]
    _memory.check()
    report.send((intact, mp.stats().live_bytes))


def found_a_family_and_die(report):
    _memory.start_new_family()
    fork = mp.get_context("fork")
    queue = fork.Queue()
    fork.Process(target=carry_on_without, args=(os.getpid(), queue, report)).start()
    kept["tensor"] = mp.empty(MIB)
    send_and_end(queue.put, killed=True)


def test_family_carries_on_after_the_process_that_made_the_pool(fork):
    here, there = fork.Pipe()
    founder = start(fork, found_a_family_and_die, there)
    assert receive(here) == ([True, True], 0)
    finish(founder, exitcode=-signal.SIGKILL)


def run_a_busy_family(report):
    os.setsid()
    _memory.start_new_family()
    fork = mp.get_context("fork")
    queue = fork.Queue(4)

    def produce():
        while True:
            queue.put(ramp())

    for _ in range(2):
        fork.Process(target=produce).start()
    keep(tensors=[queue.get() for _ in range(10)])
    report.send("busy")
    stay()


def test_killing_the_whole_tree_leaves_no_process_and_no_file(fork):
    here, there = fork.Pipe()
    founder = start(fork, run_a_busy_family, there)
    assert receive(here) == "busy"
    family = [psutil.Process(founder.pid), *psutil.Process(founder.pid).children(recursive=True)]
    shared_files = {m.path for member in family for m in member.memory_maps(grouped=False) if m.perms.endswith("s")}
    os.killpg(founder.pid, signal.SIGKILL)
    finish(founder, exitcode=-signal.SIGKILL)
    wait_until(lambda: not any(is_running(member.pid) for member in family))
    assert len(family) == 3
    assert [path for path in shared_files if path.startswith(("/dev/shm", "/tmp")) and os.path.exists(path)] == []
