"""Runs the actor-learner example as separate programs, and kills and restarts each while the others work."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import wait_until

pytest.importorskip("gymnasium")

EXAMPLE = Path(__file__).parents[2] / "examples/actor_learner.py"
LIMIT_S = 120


class Program:
    def __init__(self, role, name, log):
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, EXAMPLE, role, "--name", name], stdout=output, stderr=output
            )

    def numbers(self, pattern=r"version (\d+)"):
        assert self.process.poll() is None, self._log.read_text()
        return [int(number) for number in re.findall(pattern + r"\s", self._log.read_text())]

    def wait_for(self, condition, *pattern):
        wait_until(lambda: condition(self.numbers(*pattern)), LIMIT_S, describe=self._log.read_text)

    def wait_for_newer_version(self, than):
        self.wait_for(lambda versions: versions and versions[-1] > than)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.mark.timeout(4 * LIMIT_S)
def test_the_rest_carry_on_when_any_one_program_is_killed(name, tmp_path):
    with contextlib.ExitStack() as cleanup:

        def start(role):
            program = Program(role, name, tmp_path / f"{len(list(tmp_path.iterdir()))}.log")
            cleanup.callback(program.kill)
            return program

        learner, first, second = map(start, ("learner", "actor", "actor"))
        for actor in (first, second):
            actor.wait_for_newer_version(2)

        first.kill()
        second.wait_for_newer_version(learner.numbers()[-1] + 2)

        reached = learner.numbers()[-1]
        learner.kill()
        played = len(second.numbers())
        second.wait_for(lambda versions: len(versions) > played + 2)

        learner, first = start("learner"), start("actor")
        for actor in (first, second):
            actor.wait_for_newer_version(reached + 3)
        assert learner.numbers()[0] >= reached

        second.kill()  # the last of the programs that made the topic and the queue
        first.wait_for_newer_version(learner.numbers()[-1] + 2)
        learner.wait_for(lambda scores: max(scores) >= 100, r"scored (\d+)")  # a random policy scores about 22
