"""CUDA tensors on a queue that lies in another program's pool."""

import buffers
from buffers import new, values
from support import KIB, PATIENCE_S, kept, mp, wait_until


def send_requests(name):
    mp._memory.start_new_family()
    kept.update(requests=mp.open_queue(name), replies=mp.Queue())
    for number in range(2):
        kept["requests"].put((new(KIB, number), kept["replies"]))
    return mp.stats().fallback_reasons["other_pool"]


def read_reply():
    return values(kept["replies"].get(timeout=PATIENCE_S))


def live_bytes():
    kept.clear()
    return mp.stats(0).live_bytes


def test_a_request_is_answered_and_an_unread_one_comes_back(mode, start_peer, name):
    client = start_peer()
    requests = mp.open_queue(name)
    assert client.call(send_requests, name) >= 2
    storage, replies = requests.get_nowait()
    assert values(storage) == [0]
    buffers.fill(storage, 7)
    replies.put(storage)
    assert client.call(read_reply) == [7]
    del storage, replies, requests
    wait_until(lambda: mp.stats() and client.call(live_bytes) == 0)
