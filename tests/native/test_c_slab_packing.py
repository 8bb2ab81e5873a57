"""A slab's large blocks lie across the runs of its heap."""

from c_programs import run


def test_blocks_of_any_size_leave_a_slab_of_any_size_whole(program):
    run(program("slab_packing"), "churn")


def test_a_block_finds_a_hole_of_just_its_size(program):
    run(program("slab_packing"), "exact-holes")


def test_the_longest_change_fits_the_journal(program):
    run(program("slab_packing"), "longest-change")


def test_a_death_at_any_step_loses_no_page(program):
    assert run(program("slab_packing"), "deaths")["deaths"] >= 50
