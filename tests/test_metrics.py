import os
import pickle
import socket
import urllib.request

import pytest
import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from report_support import kill_inside_the_lock
from support import KIB, MIB, Peer, die, dumps, finish, run_script, send_to_self, start

import zerolink_mp as mp
from zerolink_mp import metrics

pytestmark = pytest.mark.isolated


def samples(text=None):
    """By name without the prefix, with a label's value after a colon."""
    families = text_string_to_metric_families(metrics.render() if text is None else text)
    return {
        ":".join([sample.name.removeprefix("zerolink_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def fetch(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        return response.read().decode()


def of_bytes(nbytes):
    return torch.ones(nbytes, dtype=torch.uint8)


def send_and_die(queue):
    kept = of_bytes(MIB)
    for _ in range(3):
        queue.put(kept)
    die()


def test_a_dead_process_still_counts(quick_ctx):
    queue = quick_ctx.Queue()
    finish(start(quick_ctx, send_and_die, queue), exitcode=-9)
    found = samples()
    assert found["tensors_sent_total"] == 3
    assert (found["copied_bytes_total"], found["zero_copy_bytes_total"]) == (MIB, 2 * MIB)
    assert (found["leases_recovered_total"], found["processes"]) == (1, 1)
    assert (found["unread_messages"], found["unread_tensors"]) == (3, 3)
    assert MIB < found["unread_bytes"] == found["live_bytes:cpu"] < MIB + KIB


@pytest.mark.filterwarnings("ignore:.*SIGKILL")
def test_a_replaced_worker_of_a_loader_is_counted(tmp_path):
    def collate(indices):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()
        return indices

    assert list(mp.DataLoader(range(2), num_workers=1, collate_fn=collate, multiprocessing_context="fork")) == [
        [0],
        [1],
    ]
    assert samples()["loader_restarts_total"] == 1


def test_the_reads_of_caches_are_counted_after_their_readers_and_the_caches_have_ended(fork):
    caches = [mp.CachedDataset([of_bytes(MIB)] * length) for length in (2, 3)]
    for cached in (*caches, caches[0]):
        finish(start(fork, list, cached))
    found = samples()
    assert found["cached_samples"] == 5 and 5 * MIB < found["cached_sample_bytes"] < 6 * MIB
    del caches, cached
    names = "cached_samples", "cached_sample_bytes", "sample_hits_total", "sample_misses_total"
    assert [samples()[name] for name in names] == [0, 0, 2, 5]


def test_named_queues_and_topics_count_with_the_other_queues(name):
    queue, topic = mp.open_queue(name), mp.Topic(name)
    subscription = topic.subscribe(depth=4)
    queue.put("request")
    for number in range(3):
        topic.publish(number)
    assert [samples()[name] for name in ("topics", "queues", "queue_depth", "unread_messages")] == [1, 2, 3, 4]
    assert subscription.get() == 0


def test_memory_figures_are_those_of_stats():
    kept = mp.empty(3 * MIB, dtype=torch.uint8)
    mp.empty(8 * MIB, dtype=torch.uint8)
    found, stats = samples(), mp.stats()
    assert found["live_bytes:cpu"] == kept.nbytes
    for name in ("live_blocks", "resident_bytes", "pinned_bytes", "peak_bytes", "limit_bytes"):
        assert found[f"{name}:cpu"] == getattr(stats, name)


def test_fragmentation_is_the_dead_share_of_the_pages_in_use():
    tensors = [mp.empty(4 * KIB, dtype=torch.uint8) for _ in range(256)]
    assert samples()["fragmentation_ratio:cpu"] == 0
    tensors = tensors[::4]
    assert samples()["fragmentation_ratio:cpu"] == 0.75
    tensors.clear()
    assert samples()["fragmentation_ratio:cpu"] == 0


def test_depth_is_of_the_deepest_queue_and_unread_is_of_all():
    shallow, deep = mp.Queue(), mp.Queue()
    shallow.put("one")
    for number in range(5):
        deep.put(number)
    deep.get()
    found = samples()
    assert [found[name] for name in ("queues", "queue_depth", "unread_messages", "unread_tensors")] == [2, 4, 5, 0]


def test_a_storage_that_waits_in_several_channels_counts_once():
    tensor, (here, there) = of_bytes(MIB), mp.Pipe()
    pickles = [dumps(tensor), dumps(tensor)]
    here.send(tensor)
    assert (samples()["unread_tensors"], samples()["unread_bytes"]) == (3, MIB)
    there.recv()
    for data in pickles:
        pickle.loads(data)
    assert (samples()["unread_tensors"], samples()["unread_bytes"]) == (0, 0)


def test_a_published_object_is_not_unread():
    with mp.publish(f"metrics-{os.getpid()}", of_bytes(MIB)):
        found = samples()
    assert MIB <= found["published_bytes"] < MIB + 4 * KIB
    assert (found["unread_bytes"], found["unread_tensors"]) == (0, 0)


def test_fallbacks_integrity_failures_and_repairs_are_counted():
    tensor = of_bytes(KIB)
    tensor.callback = lambda: None
    send_to_self(tensor)
    del tensor.callback
    mp.configure(verify=True)
    data = dumps(tensor)
    tensor.add_(1)
    with pytest.raises(mp.IntegrityError):
        pickle.loads(data)
    kill_inside_the_lock()
    found = samples()
    assert {name: n for name, n in found.items() if name.startswith("fallbacks") and n} == {
        "fallbacks_total:attribute_dropped": 1
    }
    assert (found["integrity_failures_total"], found["repairs_total"]) == (1, 1)


def test_the_series_are_the_same_whatever_processes_and_queues_there_are(fork):
    at_first, queues = set(samples()), [mp.Queue() for _ in range(50)]
    for queue in queues[:3]:
        finish(start(fork, send_and_die, queue), exitcode=-9)
    assert set(samples()) == at_first


def churn(rounds):
    for _ in range(rounds):
        queue = mp.Queue()
        for _ in range(20):
            queue.put([of_bytes(KIB), of_bytes(20 * KIB)])
        queue.get()


def test_counters_never_go_back_while_processes_come_and_go(fork):
    seen = []
    for _ in range(8):
        workers = [start(fork, churn, 30) for _ in range(2)]
        while any(worker.is_alive() for worker in workers):
            found = samples()
            assert found["queue_depth"] <= 20
            seen.append(found["tensors_sent_total"])
        finish(*workers)
    assert seen == sorted(seen)
    assert samples()["tensors_sent_total"] == 8 * 2 * 30 * 20 * 2


def test_the_collector_sits_beside_the_users_own_metrics():
    registry = CollectorRegistry()
    registry.register(metrics.Collector())
    Counter("steps", "Steps.", registry=registry).inc(2)
    Gauge("loss", "Loss.", registry=registry).set(0.5)
    send_to_self(of_bytes(KIB))
    found = samples(generate_latest(registry).decode())
    assert (found["steps_total"], found["loss"], found["tensors_sent_total"]) == (2, 0.5, 1)
    with pytest.raises(ValueError, match="Duplicated"):
        registry.register(metrics.Collector())


def test_the_server_gives_fresh_figures_on_loopback_until_it_is_closed():
    server = metrics.serve(port=0)
    assert server._http.socket.getsockname() == ("127.0.0.1", server.port)
    for sent in range(2):
        assert samples(fetch(server.port))["tensors_sent_total"] == sent
        send_to_self(of_bytes(KIB))
    server.close()
    server.close()
    assert server._http.socket.fileno() == -1
    with metrics.serve(server.port) as again:
        assert again.port == server.port


def close_servers():
    for server in inherited_servers:
        server.close()


inherited_servers = []


def test_a_forked_child_neither_keeps_the_port_nor_stops_the_server(fork):
    inherited_servers.append(server := metrics.serve(port=0))
    with Peer(fork):
        with Peer(fork) as closer:
            closer.call(close_servers)
        assert "zerolink_tensors_sent_total" in fetch(server.port)
        server.close()
        with metrics.serve(server.port) as again:
            assert "zerolink_tensors_sent_total" in fetch(again.port)


def test_a_port_in_use_is_named_with_the_remedy():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"port {port}: Address already in use.*port=0"):
            metrics.serve(port)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [(("80",), TypeError), ((True,), TypeError), ((-1,), ValueError), ((65536,), ValueError), ((0, None), TypeError)],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error, match=r"(port|addr) must be"):
        metrics.serve(*arguments)


def test_with_the_pool_off_everything_still_answers():
    source = """
        import contextlib, io, json, sys
        import torch, zerolink_mp as mp
        from zerolink_mp import profiler
        from zerolink_mp._cli import main

        sys.modules["prometheus_client"] = None
        try:
            import zerolink_mp.metrics
        except ImportError as error:
            print(error)
        del sys.modules["prometheus_client"]
        from zerolink_mp import metrics
        metrics.serve(port=0)  # left open: it must not keep the program alive
        print(*[line for line in metrics.render().splitlines() if line.startswith("zerolink_pool_enabled")])

        with contextlib.redirect_stderr(sys.stdout):
            print(main(["top"]))
        with contextlib.redirect_stdout(io.StringIO()) as report:
            status = main(["doctor", "pool", "transfer", "memory", "--json"])
        print(status, *(check["status"] for check in json.loads(report.getvalue())["checks"].values()))

        ours, theirs = mp.Pipe()
        with profiler.profile() as p, profiler.span("mine"):
            ours.send([1]), theirs.recv()
        print(*p.report())
    """
    missing, enabled, refusal, top, doctor, spans = run_script(source, env={"ZEROLINK_DISABLE": "1"}).splitlines()
    assert "pip install prometheus_client" in missing
    assert enabled == "zerolink_pool_enabled 0.0"
    assert ("ZEROLINK_DISABLE" in refusal, top) == (True, "1")
    assert doctor == "0 fallback fallback absent"
    assert spans == "pickle rebuild mine"
