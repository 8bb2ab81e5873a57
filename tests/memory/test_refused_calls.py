"""A sandbox may refuse any optional system call. The package then takes another way, or says what is lost."""

import asyncio
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import seccomp
import torch
from report_support import command, kill_inside_the_lock
from seccomp import refuse
from support import MIB, PATIENCE_S, finish, is_running, kill, run_script, start, stay, values_in, wait_until

import zerolink_mp as mp
from zerolink_mp._base.extension import lib
from zerolink_mp._memory import block_with, home, start_new_family

from .test_address_space import close_the_pools_descriptors, file_bytes

pytestmark = pytest.mark.skipif(not seccomp.IS_SUPPORTED, reason="the filter lacks this machine's numbers")

PUNCHES = ("MADV_REMOVE", "FALLOC_FL_PUNCH_HOLE")
GVISOR = (*PUNCHES, "MADV_POPULATE_READ", "MADV_POPULATE_WRITE", "MADV_COLLAPSE", "remap_file_pages")
ESSENTIAL = ("F_OFD_SETLK", "F_OFD_GETLK", "MADV_DONTFORK", "MADV_DOFORK", "set_robust_list", "FIONREAD")
OPTIONAL = tuple(name for name in seccomp.RULES if name not in (*ESSENTIAL, "memfd_create"))


def doctor(check):
    return json.loads(command("doctor", "--json", check)[1])["checks"][check]


def churn(seed):
    """Blocks of many sizes come and go, with trims between. None may lose a byte."""
    choices, held = random.Random(seed), {}
    for number in range(1, 60):
        held[number] = mp.empty(choices.choice([100, 5000, MIB, 3 * MIB]), dtype=torch.uint8).fill_(number)
        if len(held) > 6:
            gone = choices.choice(list(held))
            assert values_in(held.pop(gone)) == [gone]
        if number % 15 == 0:
            mp.empty_cache()
    assert {number: values_in(tensor) for number, tensor in held.items()} == {number: [number] for number in held}


def fill_and_free():
    mp.empty(32 * MIB, dtype=torch.uint8).fill_(1)


def hold_and_stay(queue):
    queue.put(held := torch.full((MIB,), 7, dtype=torch.uint8))
    stay()
    del held


@pytest.mark.parametrize(
    "refused",
    [*(pytest.param([name], marks=pytest.mark.slow) for name in OPTIONAL), GVISOR, OPTIONAL],
    ids=[*OPTIONAL, "as gVisor", "all"],
)
def test_bytes_and_recovery_need_no_optional_call(fork, name, refused):
    finish(start(fork, work_without, refused, fork, name))


def work_without(refused, fork, name):
    refuse(*refused)
    start_new_family()
    mp.configure(cache_limit=2 * MIB)
    queue = fork.Queue()
    holder = start(fork, hold_and_stay, queue)
    tensor = queue.get(timeout=PATIENCE_S)
    with mp.publish(name, torch.arange(5000)):
        churn(1)
        kill(holder)
        assert torch.equal(mp.attach(name), torch.arange(5000))
    queue.put(np.full(MIB, 3))
    assert (queue.get(timeout=PATIENCE_S) == 3).all()
    assert values_in(tensor) == [7]
    del tensor
    use_the_other_channels(fork, name)
    assert mp.stats().live_bytes == 0
    mp._memory.check()


def use_the_other_channels(fork, name):
    with mp.use_pool():
        born = torch.full((MIB,), 4, dtype=torch.uint8)
    named, topic = mp.open_queue(name), mp.Topic(name)
    with topic.subscribe() as subscription:
        named.put(born)
        topic.publish(named.get(timeout=PATIENCE_S))
        assert subscription.get(timeout=PATIENCE_S).data_ptr() == born.data_ptr()
    cached = mp.CachedDataset([born], 8 * MIB)
    assert values_in(cached[0]) == values_in(cached[0]) == [4]
    with fork.Pool(1) as pool:
        assert pool.apply(bytearray, (b"5" * 5 * MIB,)) == b"5" * 5 * MIB


@pytest.mark.parametrize("refused", ["F_SETOWN", "F_SETSIG"])
def test_workers_that_can_get_no_signal_still_end_with_their_parent(fork, refused):
    def employ():
        refuse(refused)
        pool = fork.Pool(1)
        pids.put(pool.apply(os.getpid))
        stay()

    pids = fork.Queue()
    parent = start(fork, employ)
    worker = pids.get(timeout=PATIENCE_S)
    kill(parent)
    wait_until(lambda: not is_running(worker))


@pytest.mark.parametrize(
    ("refused", "call"),
    [
        ("eventfd", lambda queue: iter(mp.DataLoader([1], num_workers=1))),
        ("epoll_create1", lambda queue: queue.fileno()),
        ("F_SETPIPE_SZ", lambda queue: asyncio.run(asyncio.wait_for(queue.put_async(2), PATIENCE_S))),
    ],
)
def test_what_has_no_other_way_raises_and_loses_nothing(refused, call):
    refuse(refused)
    queue = mp.Queue(1)
    queue.put(1)
    with pytest.raises(OSError, match=os.strerror(seccomp.RULES[refused][2])):
        call(queue)
    assert (queue.get_nowait(), queue.qsize()) == (1, 0)


def test_without_madv_remove_memory_still_goes_back(peer):
    refuse("MADV_REMOVE")
    mp.empty_cache()
    before = file_bytes()
    peer.call(fill_and_free)
    assert file_bytes() > before + 30 * MIB
    mp.empty_cache()
    assert file_bytes() < before + 2 * MIB
    assert mp.stats().fallbacks == 0
    assert doctor("memory")["status"] == doctor("system-calls")["status"] == "ok"


def test_the_other_punch_spares_a_file_that_has_taken_the_pools_descriptor(fork, tmp_path):
    def punch_blindly():
        refuse("MADV_REMOVE")
        lease, fd = block_with(bytes(MIB)), home().descriptor()
        offset = lib.zl_file_offset(home().c, lease.block)
        os.dup2(os.open(tmp_path / "innocent", os.O_RDWR | os.O_CREAT), fd)
        os.pwrite(fd, b"x" * MIB, offset)
        del lease
        lib.zl_empty_cache(home().c)
        assert os.pread(fd, MIB, offset) == b"x" * MIB

    finish(start(fork, punch_blindly))


def test_with_no_punch_the_pages_are_counted_reused_and_reported(caplog):
    refuse(*PUNCHES)
    mp.configure(cache_limit=0)
    fill_and_free()
    peak = mp.stats().resident_bytes
    for _ in range(5):
        fill_and_free()
    assert mp.stats().fallback_reasons == {"pages_kept": 1}  # so later releases have not tried again
    mp.empty_cache()
    assert mp.stats().resident_bytes == peak >= 32 * MIB
    assert [record.levelname for record in caplog.records if "pages_kept" in record.message] == ["WARNING"]
    assert "stays at its peak size" in doctor("memory")["detail"]


def test_with_no_punch_records_come_back_from_dormancy_and_a_death_is_repaired():
    refuse(*PUNCHES)
    for _ in range(2):
        tensors = [mp.empty(1).fill_(number) for number in range(5000)]
        assert [tensor.item() for tensor in tensors] == list(range(5000))
        del tensors
        mp.empty_cache()
        mp._memory.check()
    kill_inside_the_lock()
    churn(2)


@pytest.mark.parametrize("refused", ["mremap", "remap_file_pages"])
def test_a_member_with_no_descriptor_and_no_remap_gets_an_error_and_keeps_its_bytes(fork, refused):
    def receive_blindly():
        refuse(refused)
        near = mp.empty(10).fill_(1)
        close_the_pools_descriptors()
        assert sent.wait(PATIENCE_S)
        with pytest.raises(mp.PoolExhaustedError, match="cannot map"):
            queue.get(timeout=PATIENCE_S)
        assert values_in(near) == [1]

    queue, sent = fork.Queue(), fork.Event()
    child = start(fork, receive_blindly)
    queue.put(mp.empty(64 * MIB, dtype=torch.uint8).fill_(9))
    sent.set()
    finish(child)
    assert values_in(queue.get_nowait()) == [9]


def test_a_pipe_whose_backlog_the_kernel_will_not_tell_carries_on():
    refuse("TIOCOUTQ")
    ours, theirs = mp.Pipe()
    with ours, theirs:
        for number in range(12):
            ours.send(np.full(MIB, number))
        assert [theirs.recv()[-1] for _ in range(12)] == list(range(12))


@pytest.mark.parametrize(
    ("refused", "check", "status", "words"),
    [
        (PUNCHES, "system-calls", "warning", "job ends, for lack of MADV_REMOVE (ENOSYS) and FALLOC_FL_PUNCH_HOLE"),
        (["MADV_POPULATE_WRITE"], "system-calls", "fallback", "first use of memory is slower"),
        (["MADV_DONTDUMP"], "system-calls", "warning", "core dump"),
        (["mremap"], "system-calls", "warning", "closed all its descriptors"),
        (["remap_file_pages"], "system-calls", "warning", "closed all its descriptors"),
        (["F_SETPIPE_SZ"], "system-calls", "warning", "asynchronous put"),
        (["TIOCOUTQ"], "system-calls", "warning", "two-way Pipe"),
        (["F_SETSIG"], "system-calls", "warning", "outlives its killed parent"),
        (["eventfd"], "system-calls", "warning", "DataLoader cannot start workers"),
        (["epoll_create1"], "system-calls", "warning", "fileno() raises"),
        (["flock"], "system-calls", "warning", "GPU tensors cannot be pooled with ZEROLINK_DIR"),
        (["MADV_COLLAPSE"], "huge-pages", None, "pages"),
        (["mknodat"], "folder", "warning", "not permitted"),
        (["set_robust_list"], "transfer", "failed", "refuses set_robust_list"),
    ],
)
def test_the_doctor_says_what_is_lost(refused, check, status, words):
    refuse(*refused)
    finding = doctor(check)
    assert words in finding["detail"] and status in (None, finding["status"])


def test_without_an_essential_call_the_package_is_torchs_and_says_why():
    program = """
        import os, sys, warnings
        import torch
        sys.path.append(sys.argv[1])
        from seccomp import refuse

        for name in sys.argv[2:]:
            if child := os.fork():
                os.waitpid(child, 0)
                continue
            refuse(name)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                import zerolink_mp as mp
            queue = mp.get_context("fork").SimpleQueue()
            queue.put(sent := torch.zeros(3))
            queue.get().add_(1)
            (warning,) = map(str, (item.message for item in caught))
            said = "behaves as torch" in warning and (name in warning or name == "memfd_create")
            print(name, said, mp.is_pooled(sent), sent.tolist())
            os._exit(0)
    """
    names = (*ESSENTIAL, "memfd_create")
    output = run_script(program, Path(seccomp.__file__).parent, *names)
    assert output.splitlines() == [f"{name} True False [1.0, 1.0, 1.0]" for name in names]


@pytest.mark.parametrize("refused", ["F_OFD_GETLK", "F_OFD_SETLK", "MADV_DONTFORK"])
def test_an_essential_call_that_is_refused_later_lets_no_block_be_reused_early(fork, refused):
    """As in a program that confines itself after its imports."""

    def confined():
        start_new_family()  # because what the child inherits may never come back
        go, tensors = fork.Event(), [mp.empty(MIB, dtype=torch.uint8).fill_(200)]
        refuse(refused)
        child = start(fork, lambda: os._exit(not go.wait(PATIENCE_S) or values_in(tensors[0]) != [200]))
        tensors.clear()
        churn(3)
        go.set()
        finish(child)

    finish(start(fork, confined))
