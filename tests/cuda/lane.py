"""A pytest plugin for `watchdog`, which runs several pytests over the same tests, as lanes.

Each lane takes the next test that no other has claimed, and writes what it does to a file, one JSON object a line.
"""

import hashlib
import json
import os
from pathlib import Path

EVENTS_VARIABLE = "ZEROLINK_TEST_LANE"
# A test's place is that of the first of these in its id. The rest come last.
MOST_TELLING_FIRST = (
    "test_memory_outlives_its_killed_exporter",
    "test_a_first_send_moves_the_tensor",
    "test_kernel_races.py",
    "test_rdma_can_register",
    "cuda/test_other_streams.py",
    "cuda/test_models.py",
    "as_by_fsdp",
    "cuda/test_sharing.py",
    "test_pinning.py",
    "cuda/test_tensors.py",
    "test_deaths.py",
    "storm",
    "tests/workers/",
    "tests/channels/",
)
# These fill the GPU or read its free memory, so only a lane that is alone takes them.
ALONE, ALONE_VARIABLE = "cuda/test_whole_gpu.py", "ZEROLINK_TEST_LANE_IS_ALONE"

_reports = []


def claim(folder, test):
    try:
        Path(folder, hashlib.sha256(test.encode()).hexdigest()).mkdir()
    except FileExistsError:
        return False
    return True


def _tell(**event):
    with open(_events, "a") as file:
        print(json.dumps(event), file=file)


def _place(item):
    return next((at for at, part in enumerate(MOST_TELLING_FIRST) if part in item.nodeid), len(MOST_TELLING_FIRST))


def _verdict(reports):
    if failed := [report for report in reports if report.failed]:
        sections = [f"{title}\n{text}" for title, text in failed[-1].sections]
        return "failed", "\n".join([*(report.longreprtext for report in failed), *sections])
    if skipped := [report for report in reports if report.skipped]:
        return "skipped", skipped[0].longreprtext
    return "passed", ""


def pytest_configure():
    global _events
    _events = Path(os.environ.pop(EVENTS_VARIABLE))


def pytest_collectreport(report):
    if report.failed:
        _tell(ended=report.nodeid, outcome="failed", detail=report.longreprtext)


def pytest_runtest_logreport(report):
    _reports.append(report)


def pytest_runtestloop(session):
    items = sorted(session.items, key=_place)
    _tell(collected=[item.nodeid for item in items])
    for item in items:
        if (os.environ[ALONE_VARIABLE] or ALONE not in item.nodeid) and claim(_events.parent, item.nodeid):
            _tell(started=item.nodeid)
            _reports.clear()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            outcome, detail = _verdict(_reports)
            _tell(ended=item.nodeid, outcome=outcome, detail=detail)
    return True
