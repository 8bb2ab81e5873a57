"""The endpoint as Prometheus's own programs see it."""

import json
import os
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
import pytest
import torch
from support import MIB, die, finish, start, wait_until

from zerolink_mp import metrics

pytestmark = pytest.mark.isolated

MANUAL = Path(__file__).parents[1] / "docs" / "monitoring.md"


def program(name):
    if path := shutil.which(name):
        return path
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {name}, from Debian's prometheus package")


def promtool(*arguments, text=""):
    done = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_promtool_finds_no_fault():
    assert promtool("check", "metrics", text=metrics.render()) == (0, "")
    assert promtool("check", "metrics", text=metrics.render().replace("sent_total", "sent"))[0] != 0


def test_the_manual_lists_every_metric_and_its_rules_are_valid(tmp_path):
    manual = MANUAL.read_text()
    exported = set(re.findall(r"^# TYPE (\w+)", metrics.render(), re.MULTILINE))
    assert set(re.findall(r"zerolink_(?!mp)\w+", manual)) == exported
    (rules := tmp_path / "rules.yml").write_text(re.search(r"```yaml\n(groups:.*?)```", manual, re.DOTALL)[1])
    status, output = promtool("check", "rules", rules)
    assert status == 0, output


def query(port, expression):
    """The values of an instant query, by the series' device. Empty while the server starts."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}") as response:
            series = json.load(response)["data"]["result"]
    except OSError:
        return {}
    return {one["metric"].get("device"): float(one["value"][1]) for one in series}


def send_and_die(queue):
    kept = [torch.ones(MIB, dtype=torch.uint8) for _ in range(4)]
    for tensor in kept:
        queue.put(tensor)
    die()


def listening_ports(pid):
    return [found.laddr.port for found in psutil.Process(pid).net_connections() if found.status == psutil.CONN_LISTEN]


def test_a_real_server_scrapes_the_work_of_a_dead_process(fork, tmp_path):
    command, queue = [program("prometheus"), "--web.listen-address=127.0.0.1:0"], fork.Queue()
    finish(start(fork, send_and_die, queue), exitcode=-9)
    with metrics.serve(port=0) as endpoint, open(tmp_path / "log", "w") as log:
        scrape = {"job_name": "job", "static_configs": [{"targets": [f"127.0.0.1:{endpoint.port}"]}]}
        settings = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
        command += [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
        with subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                (port,) = wait_until(lambda: listening_ports(server.pid), describe=(tmp_path / "log").read_text)
                wait_until(lambda: query(port, "up") == {None: 1}, describe=(tmp_path / "log").read_text)
                assert query(port, "zerolink_tensors_sent_total") == {None: 4}
                assert query(port, "zerolink_copied_bytes_total") == {None: 4 * MIB}
                assert query(port, "zerolink_leases_recovered_total") == {None: 4}
                assert query(port, "zerolink_queue_depth") == {None: 4}
                received = [queue.get() for _ in range(4)]
                del received[1:]
                wait_until(lambda: query(port, "zerolink_live_bytes") == {"cpu": MIB})
            finally:
                server.kill()
