"""The top command, run in the test's process or as a program. Other pools on the machine are ignored."""

import errno
import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import torch
from memory import test_containers as containers
from report_support import command, repairs, start_stopped_locker
from rich.console import Console
from support import KIB, MIB, die, dumps, finish, kept, kill, start, stay, wait_until

import zerolink_mp as mp
from zerolink_mp._base import memfd
from zerolink_mp._cli.top import document, sampling, view
from zerolink_mp._memory import home

pytestmark = pytest.mark.isolated

shared, container = containers.shared, containers.container

HOSTILE_NAME = b"[red]\x1b[2J\n\xff"
HOSTILE_TEXT = "[b]\x1b[2J\n\udcff"


def of_bytes(nbytes):
    return torch.ones(nbytes, dtype=torch.uint8)


def pool_id():
    return f"{home().id:016x}"


def top(job, *options):
    status, output = command("top", "--interval", 0.01, "--pid", job.process.pid, *options)
    assert status == 0
    return output


def pool_of(job, wanted=None):
    wanted = wanted or job.call(pool_id)
    (pool,) = [pool for pool in json.loads(top(job, "--json"))["pools"] if pool["id"] == wanted]
    return pool


def set_scene():
    kept.update(own=mp.empty(3 * MIB, dtype=torch.uint8), sent=of_bytes(MIB), queue=mp.Queue(8), ends=mp.Pipe())
    for item in (kept["sent"], kept["sent"], "text"):
        kept["queue"].put(item)
    kept["ends"][0].send(of_bytes(100 * KIB))
    kept["ends"][1].send(bytes(300 * KIB))
    dumps(of_bytes(200 * KIB))


def test_it_shows_who_holds_what_and_what_waits_where(job):
    job.call(set_scene)
    pool, pid = pool_of(job), job.process.pid
    (process,), (queue,) = pool["processes"], pool["queues"]
    assert [process[key] for key in ("pid", "alive", "held_blocks")] == [pid, True, 2]
    assert (process["held_bytes"], process["sole_bytes"]) == (4 * MIB, 3 * MIB)
    assert [queue[key] for key in ("depth", "maxsize", "tensors", "pids")] == [3, 8, 2, [pid]]
    assert MIB < queue["bytes"] < MIB + KIB
    others = pool["other_channels"]
    assert [(other["kind"], other["tensors"], other["bytes"] // KIB, other["pids"]) for other in others] == [
        ("pipe", 0, 300, [pid]),
        ("pipe", 1, 200, [pid]),
        ("pipe", 1, 100, [pid]),
    ]
    assert pool["unread_bytes"] == queue["bytes"] + sum(other["bytes"] for other in others)
    assert pool["devices"]["cpu"]["live_bytes"] == job.call(mp.stats).live_bytes
    text = top(job, "--once")
    assert re.search(rf"^ *{pid} +4 MiB +3 MiB +2 ", text, re.MULTILINE)
    assert re.search(rf"queue \d+ +3/8 +2 +1 MiB +0 +0 +{pid}$", text, re.MULTILINE)


def pass_messages(puts, gets):
    for _ in range(puts):
        kept["queue"].put(of_bytes(KIB))
    for _ in range(gets):
        kept["queue"].get()


def test_rates_are_the_growth_between_two_readings(job):
    job.call(set_scene)
    key = int(job.call(pool_id), 16)
    before = sampling.read_pools(job.process.pid)[0][key]
    job.call(pass_messages, 4, 6)
    after = sampling.read_pools(job.process.pid)[0][key]._replace(at_seconds=before.at_seconds + 2)
    (pool,) = document.build({key: before}, {key: after}, [])["pools"]
    assert (pool["tensors_sent_per_second"], pool["copied_bytes_per_second"]) == (2, 2 * KIB)
    assert pool["processes"][0]["tensors_sent_per_second"] == 2
    assert (pool["queues"][0]["puts_per_second"], pool["queues"][0]["gets_per_second"]) == (2, 3)
    assert document.build({}, {key: after}, [])["pools"][0]["tensors_sent_per_second"] is None


def hold_send_and_die():
    held = mp.empty(MIB, dtype=torch.uint8)
    dumps(of_bytes(KIB))
    die()
    return held


def lose_a_child():
    finish(child := start(mp.get_context("fork"), hold_send_and_die), exitcode=-9)
    return child.pid


def contents(path):
    """Every page of a sparse file that is not all zeros."""
    pages, offset = {}, 0
    with open(path, "rb", buffering=0) as file:
        while True:
            try:
                offset = os.lseek(file.fileno(), offset, os.SEEK_DATA)
            except OSError as error:
                assert error.errno == errno.ENXIO
                return pages
            if (page := file.read(4096)).strip(b"\0"):
                pages[offset] = page
            offset += 4096


def pool_path():
    return f"/proc/{os.getpid()}/fd/{home().descriptor()}"


def test_looking_changes_no_byte_and_leaves_the_dead_unswept(job):
    job.call(set_scene)
    pid, wanted, path = job.call(lose_a_child), job.call(pool_id), job.call(pool_path)
    before = contents(path)
    pool = pool_of(job, wanted)
    assert "(ended; not yet taken back)" in top(job, "--once")
    assert contents(path) == before
    assert [(process["pid"], process["sole_bytes"]) for process in pool["processes"] if not process["alive"]] == [
        (pid, MIB)
    ]
    assert wanted not in Path("/proc/self/maps").read_text()
    job.call(mp.stats)
    assert contents(path) != before
    pool = pool_of(job)
    assert [process["pid"] for process in pool["processes"]] == [job.process.pid]
    assert [other["bytes"] for other in pool["other_channels"] if other["kind"] == "pipe_of_ended_sender"] == [KIB]


def stop_a_child():
    kept["stopped"] = start_stopped_locker()


def kill_the_stopped_child():
    kill(kept.pop("stopped"))
    return repairs()


def test_a_job_that_is_stopped_inside_the_lock_can_be_looked_at(job):
    wanted, was_in_the_lock = job.call(pool_id), False
    while not was_in_the_lock:
        job.call(stop_a_child)
        assert pool_of(job, wanted)["processes"][0]["held_blocks"] == 20_000
        was_in_the_lock = job.call(kill_the_stopped_child)
        job.call(mp.stats)


def churn():
    while True:
        queue = mp.Queue()
        for size in range(1, 40):
            queue.put([of_bytes(size * KIB)] * 2)
        queue.get()
        mp.empty_cache()


def start_children(target, count):
    kept["children"] = [start(mp.get_context("fork"), target) for _ in range(count)]


def end_children():
    kill(*kept.pop("children"))
    mp._memory.check()


def test_a_busy_pool_gives_sound_figures(job):
    wanted = int(job.call(pool_id), 16)
    job.call(start_children, churn, 2)
    path, depths = job.call(pool_path), set()
    while len(depths) < 20:
        for _ in range(200):
            census = sampling._take_census(wanted, [path])
            depths.update(queue.messages for queue in census.queues)
            assert all(member.sole_bytes <= member.held_bytes for member in census.members)
    job.call(end_children)
    assert max(depths) <= 39


def rename():
    Path("/proc/self/comm").write_bytes(HOSTILE_NAME)
    kept["tensor"] = mp.empty(KIB)


def test_a_name_is_shown_as_text(job):
    job.call(rename)
    text = top(job, "--once")
    assert r"[red]\x1b[2J\n\xff" in text
    assert all(line.isprintable() and len(line) <= 80 and not line.endswith(" ") for line in text.split("\n"))
    assert pool_of(job)["processes"][0]["name"] == "[red]\x1b[2J\n\\xff"


def make_caches(name):
    kept["named"] = mp.CachedDataset(torch.ones(10, 256 * KIB), "100M", name=name)
    kept["unnamed"] = mp.CachedDataset(range(3), "1M")


def read_cache(indices):
    for index in indices:
        kept["named"][index]


def test_it_shows_the_hits_and_the_size_of_each_cache(job, name):
    job.call(make_caches, HOSTILE_TEXT + name)
    key = int(job.call(pool_id), 16)
    job.call(read_cache, [0, 0])
    before = sampling.read_pools(job.process.pid)[0][key]
    job.call(read_cache, [1, 2, 0, 1, 2, 2])
    after = sampling.read_pools(job.process.pid)[0][key]._replace(at_seconds=before.at_seconds + 2)
    named, unnamed = document.build({key: before}, {key: after}, [])["pools"][0]["caches"]
    fields = "name", "samples", "length", "hits", "misses", "hits_per_second", "misses_per_second", "limit_bytes"
    assert [named[field] for field in fields] == [HOSTILE_TEXT + name, 3, 10, 5, 3, 2, 1, 100 * MIB]
    assert 3 * MIB < named["bytes"] < 3 * MIB + 4 * KIB and (unnamed["name"], unnamed["samples"]) == (None, 0)
    assert pool_of(job)["unread_bytes"] == 0
    text = top(job, "--once")
    assert re.search(r"^ +3/10 +3 MiB +100 MiB +5 +3 +0 +0  \[b\]\\x1b\[2J\\n", text, re.MULTILINE)
    assert "(no name)" in text and all(line.isprintable() and len(line) <= 80 for line in text.split("\n"))


def open_channels(name):
    kept.update(queue=mp.open_queue(HOSTILE_TEXT + name), topic=mp.Topic(name), unnamed=mp.Topic())
    kept.update(
        newest=kept["topic"].subscribe(), slow=kept["topic"].subscribe(depth=4), closed=kept["topic"].subscribe()
    )
    kept["closed"].close()
    for _ in range(3):
        kept["topic"].publish(of_bytes(MIB))
    kept["unnamed"].publish(of_bytes(MIB))
    kept["queue"].put("request")


def test_it_lists_named_channels_with_their_depth_and_readers(job, name):
    job.call(open_channels, name)
    pool = pool_of(job)
    fields = "kind", "name", "depth", "readers", "dropped"
    assert [[channel[field] for field in fields] + [channel["bytes"] // MIB] for channel in pool["named_channels"]] == [
        ["topic", name, 3, 2, 2, 3],
        ["queue", HOSTILE_TEXT + name, 1, 1, 0, 0],
    ]
    assert [(queue["tensors"], queue["bytes"] // MIB) for queue in pool["queues"] if queue["tensors"]] == [
        (3, 3),
        (1, 1),
    ]
    assert (pool["unread_tensors"], pool["unread_bytes"] // MIB) == (4, 3)
    text = top(job, "--once")
    assert re.search(r"^ +topic \d+ +3 +2 +3 MiB +0 +2  test-", text, re.MULTILINE)
    assert re.search(r"^ +queue \d+ +1 +1 +\d+ B +0 +-  \[b\]\\x1b\[2J\\n\\udcff", text, re.MULTILINE)
    assert all(line.isprintable() and len(line) <= 80 for line in text.split("\n"))


def hold_named_cache(name):
    kept.update(cached=mp.CachedDataset([1], name=name), tensor=mp.empty(MIB, dtype=torch.uint8))


def whole_report():
    return json.loads(command("top", "--json", "--interval", 0.01)[1]), command("top", "--interval", 0.01)[1]


@containers.pytestmark
def test_from_a_container_it_shows_the_others_that_share_the_folder(container, name):
    server, viewer = container(), container()
    server.call(hold_named_cache, name)
    report, text = viewer.call(whole_report)
    (pool,) = report["pools"]
    assert [cache["name"] for cache in pool["caches"]] == [name]
    assert re.search(r"^ +1 +1 MiB .* \(in another container\)$", text, re.MULTILINE)
    assert [process["pid"] for process in pool_of(server)["processes"]] == [server.process.pid]


def test_the_live_view_keeps_to_the_screen_and_says_what_it_leaves_out(job):
    job.call(set_scene)
    job.call(start_children, stay, 24)
    pool = pool_of(job)
    job.call(end_children)
    console = Console(width=80, height=24)
    with console.capture() as captured:
        console.print(view._fitted(console, {"pools": [pool] * 3, "unreadable": []}))
    lines = captured.get().splitlines()
    assert len(lines) <= 24
    hidden = int(re.search(r"and (\d+) more", captured.get())[1])
    assert hidden + sum(" 4 MiB  " in line for line in lines) == 25
    assert "3/8" in captured.get() and "2 smaller pools" in lines[-1]


def test_its_own_pool_is_not_listed():
    mp._memory.collect()
    assert command("top", "--pid", os.getpid()) == (0, "No pool found among this user's processes.\n")


def open_false_pool():
    kept["fd"] = memfd.create(f"zerolink-{os.getpid():016x}")


def test_a_file_that_is_no_pool_is_reported_and_the_rest_still_shown(job):
    job.call(open_false_pool)
    report = json.loads(top(job, "--json"))
    assert [pool["pids"] for pool in report["unreadable"]] == [[job.process.pid]]
    assert job.call(pool_id) in [pool["id"] for pool in report["pools"]]


@pytest.mark.parametrize("interval", ["0", "nan", "soon"])
def test_a_bad_interval_is_refused(interval, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("top", "--interval", interval)
    assert "must be a number of seconds" in capsys.readouterr().err


def test_on_a_terminal_it_follows_the_job_and_ends_on_ctrl_c(job):
    job.call(rename)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    arguments = [sys.executable, "-m", "zerolink_mp", "top", "--interval", "0.05", "--pid", str(job.process.pid)]
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text in screen

    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as viewer:
        try:
            wait_until(lambda: shows(rb"[red]\x1b[2J"), describe=screen.decode)
            job.call(set_scene)
            wait_until(lambda: shows(b"3/8"), describe=screen.decode)
            viewer.send_signal(signal.SIGINT)
            wait_until(lambda: shows(b"\x1b[?1049l"), describe=screen.decode)  # back from the alternate screen
            assert viewer.wait(30) == 0
        finally:
            viewer.kill()
    os.close(ours)
    os.close(theirs)
    assert b"\x1b[2J\r\n" not in screen and b"Traceback" not in screen
