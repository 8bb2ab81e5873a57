import functools
import os
import shutil
import sys
from pathlib import Path

import pytest
from c_programs import CC, CORE, HERE, SANITIZED, THREAD_SANITIZED, attempt, compile_each, run

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*"]


def builder(folder, flags, *sources):
    """Compiles the core, and returns a function that links named C files of this folder with it into a program."""
    objects = compile_each([*CC, *flags, "-O1"], [*CORE, HERE / "harness.c", *sources], folder)

    @functools.cache
    def build(*names):
        run(*CC, *flags, *(HERE / f"{name}.c" for name in names), *objects, "-o", folder / names[0])
        return folder / names[0]

    return build


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """Builds a program over the core's debug build, under ASan and UBSan.

    If ZEROLINK_TEST_COVERAGE names a folder, the programs are built in its subfolder ``programs`` with gcov's counters.
    """
    if not (coverage := os.environ.get("ZEROLINK_TEST_COVERAGE")):
        return builder(tmp_path_factory.mktemp("native"), SANITIZED)
    folder = Path(coverage).absolute() / "programs"
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.gc[dn][ao]"):
        stale.unlink()
    return builder(folder, [*SANITIZED, "--coverage", "-fprofile-update=atomic"], HERE / "gcov_exit.c")


@pytest.fixture(scope="session")
def race_command(tmp_path_factory):
    """Builds a program under ThreadSanitizer, and gives the command that runs it until the first report."""
    build = builder(tmp_path_factory.mktemp("races"), THREAD_SANITIZED)
    # Older versions of the sanitizer crash at start on kernels that randomize addresses with more than 28 bits. Some
    # containers forbid turning that off, and there we can only try.
    fixed_addresses = ["setarch", "-R"] if shutil.which("setarch") and attempt("setarch", "-R", "true")[0] == 0 else []
    return lambda name: ["env", "TSAN_OPTIONS=halt_on_error=1", *fixed_addresses, build(name)]
