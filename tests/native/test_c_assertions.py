"""The debug build stops at a broken invariant, and says which."""

import signal

import pytest
from c_programs import attempt

# For each case of misuse.c, a part of the condition that must fail.
CONDITIONS = {
    "no-lock": "zl_locked_header == ",
    "other-thread": "zl_locked_header == ",
    "lock-order": "!zl_locked_header",
    "journal": "length < ZL_JOURNAL_ENTRIES",
    "underflow": "(block->references) >= (1)",
    "no-lease": "leases[block] > 0",
    "free-slot": "!(span->free_slots & zl_bit(slot))",
    "link": "*link == page",
    "tag": "tag == (ZL_RUN_FREE | order)",
    "queue-length": "!queue->length == !ticket",
}


@pytest.mark.parametrize("case", CONDITIONS)
def test_a_broken_invariant_aborts_the_debug_build(program, case):
    status, output = attempt(program("misuse"), case)
    assert status == -signal.SIGABRT
    assert CONDITIONS[case] in output.partition("assertion failed: ")[2]
