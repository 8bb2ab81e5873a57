import functools
import shutil
import sys

import pytest
from c_programs import CC, CORE, HERE, SANITIZED, THREAD_SANITIZED, attempt, compile_each, run

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*"]


def builder(folder, flags):
    """Compiles the core, and returns a function that links named C files of this folder with it into a program."""
    objects = compile_each([*CC, *flags, "-O1"], [*CORE, HERE / "harness.c"], folder)

    @functools.cache
    def build(*names):
        run(*CC, *flags, *(HERE / f"{name}.c" for name in names), *objects, "-o", folder / names[0])
        return folder / names[0]

    return build


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """Builds a program over the core's debug build, under ASan and UBSan."""
    return builder(tmp_path_factory.mktemp("native"), SANITIZED)


@pytest.fixture(scope="session")
def race_command(tmp_path_factory):
    """Builds a program under ThreadSanitizer, and gives the command that runs it until the first report."""
    build = builder(tmp_path_factory.mktemp("races"), THREAD_SANITIZED)
    # Older versions of the sanitizer crash at start on kernels that randomize addresses with more than 28 bits. Some
    # containers forbid turning that off, and there we can only try.
    fixed_addresses = ["setarch", "-R"] if shutil.which("setarch") and attempt("setarch", "-R", "true")[0] == 0 else []
    return lambda name: ["env", "TSAN_OPTIONS=halt_on_error=1", *fixed_addresses, build(name)]
