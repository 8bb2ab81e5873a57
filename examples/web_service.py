"""FastAPI front ends that batch requests for a separate model program. Needs `pip install fastapi uvicorn`.

    python web_service.py model
    python web_service.py front --port 8000
    curl 127.0.0.1:8000/predict --json '[1, 2, 3, 4, 5, 6, 7, 8]'

With no role, it starts a model and two front ends, and kills and restarts each kind of program under load.
"""

import argparse
import asyncio
import collections
import contextlib
import http.client
import itertools
import json
import math
import os
import random
import socket
import subprocess
import sys
import threading
import time

import torch

import zerolink_mp as mp

FEATURES = 8
MOST_BATCHED = 64
RESEND_SECONDS = 1.0


def make_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, 256), torch.nn.Tanh(), torch.nn.Linear(256, 4)
    return torch.nn.Sequential(*layers).requires_grad_(False)


def answer_batches(model, requests):
    while True:
        # One pass of the model serves whatever all the front ends have sent by now.
        numbers, inputs, reply_queues = zip(*requests.get_many(16), strict=True)
        outputs = model(torch.cat(inputs)).split([len(batch) for batch in inputs])
        for number, output, replies in zip(numbers, outputs, reply_queues, strict=True):
            replies.put((number, output))


async def ask_model(requests, replies, number, inputs):
    """A model that is killed loses the batches that it had taken. So ask again, and pass over any second answer."""
    while True:
        await requests.put_async((number, inputs, replies))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RESEND_SECONDS):
                while True:
                    answered, outputs = await replies.get_async()
                    if answered == number:
                        return outputs


async def send_batches(requests, replies, waiting):
    """The requests that come in while the model works on one batch make up the next."""
    for number in itertools.count():
        batch = [await waiting.get()]
        while len(batch) < MOST_BATCHED and not waiting.empty():
            batch.append(waiting.get_nowait())
        rows, futures = zip(*batch, strict=True)
        outputs = await ask_model(requests, replies, number, torch.tensor(rows))
        for future, output in zip(futures, outputs.tolist(), strict=True):
            if not future.cancelled():
                future.set_result({"output": output, "batch": len(batch)})


def make_app(requests, replies):
    import fastapi

    waiting = asyncio.Queue()

    @contextlib.asynccontextmanager
    async def lifespan(app):
        sender = asyncio.create_task(send_batches(requests, replies, waiting))
        yield
        sender.cancel()

    app = fastapi.FastAPI(lifespan=lifespan)

    @app.post("/predict")
    async def predict(row: list[float]):
        if len(row) != FEATURES or not all(abs(value) <= 1e6 for value in row):
            raise fastapi.HTTPException(422, f"send a list of {FEATURES} numbers between -1e6 and 1e6")
        waiting.put_nowait((row, future := asyncio.get_running_loop().create_future()))
        return await future

    return app


def run_model(name):
    answer_batches(make_model(), mp.open_queue(name))


def run_front(name, port):
    import uvicorn

    app = make_app(requests=mp.open_queue(name), replies=mp.Queue())
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


class Load:
    """Threads that send requests to each front end and check each answer."""

    def __init__(self, ports):
        self.rows = [[random.uniform(-1, 1) for _ in range(FEATURES)] for _ in range(1000)]
        self.expected = make_model()(torch.tensor(self.rows)).tolist()
        self.answers, self.failures = collections.Counter(), collections.Counter()
        self.wrong = self.largest_batch = 0
        self.lock = threading.Lock()
        for port in ports * 4:
            threading.Thread(target=self.send, args=(port,), daemon=True).start()

    def send(self, port):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        while True:
            time.sleep(random.uniform(0, 0.01))
            index = random.randrange(len(self.rows))
            try:
                connection.request(
                    "POST", "/predict", json.dumps(self.rows[index]), {"Content-Type": "application/json"}
                )
                answer = json.load(connection.getresponse())
                output, batch = answer["output"], answer["batch"]
            except (OSError, ValueError, KeyError, http.client.HTTPException):
                with self.lock:
                    self.failures[port] += 1
                connection.close()
                time.sleep(0.05)
                continue
            with self.lock:
                self.answers[port] += 1
                self.wrong += not math.dist(output, self.expected[index]) < 1e-4
                self.largest_batch = max(self.largest_batch, batch)

    def wait_for_answers(self, ports, programs, count=100):
        goals, deadline = {port: self.answers[port] + count for port in ports}, time.monotonic() + 120
        while any(self.answers[port] < goal for port, goal in goals.items()):
            if time.monotonic() > deadline or any(program.poll() is not None for program in programs.values()):
                sys.exit("the service has stopped answering")
            time.sleep(0.01)


def free_ports(count):
    """Each stays bound until this process ends, so that no other socket is given it while its server is down."""
    ports = []
    for _ in range(count):
        placeholder = socket.socket()
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        ports.append(placeholder.getsockname()[1])
        placeholder.detach()
    return ports


def demonstrate(name):
    ports = free_ports(2)
    roles = {"model": ["model"]} | {port: ["front", "--port", str(port)] for port in ports}
    programs = {}

    def start(key):
        command = [sys.executable, __file__, *roles[key], "--name", name]
        programs[key] = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"})

    try:
        for key in roles:
            start(key)
        (load := Load(ports)).wait_for_answers(ports, programs)
        for label, victim in ("model", "model"), ("front end", ports[0]):
            others = [port for port in ports if port != victim]
            failures, started = sum(load.failures[port] for port in others), time.monotonic()
            programs[victim].kill()
            programs.pop(victim).wait()
            if victim != "model":
                load.wait_for_answers(others, programs)
            start(victim)
            load.wait_for_answers(ports, programs)
            failures = sum(load.failures[port] for port in others) - failures
            print(f"Killed {label}: back in {time.monotonic() - started:.1f} s, {failures} requests failed elsewhere")
        print(f"In all: {load.answers.total()} answers, {load.wrong} wrong, in batches of up to {load.largest_batch}")
    finally:
        for program in programs.values():
            program.kill()
            program.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", nargs="?", choices=["model", "front"])
    parser.add_argument("--name", help="the name of the queue of requests")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    if options.role == "model":
        run_model(options.name or "requests")
    elif options.role == "front":
        run_front(options.name or "requests", options.port)
    else:
        demonstrate(options.name or f"requests-{os.getpid()}")
