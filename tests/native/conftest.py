import functools
import sys

import pytest
from c_programs import CC, CORE, HERE, SANITIZED, compile_each, run

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*"]


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """Builds the named C files of this folder into a program over the core's debug build, under ASan and UBSan."""
    folder = tmp_path_factory.mktemp("native")
    objects = compile_each([*CC, *SANITIZED, "-O1"], [*CORE, HERE / "harness.c"], folder)

    @functools.cache
    def build(*names):
        run(*CC, *SANITIZED, *(HERE / f"{name}.c" for name in names), *objects, "-o", folder / names[0])
        return folder / names[0]

    return build
