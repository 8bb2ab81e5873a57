"""Actors and a learner as separate programs, which learn gymnasium's CartPole. Kill and restart any of them.

    python examples/actor_learner.py learner &
    python examples/actor_learner.py actor &
    python examples/actor_learner.py actor &

The learner publishes its weights on a topic, and each actor reads only the newest. Rollouts come back on a queue. Both
are found by name, and last while any of the programs runs. So a new learner goes on from the last weights.
"""

import argparse
import contextlib
import itertools
import queue

import gymnasium
import torch
from torch.distributions import Categorical

import zerolink_mp as mp

ROLLOUT_STEPS, DISCOUNT, CLIP = 500, 0.98, 0.2


def new_policy() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))


def play(environment: gymnasium.Env, policy: torch.nn.Module) -> dict:
    """Whole episodes, until there are enough steps."""
    states, actions, returns, episodes = [], [], [], 0
    while len(states) < ROLLOUT_STEPS:
        (state, _), is_over, rewards = environment.reset(), False, []
        while not is_over:
            states.append(torch.from_numpy(state))
            actions.append(int(torch.rand(()) < policy(states[-1]).softmax(0)[1]))
            state, reward, has_fallen, is_out_of_time = environment.step(actions[-1])[:4]
            rewards.append(float(reward))
            is_over = has_fallen or is_out_of_time
        returns += reversed(list(itertools.accumulate(reversed(rewards), lambda later, now: now + DISCOUNT * later)))
        episodes += 1
    rollout = {"states": torch.stack(states), "actions": torch.tensor(actions), "returns": torch.tensor(returns)}
    log_odds = Categorical(logits=policy(rollout["states"])).log_prob(rollout["actions"])
    return rollout | {"log_odds": log_odds, "episodes": episodes}


@torch.no_grad()
def act(weights: mp.Topic, rollouts: "mp.Queue") -> None:
    environment, policy, newest = gymnasium.make("CartPole-v1"), new_policy(), weights.subscribe(depth=1)
    version = None
    while True:
        with contextlib.suppress(queue.Empty):
            version, state = newest.get(block=version is None)
            policy.load_state_dict(state, assign=True)  # the actor now computes on the learner's copy
        rollout = play(environment, policy)
        with contextlib.suppress(queue.Full):  # the learner is slow, or gone
            rollouts.put_nowait(rollout)
        print(f"played {rollout['episodes']} episodes with version {version}", flush=True)


def improve(policy: torch.nn.Module, optimiser: torch.optim.Optimizer, batch: list[dict]) -> None:
    """A clipped policy gradient, which allows for rollouts from slightly older weights."""
    states, actions, returns, log_odds = (
        torch.cat([rollout[key] for rollout in batch]) for key in ("states", "actions", "returns", "log_odds")
    )
    advantages = (returns - returns.mean()) / (returns.std() + 1e-6)
    for _ in range(4):
        ratios = (Categorical(logits=policy(states)).log_prob(actions) - log_odds).exp()
        optimiser.zero_grad()
        (-torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()).backward()
        optimiser.step()


def learn(weights: mp.Topic, rollouts: "mp.Queue") -> None:
    policy, first = new_policy(), 0
    with weights.subscribe() as earlier, contextlib.suppress(queue.Empty):
        first, state = earlier.get_nowait()
        policy.load_state_dict(state)
    print(f"starting from version {first}", flush=True)
    optimiser = torch.optim.Adam(policy.parameters(), lr=0.005)
    for version in itertools.count(first):
        # A published tensor is the same memory in every program, so the optimiser must not go on changing it.
        weights.publish((version, {name: tensor.clone() for name, tensor in policy.state_dict().items()}))
        batch = rollouts.get_many(8)
        improve(policy, optimiser, batch)
        score = sum(len(rollout["actions"]) for rollout in batch) / sum(rollout["episodes"] for rollout in batch)
        print(f"version {version} scored {score:.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", choices=("learner", "actor"))
    parser.add_argument("--name", default="cartpole", help="programs with the same name work together")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with contextlib.suppress(KeyboardInterrupt):
        role = learn if arguments.role == "learner" else act
        role(mp.Topic(f"{arguments.name}/weights"), mp.open_queue(f"{arguments.name}/rollouts", maxsize=8))
