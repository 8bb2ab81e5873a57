"""Hogwild: several processes train one shared model, with no locks."""

import argparse
import time

import psutil
import torch

WORKERS = 2
FEATURES, CLASSES = 64, 10


def examples(count, device):
    """Points, each labelled by one fixed linear rule."""
    rule = torch.randn(FEATURES, CLASSES, generator=torch.Generator().manual_seed(0))
    points = torch.randn(count, FEATURES)
    return points.to(device), (points @ rule).argmax(1).to(device)


def work(rank, model, device, steps):
    torch.set_num_threads(1)
    torch.manual_seed(rank + 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        points, labels = examples(64, device)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
    if device != "cpu":
        torch.cuda.synchronize(device)


@torch.no_grad()
def accuracy(model, device):
    points, labels = examples(2000, device)
    return model(points).argmax(1).eq(labels).float().mean().item()


def run(mp, device, steps):
    """The code is the same for both modules. This process never trains: what it learns, the workers wrote."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, 256), torch.nn.ReLU(), torch.nn.Linear(256, CLASSES)
    model = torch.nn.Sequential(*layers).to(device)
    torch.optim.SGD(model.parameters())  # The first optimizer imports much of torch, which a forked worker inherits.
    untrained, descriptors = accuracy(model, device), psutil.Process().num_fds()
    model.share_memory()
    descriptors = psutil.Process().num_fds() - descriptors

    start = time.perf_counter()
    mp.start_processes(work, (model, device, steps), WORKERS, start_method="fork" if device == "cpu" else "spawn")
    seconds = time.perf_counter() - start
    print(
        f"{mp.__name__:21} {seconds:5.2f} s, {descriptors} descriptors for the weights, "
        f"accuracy {untrained:.2f} -> {accuracy(model, device):.2f}"
    )
    return seconds


def main(device, steps):
    torch.set_num_threads(1)
    # Torch goes first, because importing zerolink_mp changes share_memory() too.
    before = run(torch.multiprocessing, device, steps)

    import zerolink_mp as mp

    after = run(mp, device, steps)
    print(f"Speed-up: {before / after:.2f}x. Expect about 1: nothing is sent while the workers train.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    main(options.device, options.steps)
