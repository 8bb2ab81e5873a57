"""Queues between unrelated programs: by name, and as items. A cheap program is a fork that starts a new pool."""

import asyncio
import contextlib
import os
import queue
import random
import resource
import signal
import threading
import time
from multiprocessing import connection
from pathlib import Path

import psutil
import pytest
import support
import torch
from support import KIB, MIB, PATIENCE_S, Peer, finish, kept, kill, start, values_in, wait_until

import zerolink_mp as mp
from zerolink_mp._memory import family, registry, start_new_family
from zerolink_mp.queue import Queue

INHERITED = set()


def mapped_pools():
    return {part.path for part in psutil.Process().memory_maps() if "/memfd:zerolink-" in part.path}


@pytest.fixture(autouse=True)
def note_inherited_pools(isolation):
    INHERITED.update(mapped_pools())


def pools_joined():
    return len(mapped_pools() - INHERITED)


def as_program(function, *arguments):
    start_new_family()
    function(*arguments)


def run_program(fork, function, *arguments):
    finish(start(fork, as_program, function, *arguments))


def stands(name):
    return any(row.name == name for row in registry.listing())


def open_and_keep(name, maxsize=0):
    kept["queue"] = mp.open_queue(name, maxsize)


def get_kept():
    return kept["queue"].get(timeout=PATIENCE_S)


def put_kept(item):
    kept["queue"].put(item)


def put_each_kind(name):
    born, requests = mp.empty(KIB).fill_(2), mp.open_queue(name)
    requests.put(torch.full((KIB,), 1.0))
    requests.put({"born": born, "parameter": torch.nn.Parameter(torch.full((3,), 3.0)), "bytes": b"4" * MIB})
    requests.put(torch.full((2,), 5j))
    assert mp.stats().fallbacks == 0


def test_a_client_may_put_and_exit_and_the_server_never_joins_its_pool(fork, name):
    requests = mp.open_queue(name)
    run_program(fork, put_each_kind, name)
    first, second, third = (requests.get_nowait() for _ in range(3))
    assert (values_in(first), values_in(second["born"]), values_in(second["parameter"])) == ([1], [2], [3])
    assert (second["bytes"], third.tolist(), pools_joined()) == (b"4" * MIB, [5j, 5j], 0)


def test_it_lasts_while_any_program_has_it(stranger, name):
    stranger.call(open_and_keep, name)
    stranger.call(put_kept, torch.ones(3))
    first = mp.open_queue(name)
    kill(stranger.process)
    second = mp.open_queue(name)
    first.close()
    assert stands(name) and values_in(second.get_nowait()) == [1]
    second.put("unread")
    del first, second
    assert not stands(name) and mp.open_queue(name).empty()
    mp.empty_cache()  # leaves the stranger's pool


def keep_and_wait(requests):
    requests.put("here")
    support.stay()


def test_a_child_keeps_the_name(quick_ctx, name):
    child = start(quick_ctx, keep_and_wait, requests := mp.open_queue(name))
    assert requests.get(timeout=PATIENCE_S) == "here"
    requests.put("left")
    requests.close()
    assert mp.open_queue(name).get_nowait() == "left"
    kill(child)
    wait_until(lambda: not stands(name))


def test_the_first_maxsize_binds_all(stranger, name):
    requests = mp.open_queue(name, 1)
    stranger.call(open_and_keep, name)
    stranger.call(put_kept, 1)
    with pytest.raises(queue.Full):
        requests.put_nowait(2)
    with pytest.raises(ValueError, match="maxsize=2: it exists with maxsize=1"):
        mp.open_queue(name, 2)
    assert mp.open_queue(name, 1).get_nowait() == 1


class LabelledQueue(Queue):
    def __getstate__(self):
        return super().__getstate__(), "label"


def test_bad_arguments_are_named(name):
    with pytest.raises(TypeError, match="as a str, not bytes"):
        mp.open_queue(b"name")
    with pytest.raises(TypeError, match="maxsize must be a whole number"):
        mp.open_queue(name, 1.5)
    (closed := mp.Queue()).close()
    with pytest.raises(ValueError, match="which is closed"):
        mp.open_queue(name).put(closed)
    with pytest.raises(TypeError, match="a LabelledQueue as an item, because its own state would be lost"):
        mp.open_queue(name).put(LabelledQueue())


def test_with_the_pool_off_it_says_so(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="ZEROLINK_DISABLE"):
        patch.setattr(family, "_installed", False)
        mp.open_queue("name")


@pytest.mark.parametrize("carrier", ["Queue", "SimpleQueue", "Pipe"])
def test_relatives_pass_a_queue_whose_sender_has_gone(fork, carrier):
    here, there = mp.Pipe() if carrier == "Pipe" else [getattr(mp, carrier)()] * 2

    def send():
        (inner := mp.JoinableQueue(5)).put(torch.ones(3))
        there.send(inner) if carrier == "Pipe" else there.put(inner)

    mp.configure(grace=0)
    finish(start(fork, send))
    mp.empty_cache()
    inner = here.recv() if carrier == "Pipe" else here.get()
    assert values_in(inner.get_nowait()) == [1]
    inner.task_done()
    inner.join()
    with pytest.raises(queue.Empty):
        inner.get(timeout=0.01)


def send_a_filled_queue(name):
    inner = mp.Queue(3)
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    for number in range(3):
        inner.put(torch.full((KIB,), number))
    mp.open_queue(name).put(inner)


def test_a_queue_and_its_items_outlast_the_program_that_sent_them(fork, name):
    requests = mp.open_queue(name)
    run_program(fork, send_a_filled_queue, name)
    inner = requests.get_nowait()
    assert inner.full()
    assert [values_in(inner.get_nowait()) for _ in range(3)] == [[0], [1], [2]]


class Meddler:
    """An item that runs `kept["meddle"]` when it is first loaded, which is in the middle of its queue's move."""

    def __reduce__(self):
        return meddle, ()


def meddle():
    kept.pop("meddle", lambda: None)()
    return "first"


def send_with_meddling(name, how):
    kept["queue"], requests = mp.Queue(), mp.open_queue(name)
    for item in Meddler(), "second":
        put_kept(item)
    kept["meddle"] = {
        "put": lambda: put_kept("third"),
        "select": kept["queue"].fileno,
        "send": lambda: requests.put(kept["queue"]),
        "interrupt": lambda: signal.raise_signal(signal.SIGINT),
    }[how]
    with pytest.raises(KeyboardInterrupt) if how == "interrupt" else contextlib.nullcontext():
        requests.put(kept["queue"])
    if how == "interrupt":
        requests.put(kept["queue"])
    put_kept("last")


@pytest.mark.parametrize("how", ["put", "select", "send", "interrupt"])
def test_a_queue_that_is_used_while_it_moves_keeps_its_items_in_order(stranger, name, how):
    requests = mp.open_queue(name)
    stranger.call(send_with_meddling, name, how)
    expected = ["first", "second", *["third"] * (how == "put"), "last"]
    assert requests.get_many(2)[0].get_many(10) == expected
    mp.empty_cache()  # leaves the stranger's pool


def send_while_a_thread_waits(name):
    replies = mp.Queue()
    (waiter := threading.Thread(target=lambda: kept.update(reply=replies.get()))).start()
    support.wait_until_asleep(waiter.native_id)
    mp.open_queue(name).put(replies)
    waiter.join()
    assert kept["reply"] == "reply"


def test_a_thread_that_already_waits_on_a_sent_queue_gets_the_reply(fork, name):
    requests = mp.open_queue(name)
    program = start(fork, as_program, send_while_a_thread_waits, name)
    requests.get(timeout=PATIENCE_S).put("reply")
    finish(program)
    mp.empty_cache()  # leaves the program's pool


def request(name, how):
    """Only in the first way can the queue for the reply move to the server's pool."""
    kept["queue"] = replies = mp.open_queue(f"{name} {os.getpid()}") if how == "named" else mp.Queue()
    if how == "selected":
        replies.fileno()
    mp.open_queue(name).put((torch.full((KIB,), os.getpid()), replies))


def wait_for_reply(how):
    if how == "selected":
        assert connection.wait([kept["queue"]], PATIENCE_S)
    return asyncio.run(asyncio.wait_for(kept["queue"].get_async(), PATIENCE_S)).tolist()


WAYS = ["moved", "selected", "named"]


@pytest.mark.parametrize("how", WAYS)
def test_a_reply_wakes_its_client_and_one_to_a_dead_client_does_no_harm(stranger, name, how):
    requests = mp.open_queue(name)
    stranger.call(request, name, how)
    stranger._connection.send((wait_for_reply, (how,), {}))
    support.wait_until_asleep(stranger.process.pid)
    requests.get_nowait()[1].put(torch.arange(2))
    assert support.receive(stranger._connection) == (True, [0, 1])
    assert pools_joined() == (how != "moved")

    stranger.call(request, name, how)
    kill(stranger.process)
    mp.empty_cache()  # leaves the stranger's pool
    tensor, replies = requests.get_nowait()
    replies.put(tensor)
    assert values_in(replies.get_nowait()) == [stranger.process.pid]


def test_a_named_queue_in_a_message_gets_its_name_back(name):
    carrier = mp.Queue()
    carrier.put(mp.open_queue(name))
    assert not stands(name)
    arrived = carrier.get()
    mp.open_queue(name).put(1)
    assert arrived.get_nowait() == 1


def test_a_server_that_is_out_of_descriptors_is_told_why_and_can_go_on(stranger, name):
    requests, limits = mp.open_queue(name), resource.getrlimit(resource.RLIMIT_NOFILE)
    for _ in range(2):
        stranger.call(request, name, "selected")
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot receive a queue .* raise ulimit -n"):
            requests.get_nowait()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    requests.get_nowait()[1].put("reply")
    assert stranger.call(get_kept) == "reply"
    mp.empty_cache()  # leaves the stranger's pool


def send_a_bounded_named_queue(name):
    mp.open_queue(name).put(mp.open_queue(f"{name} replies", 2))


def test_a_named_queue_that_has_ended_comes_back_with_its_bound(fork, name):
    requests = mp.open_queue(name)
    run_program(fork, send_a_bounded_named_queue, name)
    (replies := requests.get_nowait()).put("late")
    assert mp.open_queue(f"{name} replies", 2).get_nowait() == "late" and replies.empty()


def request_beside_much_memory(name):
    kept["large"] = mp.empty(32 * MIB, dtype=torch.uint8).fill_(1)
    request(name, "selected")


def bytes_in_pools_joined():
    links = {os.path.realpath(path).removesuffix(" (deleted)"): path for path in Path("/proc/self/fd").iterdir()}
    return sum(links[pool].stat().st_blocks * 512 for pool in mapped_pools() - INHERITED)


@pytest.mark.parametrize("keeps_reply_queue", [False, True])
def test_an_idle_server_does_not_keep_the_memory_of_a_client_that_has_ended(stranger, name, keeps_reply_queue):
    requests = mp.open_queue(name)
    stranger.call(request_beside_much_memory, name)
    (replies := requests.get_nowait()[1]).put(torch.arange(3))
    assert bytes_in_pools_joined() > 32 * MIB
    kill(stranger.process)
    if not keeps_reply_queue:
        del replies

    def is_given_back():
        with pytest.raises(queue.Empty):
            requests.get(timeout=0.05)
        return bytes_in_pools_joined() < 8 * MIB

    wait_until(is_given_back)
    assert pools_joined() == keeps_reply_queue
    if keeps_reply_queue:
        assert replies.get_nowait().tolist() == [0, 1, 2]
        del replies
        mp.empty_cache()  # leaves the stranger's pool


def serve(name):
    requests = mp.open_queue(name)
    while (item := requests.get()) is not None:
        tensor, replies = item
        replies.put(tensor + 1)
        del item, tensor, replies


def client(name, how, dies):
    request(name, how)
    if dies:
        os._exit(0)
    assert values_in(get_kept()) == [os.getpid() + 1]


def footprint(process):
    process = psutil.Process(process.pid)
    return process.num_fds(), len(process.memory_maps(grouped=False)), process.memory_info().rss


@pytest.mark.parametrize("clients", [42, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.long
def test_a_server_does_not_grow_as_clients_come_and_go(fork, name, clients):
    def come_and_go(count):
        for number in range(count):
            run_program(fork, client, name, WAYS[number % 3], number % 4 == 0)
        run_program(fork, client, name, "named", False)
        return *footprint(server), mp.stats().resident_bytes

    with Peer(fork) as keeper:
        keeper.call(open_and_keep, name)
        server = start(fork, serve, name)
        before, after = come_and_go(12), come_and_go(clients)
        print(f"descriptors, mappings, resident bytes and the pool's: {before} -> {after}")
        keeper.call(put_kept, None)
        finish(server)
    # The last clients' pools may still be mapped.
    slack = 6, 40, 12 * MIB, 2 * MIB
    assert all(late <= early + most for early, late, most in zip(before, after, slack, strict=True)), (before, after)


@pytest.mark.parametrize("clients", [70, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.long
def test_a_server_holds_the_requests_of_many_clients_at_once(fork, name, clients):
    with Peer(fork) as keeper:
        keeper.call(open_and_keep, name)
        programs = [start(fork, as_program, client, name, "selected", False) for _ in range(clients)]
        requests = mp.open_queue(name)
        held = [requests.get(timeout=PATIENCE_S) for _ in programs]
        assert pools_joined() == clients
        answers = [tensor + 1 for tensor, _ in held]
        for answer, (_, replies) in zip(answers, held, strict=True):
            replies.put(answer)
        finish(*programs)
    del held, answer, replies, _
    mp.empty_cache()
    assert pools_joined() < 32, "the answers that the server keeps must not keep the pool of every client"
    assert sorted(values_in(answer) for answer in answers) == sorted([program.pid + 1] for program in programs)
    del answers
    mp.empty_cache()
    assert pools_joined() == 0


def ask_for_good(name, how):
    while True:
        client(name, how, False)


def test_a_storm_of_kills_leaves_the_server_answering_and_nothing_held(fork, name):
    requests = mp.open_queue(name)
    server = start(fork, as_program, serve, name)
    for number in range(int(os.environ.get("ZEROLINK_TEST_KILLS", 12))):
        clients = [start(fork, as_program, ask_for_good, name, how) for how in random.sample(WAYS, 2)]
        time.sleep(random.uniform(0.01, 0.06))
        kill(*clients)
        if number % 4 == 0:
            kill(server)
            server = start(fork, as_program, serve, name)
    run_program(fork, client, name, "moved", False)
    requests.put(None)
    finish(server)
    support.wait_for_live_bytes(0)
