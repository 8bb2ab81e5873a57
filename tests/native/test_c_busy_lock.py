"""A stopped process that has the pool's lock need not hold up the others."""

import pytest
from c_programs import attempt, run

needs_namespaces = pytest.mark.skipif(
    attempt("sh", "-c", "unshare --pid --fork true")[0] != 0, reason="this user cannot make a PID namespace"
)


def test_a_release_and_a_look_at_a_queue_do_not_wait(program):
    run(program("busy_lock"), "never-waits")


def test_a_call_that_gives_up_changes_nothing(program):
    run(program("busy_lock"), "gives-up")


def test_a_child_that_was_forked_without_the_lock_keeps_what_it_inherited(program):
    run(program("busy_lock"), "fork")


def test_giving_back_records_spares_a_drop_that_is_under_way(program):
    run(program("busy_lock"), "slow-drop")


@needs_namespaces
def test_a_waiter_with_the_owners_thread_id_does_not_free_the_lock_when_it_is_killed(program):
    run(program("busy_lock"), "namesake")


@needs_namespaces
def test_a_storm_of_kills_among_containers_never_gives_the_lock_two_owners(program):
    seen = run(program("busy_lock"), "containers")
    assert seen["repairs"] > 0 and seen["gates"] < 10
