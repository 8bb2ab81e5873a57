"""Random sequences of operations, checked against a model of who holds what and against the invariant checker."""

import collections
import itertools
import pickle

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from support import MIB, Peer, dumps, give, keep, kept, kill, values_in

import zerolink_mp as mp
from zerolink_mp import _memory

NEAR_POWERS_OF_TWO = st.builds(lambda bits, step: (1 << bits) + step, st.integers(1, 22), st.integers(-1, 1))
SIZES = st.integers(1, 5000) | NEAR_POWERS_OF_TWO | st.integers(1, 3 * MIB)
PICKS = st.integers(0, 1000)


def peer_drop(name):
    del kept[name]


def peer_values():
    return {name: values_in(tensor) for name, tensor in kept.items()}


class Family(RuleBasedStateMachine):
    """Each block has a number, and every byte of it holds that number."""

    def __init__(self):
        super().__init__()
        self.peer = Peer(mp.get_context("fork"))
        self.queue = mp.Queue()
        self.numbers = itertools.count(1)
        self.held, self.in_pipe, self.in_queue, self.at_peer, self.spent = [], [], collections.deque(), set(), []

    def pick(self, index):
        return self.held[index % len(self.held)]

    def alive(self):
        return {number for number, _ in self.held + self.in_pipe} | set(self.in_queue) | self.at_peer

    @rule(size=SIZES, born_in_pool=st.booleans())
    def allocate(self, size, born_in_pool):
        number = next(self.numbers)
        tensor = (mp.empty if born_in_pool else torch.empty)(size, dtype=torch.uint8).fill_(number)
        self.held.append((number, mp.share(tensor)))

    @precondition(lambda self: self.held)
    @rule(index=PICKS)
    def drop(self, index):
        del self.held[index % len(self.held)]

    @precondition(lambda self: self.held)
    @rule(index=PICKS, channel=st.sampled_from(["pipe", "queue", "peer"]), let_go=st.booleans())
    def send(self, index, channel, let_go):
        number, tensor = self.pick(index)
        if channel == "pipe":
            self.in_pipe.append((number, dumps(tensor)))
        elif channel == "queue":
            self.queue.put(tensor)
            self.in_queue.append(number)
        else:
            self.peer.call(keep, **{str(number): tensor})
            self.at_peer.add(number)
        if let_go:
            self.drop(index)

    @precondition(lambda self: self.in_pipe)
    @rule(index=PICKS)
    def load(self, index):
        number, message = self.in_pipe.pop(index % len(self.in_pipe))
        self.held.append((number, pickle.loads(message)))
        self.spent.append((number, message))

    @precondition(lambda self: self.spent)
    @rule(index=PICKS)
    def load_again(self, index):
        number, message = self.spent[index % len(self.spent)]
        if number in self.alive():
            self.held.append((number, pickle.loads(message)))
        else:
            with pytest.raises(mp.LeaseExpiredError):
                pickle.loads(message)

    @precondition(lambda self: self.in_queue)
    @rule()
    def get(self):
        self.held.append((self.in_queue.popleft(), self.queue.get_nowait()))

    @precondition(lambda self: self.in_queue)
    @rule()
    def drop_queue(self):
        self.queue = mp.Queue()
        self.in_queue.clear()

    @precondition(lambda self: self.at_peer)
    @rule(index=PICKS, take_back=st.booleans())
    def peer_lets_go(self, index, take_back):
        number = sorted(self.at_peer)[index % len(self.at_peer)]
        if take_back:
            self.held.append((number, self.peer.call(give, str(number))))
        self.peer.call(peer_drop, str(number))
        self.at_peer.remove(number)

    @rule()
    def empty_cache(self):
        mp.empty_cache()

    @invariant()
    def everyone_sees_the_right_bytes(self):
        assert [values_in(tensor) for _, tensor in self.held] == [[number] for number, _ in self.held]
        assert self.peer.call(peer_values) == {str(number): [number] for number in self.at_peer}

    @invariant()
    def exactly_the_referenced_blocks_are_live(self):
        # A message in the queue may take a block of its own.
        assert 0 <= mp.stats().live_blocks - len(self.alive()) <= len(self.in_queue)
        assert len({tensor.data_ptr() for _, tensor in self.held}) == len({number for number, _ in self.held})
        _memory.check()

    def teardown(self):
        with self.peer:
            kill(self.peer.process)
        for _, message in self.in_pipe:
            pickle.loads(message)
        self.held.clear()
        self.queue = None
        assert mp.stats().live_blocks == 0


@pytest.mark.parametrize("examples", [25, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.long
def test_any_sequence_of_operations_keeps_the_invariants(examples):
    options = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(Family, settings=settings(max_examples=examples, stateful_step_count=60, **options))
