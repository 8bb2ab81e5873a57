"""No bytes from outside crash a reader, or get a block that they do not name."""

import pytest
from c_programs import CORE, HERE, SANITIZED, require, run


def test_seeded_inputs_are_refused_or_read_exactly(program):
    accepted = run(program("fuzz_driver", "fuzz_target"), 1, 100_000)
    assert min(accepted["views"], accepted["claims"], accepted["opens"]) > 500


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_minute_of_libfuzzer_finds_nothing(tmp_path):
    require("clang")
    sources = [*CORE, HERE / "harness.c", HERE / "fuzz_target.c"]
    run("clang", *SANITIZED, "-O1", "-fsanitize=fuzzer", *sources, "-o", tmp_path / "fuzz")
    run(tmp_path / "fuzz", "-max_total_time=60", "-max_len=512", "-print_final_stats=1", cwd=tmp_path)
