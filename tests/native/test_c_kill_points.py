"""A process may die at any step of any call: the others carry on, and what it held comes back."""

import pytest
from c_programs import attempt, run

SCENARIOS = [
    "join",
    "allocate",
    "reuse",
    "grow",
    "refuse",
    "offer",
    "claim",
    "retire",
    "release",
    "drop",
    "relink",
    "wake-group",
    "clear-scope",
    "fork",
    "forked-child",
    "put",
    "wake",
    "get",
    "unget",
    "clear",
    "claim-message",
    "finish",
    "give-back",
    "reclaim",
    "seize",
    "drop-claims",
    "drop-queue",
    "sweep",
    "end-grace",
    "trim",
    "reserve",
    "open-slab",
    "use-slab",
    "retire-slab",
]
ALWAYS_TWICE = {"allocate", "claim", "drop"}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_death_at_any_step_harms_nobody_else(program, scenario):
    assert run(program("kill_points"), scenario, "once")["deaths"] >= 10


@pytest.mark.parametrize(
    "scenario", [pytest.param(name, marks=() if name in ALWAYS_TWICE else pytest.mark.slow) for name in SCENARIOS]
)
def test_a_second_death_during_the_repair_harms_nobody_else(program, scenario):
    assert run(program("kill_points"), scenario, "twice")["deaths"] >= 10


@pytest.mark.parametrize(
    "scenario", ["allocate", "offer", "claim", "release", "fork", "put", "get", "claim-message", "sweep", "trim"]
)
def test_the_same_deaths_break_a_pool_that_does_not_roll_back(program, scenario):
    status, output = attempt(program("kill_points"), scenario, "without-rollback")
    assert status == 1
    assert "broken invariant" in output
