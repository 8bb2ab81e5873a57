import pytest
from support import Peer, mp


@pytest.fixture
def job(isolation, fork):
    """A process with a pool of its own, which the test's process has never mapped."""
    with Peer(fork) as child:
        child.call(mp._memory.start_new_family)
        yield child
