"""The model and two front ends of examples/web_service.py, under clients that each send one request after another."""

import argparse
import http.client
import json
import os
import random
import time
import types
from concurrent.futures import ThreadPoolExecutor

import counterparts
from report import report

FRONT_ENDS, CLIENTS = 2, 8


def ask(port, rows):
    connection, outputs = http.client.HTTPConnection("127.0.0.1", port, timeout=60), []
    for row in rows:
        connection.request("POST", "/predict", json.dumps(row), {"Content-Type": "application/json"})
        outputs += json.load(connection.getresponse())["output"]
    connection.close()
    return outputs


def wait_for_an_answer(port, row, servers):
    while all(server.is_alive() for server in servers):
        try:
            return ask(port, [row])
        except ConnectionRefusedError:
            time.sleep(0.02)
    raise RuntimeError("a part of the service has ended")


def main(requests, stock):
    mp = None
    if stock:
        to_model = counterparts.Queue()
        mp = types.SimpleNamespace(open_queue=lambda name: to_model)
    service, name = counterparts.load_example("web_service", mp), f"requests-{os.getpid()}"
    ports = service.free_ports(FRONT_ENDS)
    # The model is forked last, so that on the stock side it inherits every front end's queue of replies.
    servers = []
    for target, arguments in (*((service.run_front, (name, port)) for port in ports), (service.run_model, (name,))):
        if stock and target is service.run_front:
            replies = counterparts.Queue()
            mp.Queue = lambda replies=replies: replies
        servers.append(counterparts.FORK.Process(target=target, args=arguments))
        servers[-1].start()

    try:
        numbers = random.Random(0)
        rows = [[numbers.uniform(-1, 1) for _ in range(service.FEATURES)] for _ in range(requests)]
        for port in ports:
            wait_for_an_answer(port, rows[0], servers)
        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            answers = [clients.submit(ask, ports[n % FRONT_ENDS], rows[n::CLIENTS]) for n in range(CLIENTS)]
        seconds = time.perf_counter() - start
    finally:
        for server in servers:
            server.kill()
            server.join()
    report([x for answer in answers for x in answer.result()], work=seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=int)
    parser.add_argument("--stock", action="store_true", help="use torch's queues")
    arguments = parser.parse_args()
    main(arguments.requests, arguments.stock)
