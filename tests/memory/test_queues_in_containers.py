"""A named queue between containers, which share a folder and cannot see each other's processes."""

import pytest
import support
from channels.test_named_queues import WAYS, get_kept, open_and_keep, request, wait_for_reply

from .test_containers import container, pytestmark, shared  # noqa: F401


def answer():
    tensor, replies = get_kept()
    replies.put(tensor[:2] + 1)


@pytest.mark.parametrize("how", WAYS)
def test_a_reply_wakes_its_client_and_a_request_outlasts_it(container, name, how):  # noqa: F811
    server, client = container(), container()
    server.call(open_and_keep, name)
    client.call(request, name, how)
    client._connection.send((wait_for_reply, (how,), {}))
    support.wait_until_asleep(client.process.pid)
    server.call(answer)
    assert support.receive(client._connection) == (True, [2, 2])
    client.call(request, name, how)
    support.kill(client.process)
    server.call(answer)
