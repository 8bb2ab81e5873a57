"""A model and its client, for two containers that share ZEROLINK_DIR. docs/containers.md says how to run them.

    python program.py model
    python program.py client

Either may be killed and started again.
"""

import itertools
import queue
import signal
import sys
import time

import torch

import zerolink_mp as mp


def model() -> None:
    requests, replies = mp.open_queue("requests", maxsize=8), mp.open_queue("replies")
    mp.publish("weights", weights := torch.randn(256, 256))
    while True:
        batch = requests.get()
        replies.put((batch, batch @ weights))


def client() -> None:
    requests, replies = mp.open_queue("requests", maxsize=8), mp.open_queue("replies")
    for number in itertools.count():
        try:
            requests.put(torch.randn(1024, 256), timeout=1)
            batch, answer = replies.get(timeout=1)
            weights = mp.attach("weights")
        except (queue.Full, queue.Empty, KeyError):
            print("waiting for the model", flush=True)
            continue
        verdict = "matches" if torch.allclose(answer, batch @ weights, atol=1e-3) else "does not match"
        print(f"answer {number} {verdict} the published weights", flush=True)
        time.sleep(0.2)


if __name__ == "__main__":
    # A container's first process ignores SIGTERM unless it has a handler. An orderly exit also removes its files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    {"model": model, "client": client}[sys.argv[1]]()
