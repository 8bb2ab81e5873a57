"""Spin visits every state of the lease protocol in leases.pml."""

import re
import shutil

import pytest
from c_programs import CC, HERE, attempt, require, run


def verify(folder, *macros):
    require("spin")
    shutil.copy(HERE / "leases.pml", folder)  # the verifier writes its trail beside the model
    run("spin", *(f"-D{macro}" for macro in macros), "-a", "leases.pml", cwd=folder)
    run(*CC, "-w", "-DSAFETY", "-o", "pan", "pan.c", cwd=folder)
    report = attempt(folder / "pan", "-m1000000", "-w21", "-n", cwd=folder)[1]
    print(report)
    return report


def test_no_order_of_steps_and_deaths_breaks_a_lease(tmp_path):
    report = verify(tmp_path)
    assert "errors: 0" in report
    assert not re.search("not completed|too small|out of memory", report)
    assert int(re.search(r"(\d+) states, stored", report)[1]) > 10_000


@pytest.mark.parametrize("flaw", ["NO_UNDO", "NO_GENERATION", "TICKET_FIRST", "CHILD_HOLDS_LATE", "DROP_STANDS"])
def test_the_model_fails_without_each_rule(tmp_path, flaw):
    assert "pan:1: assertion violated" in verify(tmp_path, f"BROKEN_{flaw}")
