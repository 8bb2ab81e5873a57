"""Train through a DataLoader: with a list and torch's own loader, then with a SharedList and ours."""

import argparse
import itertools
import time

import psutil
import torch

RECORDS = 300_000
CLASSES = 10
BATCH = 64
WORKERS = 2


def annotations():
    for number in range(RECORDS):
        yield {"file": f"images/{number:09}.jpg", "label": number % CLASSES, "box": [number % 97 / 2, number % 89 / 2]}


class Images(torch.utils.data.Dataset):
    """Stands in for decoding files: an image is its class's pattern, shifted as its record says."""

    def __init__(self, records):
        self.records = records
        self.patterns = torch.randn(CLASSES, 3, 96, 96)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return self.patterns[record["label"]].roll(int(sum(record["box"])) % 8, 2), record["label"]


def train(records, device, steps, loader_class):
    """Returns the losses, the seconds per step, and the private memory of a worker at the end."""
    torch.manual_seed(0)
    loader = loader_class(Images(records), BATCH, shuffle=True, num_workers=WORKERS)
    layers = torch.nn.AvgPool2d(8), torch.nn.Flatten(), torch.nn.Linear(3 * 12 * 12, CLASSES)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    batches, losses = iter(loader), []
    next(batches)  # The clock starts once the workers are up.
    start = time.perf_counter()
    for images, labels in itertools.islice(batches, steps):
        loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    seconds = (time.perf_counter() - start) / len(losses)
    workers = [psutil.Process(worker.pid) for worker in torch.multiprocessing.active_children()]
    return losses, seconds, max(worker.memory_full_info().uss for worker in workers)


def report(title, losses, seconds, private_bytes):
    print(
        f"{title:21} {seconds * 1e3:6.1f} ms per step, {private_bytes >> 20:4} MiB private in a worker, "
        f"loss {losses[0]:.3f} -> {losses[-1]:.3f}"
    )


def main(device, steps):
    torch.set_num_threads(1)

    # Torch goes first, because importing zerolink_mp speeds up torch's own loaders too.
    before = train(list(annotations()), device, steps, torch.utils.data.DataLoader)
    report("torch.multiprocessing", *before)

    import zerolink_mp as mp

    after = train(mp.SharedList(annotations()), device, steps, mp.DataLoader)
    report("zerolink_mp", *after)
    difference = (torch.tensor(after[0]) - torch.tensor(before[0])).abs().max().item()
    print(f"Speed-up: {before[1] / after[1]:.2f}x. The losses differ by {difference:g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    if not 1 <= options.steps <= 4000:
        parser.error("--steps must be from 1 to 4000, which is within one epoch")
    main(options.device, options.steps)
