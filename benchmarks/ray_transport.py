"""Actor to actor on one node: the zerolink transport against Ray's default and Ray's zero-copy tensors.

    python benchmarks/ray_transport.py [--rounds 5] [--sizes 16 128] [--json FILE]

Each measurement has a Ray cluster of its own, in a network namespace with no way out, and the three ways take turns
within each round. The clock runs in the driver, from the call on the producer to the consumer's answer. The consumer
reads a value from every page and checks it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from isolation import offline_launcher

MIB = 1 << 20
WAYS = ("default", "zero-copy", "zerolink")
TARGETS = {"default": 10, "zero-copy": 3}
WORKLOADS = {
    "send": "a new ordinary tensor, made before the clock starts",
    "send again": "a tensor that the producer keeps and has sent before, such as weights, refilled off the clock",
    "make, send": "torch.full() on the clock too",
    "make in pool, send": "the same, but zerolink's producer does it under mp.use_pool()",
}
WARM_UP_CALLS = 4
MIN_CALLS = 5
FLOATS_IN_A_PAGE = 1024


def start_actors(way: str) -> tuple[Any, Any]:
    import ray
    import torch

    options = {}
    if way == "zerolink":
        import zerolink_mp.ray

        zerolink_mp.ray.register()
        options = {"tensor_transport": "zerolink"}

    @ray.remote(num_cpus=1, enable_tensor_transport=bool(options))
    class Actor:
        def prepare(self, workload: str, count: int, value: float) -> None:
            self.ready = [
                self.ready[0].fill_(value) if workload == "send again" and value else torch.full((count,), value)
            ]

        @ray.method(num_returns=1, **options)
        def give(self, workload: str, count: int, value: float) -> torch.Tensor:
            if workload == "send":
                return self.ready.pop()
            if workload == "send again":
                return self.ready[0]
            if workload == "make in pool, send":
                import zerolink_mp as mp

                with mp.use_pool():
                    return torch.full((count,), value)
            return torch.full((count,), value)

        def take(self, tensor: torch.Tensor, count: int, value: float) -> bool:
            return len(tensor) == count and bool(tensor[::FLOATS_IN_A_PAGE].eq(value).all())

        def fallbacks(self) -> int:
            import zerolink_mp as mp

            return mp.stats().fallbacks

    return Actor.remote(), Actor.remote()


def median_seconds(producer: Any, consumer: Any, workload: str, size_mib: int, seconds: float) -> float:
    import ray

    count, times = size_mib * MIB // 4, []
    while len(times) < WARM_UP_CALLS + MIN_CALLS or sum(times[WARM_UP_CALLS:]) < seconds:
        value = float(len(times))
        if workload.startswith("send"):
            ray.get(producer.prepare.remote(workload, count, value))
        start = time.perf_counter()
        right = ray.get(consumer.take.remote(producer.give.remote(workload, count, value), count, value))
        times.append(time.perf_counter() - start)
        if not right:
            raise SystemExit("A tensor arrived with wrong values.")
    return statistics.median(times[WARM_UP_CALLS:])


def measure(way: str, sizes: list[int], seconds: float) -> dict[str, float]:
    if psutil.net_if_addrs().keys() != {"lo"}:
        raise SystemExit("Ray calls cloud metadata addresses, so it starts only where loopback is the only network.")
    import ray

    store_bytes = max(1024, 8 * max(sizes)) * MIB
    ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False, object_store_memory=store_bytes)
    actors = start_actors(way)
    workloads = list(WORKLOADS)[: None if way == "zerolink" else -1]
    figures = {f"{size} {name}": median_seconds(*actors, name, size, seconds) for size in sizes for name in workloads}
    if way == "zerolink" and any(ray.get([actor.fallbacks.remote() for actor in actors])):
        raise SystemExit("The transport fell back, so these are not the pool's figures.")
    ray.shutdown()
    return figures


def measure_in_fresh_process(launcher: tuple[str, ...], way: str, options: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="zl", dir="/tmp") as scratch:  # short, for Ray's sockets
        result = Path(scratch, "result.json")
        variables = {
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": str(int(way == "zero-copy")),
        }
        command = [*launcher, sys.executable, __file__, "--one", way, "--json", str(result)]
        command += ["--seconds", str(options.seconds), "--sizes", *map(str, options.sizes)]
        ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        if ended.returncode:
            raise SystemExit(f"The measurement of {way} failed:\n{ended.stderr}")
        return json.loads(result.read_text())


def report(rounds: list[dict[str, dict[str, float]]], sizes: list[int]) -> None:
    print("| MiB | Workload | default, ms | zero-copy, ms | zerolink, ms | Against default | Against zero-copy |")
    print("|---|---|---|---|---|---|---|")
    for size in sizes:
        for workload in WORKLOADS:
            names = {way: workload if way == "zerolink" else workload.replace(" in pool", "") for way in WAYS}
            times = {way: [one[way][f"{size} {names[way]}"] for one in rounds] for way in WAYS}
            cells = [f"{statistics.median(times[way]) * 1e3:.1f}" for way in WAYS]
            for way, target in TARGETS.items():
                gains = [theirs / ours for theirs, ours in zip(times[way], times["zerolink"], strict=True)]
                gain = statistics.median(gains)
                verdict = "meets" if gain >= target else "misses"
                cells.append(f"{gain:.1f}x ({min(gains):.1f} to {max(gains):.1f}), {verdict} {target}x")
            print(f"| {size} | {workload} | {' | '.join(cells)} |")
    print(f"\nMedians of {len(rounds)} rounds, with the range of the gain.")
    for workload, meaning in WORKLOADS.items():
        print(f"- {workload}: {meaning}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 128], help="in MiB")
    parser.add_argument("--seconds", type=float, default=1, help="the least time on the clock for each figure")
    parser.add_argument("--json", type=Path, help="also write each round's figures here, in seconds")
    parser.add_argument("--one", choices=WAYS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1 or min(options.sizes) < 1:
        parser.error("--rounds and --sizes must be 1 or more")
    if options.one:
        options.json.write_text(json.dumps(measure(options.one, options.sizes, options.seconds)))
        return
    if (launcher := offline_launcher()) is None:
        raise SystemExit(
            "Cannot make a network namespace for Ray. This needs ip, unshare, and root or user namespaces."
        )
    rounds = []
    for number in range(options.rounds):
        order = WAYS[number % 3 :] + WAYS[: number % 3]
        rounds.append({way: measure_in_fresh_process(launcher, way, options) for way in order})
        print(f"round {number + 1} of {options.rounds} done", file=sys.stderr)
    if options.json:
        options.json.write_text(json.dumps(rounds, indent=1))
    report(rounds, options.sizes)


if __name__ == "__main__":
    main()
