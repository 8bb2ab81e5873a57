"""The FastAPI example, which kills and restarts each of its programs under load."""

import pytest
from test_examples import LIMIT_S, figures, run


@pytest.mark.timeout(LIMIT_S + 30)
def test_the_rest_carry_on_when_any_one_program_is_killed():
    output = run("web_service")
    for program in ("model", "front end"):
        assert figures(output, f"Killed {program}", "# requests failed elsewhere$") == [0]
    answers, wrong, largest_batch = figures(output, "In all", "# answers, # wrong, in batches of up to #$")
    assert answers >= 700 and wrong == 0 and largest_batch > 1
