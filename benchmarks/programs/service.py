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
from counterparts import fork
from report import report

FRONT_ENDS, CLIENTS = 2, 8
STOCK_QUEUES = {"tensors": counterparts.Queue, "arrays": counterparts.ArrayQueue}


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


def start_ours():
    service, name = counterparts.load_example("web_service"), f"requests-{os.getpid()}"
    ports = service.free_ports(FRONT_ENDS)
    return service, ports, [fork(service.run_model, name), *(fork(service.run_front, name, port) for port in ports)]


def start_stock(queue_type):
    def run_front(replies, port):
        import uvicorn

        uvicorn.run(service.make_app(requests, replies), host="127.0.0.1", port=port, log_level="warning")

    service = counterparts.load_example("web_service", types.SimpleNamespace())
    ports = service.free_ports(FRONT_ENDS)
    requests, replies = queue_type(), {port: queue_type() for port in ports}
    model = fork(lambda: service.answer_batches(service.make_model(), requests))
    return service, ports, [model, *(fork(run_front, replies[port], port) for port in ports)]


def main(requests, stock):
    service, ports, servers = start_stock(STOCK_QUEUES[stock]) if stock else start_ours()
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
    parser.add_argument("--stock", choices=STOCK_QUEUES, help="use torch's queues, and send the batches in this form")
    arguments = parser.parse_args()
    main(arguments.requests, arguments.stock)
