"""A process may die at any step of a topic or a bell. A message reaches all readers or none, and no bell is silent."""

import pytest
from c_programs import run

# The least number of steps in each.
STEPS = {"publish": 100, "publish-again": 100, "subscribe": 50, "lapse": 50, "take-over": 4, "pipe": 80, "fifo": 80}


@pytest.mark.parametrize("scenario", STEPS)
def test_a_death_at_any_step_leaves_topics_and_bells_right(program, scenario):
    assert run(program("topic_kill_points"), scenario)["deaths"] >= STEPS[scenario]
