"""Runs commands and tests against a clock, so that a hang or a crash costs only its own result.

The watchdog is a process apart, because a thread that is stuck in the driver runs no signal handler of Python's.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import lane

GOOD = ("passed", "skipped")
_POLL_S = 0.05
_COLLECTION_LIMIT_S = 120
_DYING_LIMIT_S = 2
_MOST_STACKS = 12
_PYTEST = ["-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
_PLUGINS = ["-p", "lane", "-p", "pytest_forked", "-p", "pytest_timeout"]
_NOISE = ("/_pytest/", "/pluggy/", "Extension modules:")


class Job:
    """A Python process, and all that it starts. Those are known by a variable, which even a new session inherits."""

    def __init__(self, arguments, folder, environment):
        self._tag = f"ZEROLINK_TEST_JOB_{uuid.uuid4().hex}"
        self._output, self._errors = (tempfile.TemporaryFile("a+", errors="replace") for _ in range(2))  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment | {self._tag: "1", "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._errors,
        )

    def _pids(self):
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._tag.encode() in (path / "environ").read_bytes():
                    found.append(int(path.name))
        return sorted(found, reverse=True)  # children first, since some are killed when their parent ends

    def _signal(self, number):
        pids = self._pids()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return bool(pids)

    def end(self, *, with_stacks=False):
        """Returns its output and its errors. A process that the driver keeps from dying is left behind."""
        if with_stacks:
            self._signal(signal.SIGSTOP)  # or one's death would wake the next before it has told where it was
            for pid in self._pids()[:_MOST_STACKS]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGABRT)
                    os.kill(pid, signal.SIGCONT)
                time.sleep(2 * _POLL_S)
        deadline = time.monotonic() + _DYING_LIMIT_S
        while (self._signal(signal.SIGKILL) or self.process.poll() is None) and time.monotonic() < deadline:
            self.process.kill()
            time.sleep(_POLL_S)
        return _read_and_close(self._output), _read_and_close(self._errors)


def _read_and_close(file):
    with file:
        file.seek(0)
        return "".join(line for line in file if not any(noise in line for noise in _NOISE))


class _Lane:
    def __init__(self, arguments, folder, environment, claims):
        path = Path(claims, f"{uuid.uuid4().hex}.jsonl")
        self._events, self._partial = path.open("a+"), ""
        search_path = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(Path(__file__).parent)]))
        own = {lane.EVENTS_VARIABLE: str(path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": search_path}
        self.job = Job([*_PYTEST, *_PLUGINS, *arguments], folder, environment | own)
        self.test, self.since, self.has_collected = None, time.monotonic(), False

    def news(self):
        *lines, self._partial = (self._partial + self._events.read()).split("\n")
        return [json.loads(line) for line in lines]

    def end(self, *, with_stacks=False):
        self._events.close()
        return self.job.end(with_stacks=with_stacks)


class Run:
    """Writes each result to `out` as it comes: all of them to results.jsonl, and all that has text to log.txt."""

    def __init__(self, out, folder, environment):
        self.outcomes, self.tests = {}, []
        self._out, self._folder, self._environment, self._start = Path(out), folder, environment, time.monotonic()
        self._out.mkdir(parents=True, exist_ok=True)
        for name in ("results.jsonl", "log.txt"):
            (self._out / name).write_text("")

    @property
    def elapsed_s(self):
        return time.monotonic() - self._start

    def record(self, name, outcome, seconds, detail):
        self.outcomes.setdefault(name, []).append(outcome)
        entry = {"name": name, "outcome": outcome, "seconds": round(seconds, 2), "at": round(self.elapsed_s, 1)}
        with (self._out / "results.jsonl").open("a") as file:
            print(json.dumps(entry | {"detail": detail}), file=file)
        if detail and outcome != "skipped":
            with (self._out / "log.txt").open("a") as file:
                print(f"==== {outcome}: {name}\n{detail}\n", file=file)
        if outcome not in GOOD or name not in self.tests:
            print(f"{self.elapsed_s:4.0f} s  {outcome}: {name} ({seconds:.0f} s)", flush=True)

    def command(self, name, arguments, limit_s, until_s, variables=None):
        """Its output, or None if it failed. It gets `limit_s`, but must end when the run is `until_s` old."""
        if (allowed_s := min(limit_s, until_s - self.elapsed_s)) <= 0:
            self.record(name, "out of time", 0, "")
            return None
        job, began = Job(arguments, self._folder, self._environment | (variables or {})), time.monotonic()
        try:
            outcome = "failed" if job.process.wait(allowed_s) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "hung" if allowed_s == limit_s else "out of time"
        except BaseException:
            job.end()
            raise
        seconds, (output, errors) = time.monotonic() - began, job.end(with_stacks=outcome == "hung")
        self.record(name, outcome, seconds, output + errors)
        return output if outcome == "passed" else None

    @contextlib.contextmanager
    def meanwhile(self, arguments):
        """Runs a command that has no result, for as long as a with block lasts."""
        job = Job(arguments, self._folder, self._environment)
        try:
            yield
        finally:
            job.end()

    def not_run(self):
        return [test for test in self.tests if test not in self.outcomes]

    def failed(self):
        return [test for test in self.tests if self.outcomes.get(test, GOOD)[0] not in GOOD]

    def pytest(self, arguments, lanes, limit_s, until_s, only=None):
        """Runs tests side by side, each for up to `limit_s`. One that `until_s` cuts off counts as not run."""
        if only == [] or self.elapsed_s >= until_s:
            return
        with tempfile.TemporaryDirectory(prefix="zerolink-lanes-") as claims:
            for test in set(self.tests) - set(self.tests if only is None else only):
                lane.claim(claims, test)
            environment = self._environment | {lane.ALONE_VARIABLE: "1" if lanes == 1 else ""}
            running = [_Lane(arguments, self._folder, environment, claims) for _ in range(lanes)]
            try:
                while running and self.elapsed_s < until_s:
                    time.sleep(_POLL_S)
                    for ended in [each for each in running if not self._watch(each, limit_s)]:
                        running.remove(ended)
                        if ended.test is not None:
                            running.append(_Lane(arguments, self._folder, environment, claims))
            finally:
                for each in running:
                    each.end()

    def _watch(self, one, limit_s):
        """Takes in a lane's news. False if the lane has ended, or has hung and so been ended."""
        has_exited = one.job.process.poll() is not None
        for event in one.news():
            if "collected" in event:
                self.tests, one.has_collected = event["collected"], True
            elif "ended" in event and (one.test is not None or event["ended"] not in self.outcomes):
                self.record(event["ended"], event["outcome"], time.monotonic() - one.since, event["detail"])
            one.test, one.since = event.get("started"), time.monotonic()
        seconds = time.monotonic() - one.since
        if not has_exited and seconds < (_COLLECTION_LIMIT_S if one.test is None else limit_s):
            return True
        output, errors = one.end(with_stacks=not has_exited)
        if one.test is not None:
            self.record(one.test, "crashed" if has_exited else "hung", seconds, errors)
        elif not one.has_collected:
            self.record("pytest", "crashed" if has_exited else "hung", seconds, output + errors)
        return False
