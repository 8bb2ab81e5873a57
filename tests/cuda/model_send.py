"""What sending a model of 530 MiB and 438 tensors costs, here and under torch.multiprocessing. It prints JSON.

    python tests/cuda/model_send.py

It runs on hardware, and over the stand-ins. There it also counts the host's waits, and leaves out of the host's time
the copying that the stand-in does on the GPU's behalf. Each measurement is a process of its own.
"""

import argparse
import contextlib
import gc
import json
import os
import statistics
import subprocess
import sys
import time

MIB = 1 << 20
ON_STANDINS = "CUDA_STANDIN_DIR" in os.environ
WAYS = ("torch", "sync", "vmm")


def make_model(torch):
    """The shapes of a transformer with 36 layers. Each tensor starts with its own number."""
    width, inner, words = 512, 2304, 31_000
    layer = [(3 * width, width), (3 * width,), (width, width), (width,), (inner, width), (inner,), (width, inner)]
    layer += [(width,)] * 5
    shapes = [[(words, width), (words // 400, width), (width,), (width,), (width, width), (width,)]] + [layer] * 36
    model = torch.nn.ModuleList(
        torch.nn.ParameterList(torch.empty(shape, device="cuda") for shape in part) for part in shapes
    )
    for number, parameter in enumerate(model.parameters()):
        parameter.detach().view(-1)[:1].copy_(torch.tensor([float(number)]))
    return model


def numbers_in(model):
    return [int(parameter.detach().view(-1)[0].item()) for parameter in model.parameters()]


def measure(way):
    os.environ.setdefault("CUDA_STANDIN_MEMORY_BYTES", str(2048 * MIB))
    import torch

    if way == "torch":
        import torch.multiprocessing as mp
    else:
        os.environ["ZEROLINK_CUDA"] = way
        import zerolink_mp as mp
    from multiprocessing.reduction import ForkingPickler

    if ON_STANDINS:
        import standins

    def used_bytes():
        free, total = torch.cuda.mem_get_info()
        return total - free

    def timed_empty_cache(original=torch.cuda.empty_cache):
        started = time.thread_time()
        original()
        emptying.append(time.thread_time() - started)

    emptying, torch.cuda.empty_cache = [], timed_empty_cache

    def send(item):
        gc.collect()  # or a full collection could fall into one way's time and not into another's
        calls, copying = (standins.calls(), standins.copying_seconds()) if ON_STANDINS else (None, 0)
        started, cpu = time.perf_counter(), time.thread_time()
        # Held, the stand-in copies only when the host waits, and does not empty the CPU's caches between two calls.
        with standins.held() if ON_STANDINS and way == "sync" else contextlib.nullcontext():
            ForkingPickler.dumps(item)
        cpu, wall = time.thread_time() - cpu, time.perf_counter() - started
        copying = standins.copying_seconds() - copying if ON_STANDINS else 0
        figures = {"cpu_us_a_tensor": (cpu - copying) / 438e-6, "wall_us_a_tensor": (wall - copying) / 438e-6}
        if ON_STANDINS:
            calls = standins.calls() - calls
            figures["host_waits"] = sum(count for name, count in calls.items() if name.endswith("Synchronize"))
            figures["cuda_frees"] = calls["cudaFree"]
        return figures

    # The first tensor pays for the context and for each library's start.
    torch.cuda.synchronize()
    ForkingPickler.dumps(torch.empty(1, device="cuda"))
    before = used_bytes() - (0 if way == "torch" else mp.stats("cuda").resident_bytes)
    model = make_model(torch)
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    torch.cuda.synchronize()
    figures = send(model)
    time.sleep(0.1)
    figures["used_over_model"] = (used_bytes() - before) / model_bytes
    figures |= {f"again_{name}": value for name, value in send(model).items() if name != "cuda_frees"}
    figures["of_cpu_us_in_empty_cache"] = sum(emptying) / 438e-6
    figures["model_mib"], figures["fallbacks"] = model_bytes / MIB, 0 if way == "torch" else mp.stats().fallbacks
    if numbers_in(model) != list(range(438)):
        sys.exit("the model has changed")
    print(json.dumps(figures), flush=True)
    os._exit(0)  # torch would warn of each tensor that no process has received


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--one", choices=WAYS, help="measure only this way, once, in this process")
    parser.add_argument("--rounds", type=int, default=1, help="how many measurements to take the median of")
    options = parser.parse_args()
    if options.one:
        measure(options.one)
    for way in WAYS:
        command = [sys.executable, __file__, "--one", way]
        rounds = [json.loads(subprocess.check_output(command, timeout=100)) for _ in range(options.rounds)]
        medians = {name: round(statistics.median(each[name] for each in rounds), 2) for name in rounds[0]}
        print(json.dumps({"way": way, "on_standins": ON_STANDINS, **medians}), flush=True)


if __name__ == "__main__":
    main()
