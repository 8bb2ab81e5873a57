"""A stopped process that has the pool's lock need not hold up the others."""

from c_programs import run


def test_a_release_and_a_look_at_a_queue_do_not_wait(program):
    run(program("busy_lock"), "never-waits")


def test_a_call_that_gives_up_changes_nothing(program):
    run(program("busy_lock"), "gives-up")


def test_a_child_that_was_forked_without_the_lock_keeps_what_it_inherited(program):
    run(program("busy_lock"), "fork")


def test_giving_back_records_spares_a_drop_that_is_under_way(program):
    run(program("busy_lock"), "slow-drop")
