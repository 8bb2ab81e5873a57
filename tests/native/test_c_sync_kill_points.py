"""A process may die at any step of a mutex, a semaphore, a flag or a line of waiters, and nobody is left waiting."""

import pytest
from c_programs import run

# The least number of steps in each. Whether a wake has a step of its own depends on where its sleeper is just then.
STEPS = {
    "lock": 6,
    "inherit": 4,
    "disown": 2,
    "sleep": 2,
    "unlock": 1,
    "permit": 1,
    "flag": 1,
    "wait": 40,
    "notify": 6,
    "pass-on": 10,
}


@pytest.mark.parametrize("scenario", STEPS)
def test_a_death_at_any_step_leaves_nobody_waiting(program, scenario):
    assert run(program("sync_kill_points"), scenario)["deaths"] >= STEPS[scenario]
