"""Past each hard limit comes a refusal that changes nothing."""

import pytest
from c_programs import run


@pytest.mark.parametrize("limit", ["members", "blocks", "tickets", "space", "bytes", "pools"])
def test_a_full_pool_refuses_and_stays_usable(program, limit):
    run(program("hard_limits"), limit)


def test_a_child_that_finds_no_membership_keeps_what_it_inherited(program):
    run(program("hard_limits"), "fork")


def test_no_change_outgrows_the_journal(program):
    assert run(program("hard_limits"), "journal")["entries"] > 100
