"""Queues between unrelated programs: by name, and as items. A cheap program is a fork that starts a new pool."""

import asyncio
import os
import queue
import random
import threading
import time
from multiprocessing import connection

import psutil
import pytest
import support
import torch
from support import KIB, MIB, PATIENCE_S, Peer, finish, kept, kill, run_script, start, values_in, wait_until

import zerolink_mp as mp
from zerolink_mp._memory import registry, start_new_family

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


def test_a_real_program_is_answered_on_the_queue_that_it_sent(name):
    requests = mp.open_queue(name)
    source = """
        import sys, torch, zerolink_mp as mp
        mp.open_queue(sys.argv[1]).put((torch.arange(3), replies := mp.Queue()))
        print(replies.get().tolist())
    """
    with support.script(source, name) as client:
        tensor, replies = requests.get(timeout=PATIENCE_S)
        replies.put(tensor * 2)
        assert client.communicate(timeout=PATIENCE_S) == ("[0, 2, 4]\n", "")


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


def test_bad_arguments_are_named(name):
    with pytest.raises(TypeError, match="as a str, not bytes"):
        mp.open_queue(b"name")
    with pytest.raises(TypeError, match="maxsize must be a whole number"):
        mp.open_queue(name, 1.5)
    (closed := mp.Queue()).close()
    with pytest.raises(ValueError, match="which is closed"):
        mp.open_queue(name).put(closed)


def test_with_the_pool_off_it_says_so():
    source = """
        import pytest, zerolink_mp as mp
        pytest.raises(RuntimeError, mp.open_queue, "name").match("ZEROLINK_DISABLE")
    """
    run_script(source, env={"ZEROLINK_DISABLE": "1"})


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
    for number in range(3):
        inner.put(torch.full((KIB,), number))
    mp.open_queue(name).put(inner)


def test_a_queue_and_its_items_outlast_the_program_that_sent_them(fork, name):
    requests = mp.open_queue(name)
    run_program(fork, send_a_filled_queue, name)
    inner = requests.get_nowait()
    assert inner.full()
    assert [values_in(inner.get_nowait()) for _ in range(3)] == [[0], [1], [2]]


def request(name, how):
    """Only in the first way can the queue for the reply move to the server's pool."""
    kept["queue"] = replies = mp.open_queue(f"{name} {os.getpid()}") if how == "named" else mp.Queue()
    if how == "selected":
        replies.fileno()
    if how == "threads":
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    mp.open_queue(name).put((torch.full((KIB,), os.getpid()), replies))


def wait_for_reply(how):
    if how == "selected":
        assert connection.wait([kept["queue"]], PATIENCE_S)
    return asyncio.run(asyncio.wait_for(kept["queue"].get_async(), PATIENCE_S)).tolist()


WAYS = ["moved", "selected", "threads", "named"]
STORM_WAYS = ["moved", "selected", "named"]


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


@pytest.mark.parametrize("clients", [100, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_server_does_not_grow_as_clients_come_and_go(fork, name, clients):
    def come_and_go(count):
        for number in range(count):
            run_program(fork, client, name, WAYS[number % 4], number % 3 == 0)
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
def test_a_server_holds_the_requests_of_many_clients_at_once(fork, name, clients):
    with Peer(fork) as keeper:
        keeper.call(open_and_keep, name)
        programs = [start(fork, as_program, client, name, "selected", False) for _ in range(clients)]
        requests = mp.open_queue(name)
        held = [requests.get(timeout=PATIENCE_S) for _ in programs]
        assert pools_joined() == clients
        for tensor, replies in held:
            replies.put(tensor + 1)
        finish(*programs)
    del held, tensor, replies
    mp.empty_cache()
    assert pools_joined() == 0


def ask_for_good(name, how):
    while True:
        client(name, how, False)


def test_a_storm_of_kills_leaves_the_server_answering_and_nothing_held(fork, name):
    requests = mp.open_queue(name)
    server = start(fork, as_program, serve, name)
    for number in range(int(os.environ.get("ZEROLINK_TEST_KILLS", 12))):
        clients = [start(fork, as_program, ask_for_good, name, how) for how in random.sample(STORM_WAYS, 2)]
        time.sleep(random.uniform(0.01, 0.06))
        kill(*clients)
        if number % 4 == 0:
            kill(server)
            server = start(fork, as_program, serve, name)
    run_program(fork, client, name, "moved", False)
    requests.put(None)
    finish(server)
    support.wait_for_live_bytes(0)
