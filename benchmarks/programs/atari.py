"""Collect experience from Atari's Pong in gymnasium's AsyncVectorEnv, with a small policy that sees the screens."""

import argparse
import time

import ale_py
import gymnasium
import torch
from report import report
from torch import nn

ENVIRONMENTS = 8


@torch.inference_mode()
def main(steps, shared_memory):
    torch.manual_seed(0)
    gymnasium.register_envs(ale_py)
    makers = [lambda: gymnasium.make("ALE/Pong-v5")] * ENVIRONMENTS
    environments = gymnasium.vector.AsyncVectorEnv(makers, shared_memory=shared_memory)
    policy = nn.Sequential(
        *(nn.Conv2d(3, 16, 8, stride=4), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 11 * 8, int(environments.single_action_space.n))),
    )
    screens, _ = environments.reset(seed=0)

    start, score, logit_sums = time.perf_counter(), 0.0, []
    for _ in range(steps):
        logits = policy(torch.from_numpy(screens)[:, ::2, ::2].permute(0, 3, 1, 2) / 255)
        actions = torch.multinomial(logits.softmax(1), 1).squeeze(1)
        screens, rewards, *_ = environments.step(actions.numpy())
        score += rewards.sum()
        logit_sums.append(logits.sum().item())
    seconds = time.perf_counter() - start
    environments.close()
    report([score, *logit_sums], work=seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int)
    parser.add_argument("--no-shared-memory", action="store_true", help="send the screens through the pipes")
    arguments = parser.parse_args()
    main(arguments.steps, not arguments.no_shared_memory)
