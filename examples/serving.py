"""Four independent programs serve distilgpt2, and get its weights in four ways. Needs `pip install transformers`."""

import argparse
import gc
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection

import numpy
import psutil
import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

MODEL = "distilbert/distilgpt2"
PROMPT = "Four programs can share one copy of a model, because"
PROGRAMS = 4
MIB = 1 << 20


def weights_pss(model):
    """This process's share of the memory behind the weights. A file or a pool counts whole, with its overheads."""
    spans = [(p.data_ptr(), p.data_ptr() + p.nbytes) for p in model.parameters()] if model else []
    total = 0
    for mapping in psutil.Process().memory_maps(grouped=False):
        start, end = (int(address, 16) for address in mapping.addr.split("-"))
        inside = sum(max(0, min(end, last) - max(start, first)) for first, last in spans)
        whole = mapping.path.startswith("/" if inside else "/memfd:zerolink")
        total += mapping.pss if whole else min(mapping.pss, inside)
    return total


def load(way, source, device):
    if way == "zerolink_mp.attach":
        import zerolink_mp as mp

        return mp.attach(source)
    if way == "torch.multiprocessing":
        return source  # It came through the connection.
    return torch.load(source, mmap=way == "memory-mapped file", weights_only=False).to(device)


def serve(connection, device):
    """One of the programs."""
    multiprocessing.current_process().authkey, tokens = connection.recv()  # Torch's sharing needs the key.
    while request := connection.recv():
        model = load(*request, device)
        with torch.inference_mode():
            connection.send(model(torch.tensor([tokens], device=device)).logits.cpu().numpy())
        connection.recv()  # Shares are settled only once every program has run.
        connection.send(weights_pss(model))
        connection.recv()
        del model, request
        gc.collect()
        torch.cuda.empty_cache()
        connection.send(None)


def ask(connections, request):
    for connection in connections:
        connection.send(request)
    return [connection.recv() for connection in connections]


def device_bytes(device):
    """What all processes together use on a GPU."""
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def compare(connections, path, device):
    """Yields each way's name, its memory, its seconds to the first answers, and the programs' logits."""

    def trial(way, source, held_here=None):
        start = time.perf_counter()
        logits = ask(connections, (way, source))
        seconds = time.perf_counter() - start
        nbytes = sum(ask(connections, "measure")) + weights_pss(held_here)
        nbytes = nbytes if device == "cpu" else device_bytes(device) - idle
        ask(connections, "drop")
        return way, nbytes, seconds, logits

    idle = 0
    trial("private copies", path)  # Warms up each program.
    idle = 0 if device == "cpu" else device_bytes(device)
    yield trial("private copies", path)
    yield trial("memory-mapped file", path)

    model = load("private copies", path, device)
    if device != "cpu" or shutil.disk_usage("/dev/shm").free > os.path.getsize(path):
        yield trial("torch.multiprocessing", model.share_memory(), held_here=model)
    else:
        print("torch.multiprocessing: the model does not fit in /dev/shm")

    import zerolink_mp as mp  # Only now, because importing it changes torch's own sharing too.

    with mp.publish(f"distilgpt2 for {os.getpid()}", model) as publication:
        del model
        gc.collect()
        yield trial("zerolink_mp.attach", publication.name)


def main(device):
    connections, programs = [], []
    for _ in range(PROGRAMS):
        near, far = multiprocessing.Pipe()
        command = [sys.executable, __file__, "--device", device, "--serve", str(far.fileno())]
        programs.append(subprocess.Popen(command, pass_fds=[far.fileno()]))
        connections.append(near)
        far.close()

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), GPT2LMHeadModel.from_pretrained(MODEL).eval()
    one_copy = sum(p.nbytes for p in model.parameters())
    for connection in connections:
        connection.send((bytes(multiprocessing.current_process().authkey), tokenizer(PROMPT).input_ids))
    measure = "PSS" if device == "cpu" else "GPU memory"
    print(f"One copy is {one_copy / MIB:.0f} MiB. The weights of {PROGRAMS} programs and of this one ({measure}):")

    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        torch.save(model, file.name)
        del model
        expected = None
        for way, nbytes, seconds, logits in compare(connections, file.name, device):
            expected = logits[0] if expected is None else expected
            difference = numpy.abs(numpy.stack(logits) - expected).max()
            print(
                f"{way:22} {nbytes / MIB:5.0f} MiB  {nbytes / one_copy:.3f}x  first answers in {seconds:.2f} s  "
                f"logits differ by {difference:g}"
            )
    print(f"{PROMPT}[{tokenizer.decode(logits[0][0, -1].argmax())}]")

    for connection, program in zip(connections, programs, strict=True):
        connection.send(None)
        program.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.serve is None:
        main(options.device)
    else:
        serve(Connection(options.serve), options.device)
