"""The learner and two actors of examples/actor_learner.py, until the learner has trained on a number of steps."""

import argparse
import contextlib
import os
import time
import types

import counterparts
import torch
from report import report

ACTORS, MOST_WAITING = 2, 8


class EnoughError(Exception):
    """Ends the example's learner, which would go on for ever."""


class Counted:
    """The learner's end of the queue of rollouts. Its clock starts when the learner first asks for some."""

    def __init__(self, rollouts, steps):
        self.rollouts, self.steps_left, self.start = rollouts, steps, None

    def get_many(self, most):
        self.start = self.start or time.perf_counter()
        if self.steps_left <= 0:
            raise EnoughError
        batch = self.rollouts.get_many(most)
        self.steps_left -= sum(len(rollout["actions"]) for rollout in batch)
        return batch


def act(example, weights, rollouts, seed):
    torch.manual_seed(seed)
    example.act(weights, rollouts)


def main(steps, stock):
    torch.manual_seed(0)
    if stock:
        example = counterparts.load_example("actor_learner", types.SimpleNamespace(Topic=counterparts.SharedWeights))
        weights, rollouts = counterparts.SharedWeights(example.new_policy()), counterparts.Queue(MOST_WAITING)
    else:
        example, name = counterparts.load_example("actor_learner"), f"cartpole-{os.getpid()}"
        weights, rollouts = example.mp.Topic(f"{name}/weights"), example.mp.open_queue(name, maxsize=MOST_WAITING)
    actors = [counterparts.fork(act, example, weights, rollouts, 1 + number) for number in range(ACTORS)]

    counted = Counted(rollouts, steps)
    try:
        with contextlib.suppress(EnoughError):
            example.learn(weights, counted)
        seconds = time.perf_counter() - counted.start
    finally:
        for actor in actors:
            actor.kill()
            actor.join()
    # Which weights an actor plays with depends on timing, so no two runs have the same result.
    report(None, work=seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int)
    parser.add_argument("--stock", action="store_true", help="use torch's queue, and weights in shared memory")
    arguments = parser.parse_args()
    main(arguments.steps, arguments.stock)
