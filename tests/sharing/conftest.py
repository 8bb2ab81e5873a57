import uuid

import pytest


@pytest.fixture
def name():
    """Names are common to all of a user's processes, and other runs of the tests may be among those."""
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def stranger(peer):
    """A peer with a pool of its own, which the test's process has never joined."""
    from zerolink_mp._memory import start_new_family

    peer.call(start_new_family)
    return peer
