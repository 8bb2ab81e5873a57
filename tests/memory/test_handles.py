"""A handle gives the right bytes or a clear error, and only to processes of the same user."""

import os
import pickle
import pickletools
import random
import socket
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import MIB, Peer, dumps, fill, keep, kept, kill, read, script, send_to_self, values_in

import zerolink_mp as mp
from zerolink_mp import _memory
from zerolink_mp._memory import discovery, home

NOBODY = 65534


class Message:
    """A pickled tensor whose handle can be replaced."""

    def __init__(self, tensor):
        # Protocol 3 has no frames, whose lengths would need correcting.
        self.data = bytes(ForkingPickler.dumps(tensor, 3))
        ops = list(pickletools.genops(self.data))
        (index,) = [i for i, (_, argument, _) in enumerate(ops) if isinstance(argument, bytes)]
        (_, self.handle, self.start), (_, _, self.end) = ops[index : index + 2]

    def load_with(self, handle):
        replacement = pickle.BINBYTES + len(handle).to_bytes(4, "little") + handle
        return pickle.loads(self.data[: self.start] + replacement + self.data[self.end :])


def truncations(handle):
    return [handle[:length] for length in range(len(handle))] + [handle + b"\0", handle * 2]


def bit_flips(handle):
    number = int.from_bytes(handle, "little")
    return [(number ^ 1 << bit).to_bytes(len(handle), "little") for bit in range(8 * len(handle))]


def noise(handle):
    rng = random.Random(1)
    return [handle[:cut] + rng.randbytes(len(handle) - cut) for cut in range(len(handle) - 4) for _ in range(10)]


@pytest.mark.parametrize("damage", [truncations, bit_flips, noise])
def test_damaged_handle_raises_and_leaves_the_real_one_valid(damage):
    messages = [Message(torch.full((100,), float(i))) for i in range(8)]
    for handle in damage(messages[3].handle):
        with pytest.raises(mp.HandleError):
            messages[3].load_with(handle)
    assert [values_in(message.load_with(message.handle)) for message in messages] == [[i] for i in range(8)]


@pytest.mark.parametrize("length", [100, MIB])
def test_stale_handle_never_gives_the_blocks_next_tenant(length):
    message = dumps(torch.ones(length))
    pickle.loads(message)
    tenants = [dumps(torch.zeros(length)) for _ in range(4)]
    with pytest.raises(mp.LeaseExpiredError):
        pickle.loads(message)
    assert [values_in(pickle.loads(tenant)) for tenant in tenants] == [[0]] * 4


def test_loading_one_message_twice_does_not_use_up_anothers_ticket():
    tensor = torch.ones(100)
    first, second = dumps(tensor), dumps(tensor)
    del tensor
    for _ in range(3):
        pickle.loads(first)
    tenant = mp.empty(100).zero_()
    assert (values_in(pickle.loads(second)), values_in(tenant)) == ([1], [0])


def test_verify_passes_tensors_that_did_not_change(peer):
    mp.configure(verify=True)
    for tensor in (torch.arange(3.0), torch.arange(float(MIB))[5::3], mp.empty(77).fill_(1)):
        assert peer.call(torch.sum, tensor) == tensor.sum()
        assert torch.equal(send_to_self(tensor.add_(1)), tensor)


@pytest.mark.parametrize("position", [0, 50_000, -1])
@pytest.mark.parametrize("name", ["Queue", "SimpleQueue"])
def test_verify_catches_one_bit_changed_after_put(peer, name, position):
    peer.call(mp.configure, verify=True)
    queue, tensor = getattr(mp, name)(), torch.zeros(100_003, dtype=torch.uint8)
    queue.put(tensor)
    queue.put("next")
    tensor[position] = 1
    with pytest.raises(mp.IntegrityError):
        queue.get()
    assert queue.get() == "next"


def test_without_verify_a_refilled_buffer_arrives_refilled():
    mp.configure(verify=True)
    mp.configure(verify=False)
    queue, tensor = mp.Queue(), torch.zeros(100)
    queue.put(tensor)
    tensor.fill_(1)
    assert values_in(queue.get()) == [1]


def test_unrelated_program_shares_memory_in_both_directions(peer):
    program = """
        import pickle
        from multiprocessing.reduction import ForkingPickler
        import torch
        import zerolink_mp as mp

        theirs = pickle.loads(bytes.fromhex(input())).add_(1)
        own = torch.zeros(100)
        print(ForkingPickler.dumps(own).hex())
        input()
        print(own.unique().tolist(), mp.is_pooled(theirs), mp.stats().live_blocks)
    """
    tensor = torch.zeros(100)
    with script(program) as stranger:
        print(dumps(tensor).hex(), file=stranger.stdin, flush=True)
        peer.call(load_and_keep, bytes.fromhex(stranger.stdout.readline()))
        peer.call(fill, "tensor", 3)
        assert stranger.communicate("\n") == ("[3.0] True 1\n", "")
    assert (values_in(tensor), peer.call(read, "tensor")) == ([1], [3])


def load_and_keep(message):
    keep(tensor=pickle.loads(message))


def dump_from_a_new_family():
    _memory.start_new_family()
    return dumps(torch.ones(100))


def test_handle_of_a_pool_that_is_gone_raises(peer):
    message = peer.call(dump_from_a_new_family)
    kill(peer.process)
    with pytest.raises(mp.HandleError):
        pickle.loads(message)


def test_tensor_of_another_pool_survives_that_family_and_can_be_passed_on(fork, peer):
    with Peer(fork) as stranger, Peer(fork) as sibling:
        peer.call(load_and_keep, stranger.call(dump_from_a_new_family))
        kill(stranger.process)
        sibling.call(load_and_keep, peer.call(dump_kept))
        sibling.call(fill, "tensor", 3)
    assert peer.call(read, "tensor") == [3]


def dump_kept():
    return dumps(kept["tensor"])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
def test_another_users_process_cannot_join(fork, peer):
    message = peer.call(dump_from_a_new_family)
    with Peer(fork) as other_user, Peer(fork) as same_user:
        other_user.call(os.setgid, NOBODY)
        other_user.call(os.setuid, NOBODY)
        with pytest.raises(mp.HandleError):
            other_user.call(load_and_keep, message)
        same_user.call(load_and_keep, message)
        assert same_user.call(read, "tensor") == [1]


@pytest.mark.parametrize(
    "make", [lambda: os.open("/", os.O_RDONLY), lambda: socket.socket().detach()], ids=["folder", "socket"]
)
def test_descriptor_that_is_reused_while_we_look_at_it_is_passed_over(make):
    fd, other = os.dup(home().descriptor()), make()

    def reuse_after_the_first_look(link):
        os.dup2(other, fd)
        return "zerolink" in link

    assert discovery.reopen(f"/proc/self/fd/{fd}", reuse_after_the_first_look) is None
    os.close(fd)
    os.close(other)
