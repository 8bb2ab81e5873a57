import contextlib
import logging
import os
import resource

import torch
from report_support import kill_inside_the_lock
from support import KIB, MIB, die, finish, send_to_self, start

import zerolink_mp as mp


@contextlib.contextmanager
def logged_to(path, level=logging.INFO):
    """A file, so that forked children write to it too."""
    logger, handler = logging.getLogger("zerolink_mp"), logging.FileHandler(path)
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(level)
    with contextlib.closing(handler):
        yield lambda: path.read_text().splitlines()
    logger.removeHandler(handler)


def drop_attributes():
    for _ in range(3):
        tensor = torch.ones(KIB)
        tensor.callback = lambda: None
        send_to_self(tensor)


def die_holding():
    held = mp.empty(KIB)
    die()
    return held


def test_a_fallback_is_logged_once_in_the_whole_job(fork, tmp_path):
    with logged_to(tmp_path / "log") as lines:
        finish(*[start(fork, drop_attributes) for _ in range(3)])
        drop_attributes()
        assert mp.stats().fallback_reasons == {"attribute_dropped": 12}
    (line,) = [line for line in lines() if "recovered" not in line]
    assert line.startswith("INFO") and "attribute_dropped" in line


def test_what_a_process_with_no_logging_met_is_logged_by_another(fork, tmp_path):
    logging.getLogger("zerolink_mp").setLevel(logging.WARNING)
    finish(start(fork, drop_attributes))
    with logged_to(tmp_path / "log") as lines:
        mp.stats()
    assert sum("attribute_dropped" in line for line in lines()) == 1


def test_a_recovery_is_logged_once_with_no_call_to_stats(fork, tmp_path):
    with logged_to(tmp_path / "log") as lines:
        kept = []
        while not lines():  # growing the pool looks for dead members, unless it did a moment ago
            finish(start(fork, die_holding), exitcode=-9)
            kept.append(mp.empty(MIB))
        finish(start(fork, die_holding), exitcode=-9)
        mp.stats()
    (line,) = lines()
    assert line.startswith("INFO recovered the leases")


def test_a_repair_is_logged_once(tmp_path):
    with logged_to(tmp_path / "log") as lines:
        for _ in range(2):
            kill_inside_the_lock()
            mp.stats()
    assert sum(line.startswith("INFO repaired the pool") for line in lines()) == 1


def fork_with_no_descriptor_left(path):
    held, limits = mp.empty(KIB), resource.getrlimit(resource.RLIMIT_NOFILE)
    with logged_to(path, logging.WARNING) as lines:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        for _ in range(2):
            if not (pid := os.fork()):
                os._exit(0)
            os.waitpid(pid, 0)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    del held
    return lines(), mp.stats().fallback_reasons


def test_a_fork_that_leaks_is_a_warning(job, tmp_path):
    (line,), reasons = job.call(fork_with_no_descriptor_left, tmp_path / "log")
    assert line.startswith("WARNING a forked child could not join")
    assert reasons == {"fork_without_membership": 2}


def test_a_job_with_no_trouble_logs_nothing(tmp_path):
    with logged_to(tmp_path / "log", logging.DEBUG) as lines:
        send_to_self(torch.ones(MIB))
        mp.stats()
    assert lines() == []
