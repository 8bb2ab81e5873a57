"""Random work in several processes and threads keeps the invariants and the bytes, and the checks can tell."""

import pytest
from c_programs import attempt, run


@pytest.mark.parametrize("seed", [1, 2])
def test_concurrent_work_loses_no_byte_and_no_message(program, seed):
    assert run(program("stress"), seed, 8000, 0)["letters"] > 1000


@pytest.mark.parametrize("seed", [1, 2])
def test_threads_do_not_race(race_command, seed):
    """Without kills: the sanitizer does not see that a timed lock has succeeded when it reports a dead owner."""
    assert run(*race_command("stress"), seed, 4000, 0)["letters"] > 1000


def test_the_thread_sanitizer_catches_a_race(race_command):
    status, output = attempt(*race_command("damage"), "race")
    assert status != 0
    assert "ThreadSanitizer: data race" in output


def test_random_kills_harm_nobody_else(program):
    assert run(program("stress"), 3, 500, 60)["letters"] > 1000


@pytest.mark.slow
@pytest.mark.timeout(1000)
def test_two_thousand_random_kills_harm_nobody_else(program):
    assert run(program("stress"), 4, 500, 2000, watchdog_s=900)["repairs"] > 0


@pytest.mark.parametrize("damage", ["records", "bytes", "early-reuse"])
def test_the_checks_catch_damage(program, damage):
    run(program("damage"), damage)
