"""Random work in several processes and threads keeps the invariants and the bytes, and the checks can tell."""

import pytest
from c_programs import run


@pytest.mark.parametrize("seed", [1, 2])
def test_concurrent_work_loses_no_byte_and_no_message(program, seed):
    assert run(program("stress"), seed, 8000, 0)["letters"] > 1000


def test_random_kills_harm_nobody_else(program):
    assert run(program("stress"), 3, 500, 60)["letters"] > 1000


@pytest.mark.slow
@pytest.mark.timeout(1000)
def test_two_thousand_random_kills_harm_nobody_else(program):
    assert run(program("stress"), 4, 500, 2000, watchdog_s=900)["repairs"] > 0


@pytest.mark.parametrize("damage", ["records", "bytes", "early-reuse"])
def test_the_checks_catch_damage(program, damage):
    run(program("damage"), damage)
