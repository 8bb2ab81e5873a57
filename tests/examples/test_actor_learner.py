"""Runs the actor-learner example as separate programs, and kills and restarts each while the others work."""

import contextlib
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support import start, wait_until

from zerolink_mp._memory import start_new_family

pytest.importorskip("gymnasium")

EXAMPLE = Path(__file__).parents[2] / "examples/actor_learner.py"
LIMIT_S = 120


def in_new_interpreter(arguments):
    os.execv(sys.executable, [sys.executable, *arguments])


def in_this_interpreter(arguments):
    """With a pool of its own, as a new program has, but without the seconds that importing torch takes."""
    start_new_family()
    sys.argv, sys.stdout, sys.stderr = arguments, os.fdopen(1, "w"), os.fdopen(2, "w")
    runpy.run_path(arguments[0], run_name="__main__")


def run_into(log, run, arguments):
    with log.open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    run(arguments)


class Program:
    def __init__(self, fork, run, role, name, log):
        self._log = log
        log.touch()
        self.process = start(fork, run_into, log, run, [str(EXAMPLE), role, "--name", name])

    def numbers(self, pattern=r"version (\d+)"):
        assert self.process.is_alive(), self._log.read_text()
        return [int(number) for number in re.findall(pattern + r"\s", self._log.read_text())]

    def wait_for(self, condition, *pattern):
        wait_until(lambda: condition(self.numbers(*pattern)), LIMIT_S, describe=self._log.read_text)

    def wait_for_newer_version(self, than):
        self.wait_for(lambda versions: versions and versions[-1] > than)

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.mark.timeout(4 * LIMIT_S)
@pytest.mark.parametrize("run", [in_this_interpreter, pytest.param(in_new_interpreter, marks=pytest.mark.slow)])
def test_the_rest_carry_on_when_any_one_program_is_killed(fork, run, name, tmp_path):
    torch.optim.Adam([torch.zeros(1)])  # the first one imports torch's compiler, which each learner would repeat
    with contextlib.ExitStack() as cleanup:

        def launch(role):
            program = Program(fork, run, role, name, tmp_path / f"{len(list(tmp_path.iterdir()))}.log")
            cleanup.callback(program.kill)
            return program

        learner, first, second = map(launch, ("learner", "actor", "actor"))
        for actor in (first, second):
            actor.wait_for_newer_version(2)

        first.kill()
        second.wait_for_newer_version(learner.numbers()[-1] + 2)

        reached = learner.numbers()[-1]
        learner.kill()
        played = len(second.numbers())
        second.wait_for(lambda versions: len(versions) > played + 2)

        learner, first = launch("learner"), launch("actor")
        for actor in (first, second):
            actor.wait_for_newer_version(reached + 3)
        assert learner.numbers()[0] >= reached

        second.kill()  # the last of the programs that made the topic and the queue
        first.wait_for_newer_version(learner.numbers()[-1] + 2)
        learner.wait_for(lambda scores: max(scores) >= 100, r"scored (\d+)")  # a random policy scores about 22
