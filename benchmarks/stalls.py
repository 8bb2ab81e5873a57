"""How long a process of low priority holds up a queue that it has nothing to do with, while every core is busy.

    python benchmarks/stalls.py [MODULE]

One process at nice 19 either passes tensors through a queue of its own, or polls an empty one. Another passes a tensor
through a second queue every millisecond, and notes how long that takes.
"""

import contextlib
import importlib
import os
import queue
import statistics
import sys
import time
from typing import Any

import torch

ROUNDS, ROUND_SECONDS = 5, 4


def spin() -> None:
    while True:
        pass


def send(mp: Any) -> None:
    os.nice(19)
    own = mp.Queue()
    while True:
        own.put(torch.ones(100))
        own.get()


def poll(mp: Any) -> None:
    os.nice(19)
    own = mp.Queue()
    while True:
        with contextlib.suppress(queue.Empty):
            own.get_nowait()


def longest_transfer_ms(own: Any) -> float:
    longest, end = 0.0, time.monotonic() + ROUND_SECONDS
    while (start := time.monotonic()) < end:
        own.put(torch.ones(100))
        own.get()
        longest = max(longest, time.monotonic() - start)
        time.sleep(0.001)
    return 1000 * longest


def main() -> None:
    mp = importlib.import_module(sys.argv[1] if len(sys.argv) > 1 else "zerolink_mp")
    torch.set_num_threads(1)
    fork = mp.get_context("fork")
    for neighbour in (send, poll):
        processes = [fork.Process(target=spin, daemon=True) for _ in os.sched_getaffinity(0)]
        processes.append(fork.Process(target=neighbour, args=(mp,), daemon=True))
        for process in processes:
            process.start()
        own = fork.Queue()
        longest = [longest_transfer_ms(own) for _ in range(ROUNDS)]
        for process in processes:
            process.kill()
            process.join()
        print(f"beside {neighbour.__name__}: the longest transfer in a round took {statistics.median(longest):.1f} ms")


if __name__ == "__main__":
    main()
