"""``resident_bytes`` is what the kernel really holds."""

import mmap
import re
from pathlib import Path

import pytest
from c_programs import run

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")

pytestmark = pytest.mark.skipif(
    mmap.PAGESIZE != 4096
    or (HUGE_PAGES.exists() and bool(re.search(r"\[(always|within|force)", HUGE_PAGES.read_text()))),
    reason="this kernel gives shared memory in larger pages than the pool counts",
)


@pytest.mark.parametrize("case", ["churn-without-cache", "churn-with-cache"])
def test_the_count_follows_the_kernel_and_keeps_to_the_cache_limit(program, case):
    run(program("residency"), case)


def test_pages_warmed_during_a_trim_still_go_back(program):
    run(program("residency"), "trim-during-growth")


def test_pages_that_a_death_left_uncounted_still_go_back(program):
    run(program("residency"), "death-after-a-trim")


def test_a_punch_keeps_to_the_free_pages_of_its_range(program):
    run(program("residency"), "punch-within-a-range")


def test_a_run_with_one_cold_page_is_not_warm(program):
    run(program("residency"), "warmth")


def test_a_small_block_can_have_the_pages_of_a_freed_large_one(program):
    run(program("residency"), "small-after-large")


def test_slow_huge_pages_are_put_off_and_made_later(program):
    figures = run(program("residency"), "slow-huge-pages")
    if not figures["has_huge_pages"]:
        pytest.skip("this kernel cannot collapse shared memory")
    assert figures["put_off"] >= 1


def test_a_reserve_goes_between_blocks_where_no_run_is_long_enough(program):
    run(program("residency"), "scattered-reserve")
