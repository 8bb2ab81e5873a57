"""The C code as it is built for users: it compiles without a warning, and it can neither print nor abort."""

import re
import runpy

import pytest
from c_programs import CC, NATIVE, PYTHON, STRICT, compile_each, run, symbols


@pytest.fixture(scope="module")
def release_objects(tmp_path_factory):
    compiler = [*CC, *STRICT, "-O2", "-DNDEBUG", *PYTHON]  # as setuptools does, or Python's own headers would assert
    return compile_each(compiler, sorted(NATIVE.rglob("*.c")), tmp_path_factory.mktemp("release"))


def noisy_calls(objects):
    called = {name for found in objects for name in symbols(found, "-u")}
    return {
        name for name in called if re.fullmatch(r"_*(abort|assert_fail|exit|perror|f?puts|[df]?printf)(_chk)?", name)
    }


def test_every_file_compiles_cleanly(release_objects):
    assert release_objects


def test_only_the_debug_build_can_print_or_abort(release_objects, tmp_path):
    assert noisy_calls(release_objects) == set()
    assert "abort" in noisy_calls(compile_each([*CC, *STRICT, "-O2", "-DZL_DEBUG"], [NATIVE / "pool/lock.c"], tmp_path))


def test_no_file_counts_on_a_signed_char():
    """It is unsigned on Arm."""
    run(*CC, *STRICT, *PYTHON, "-funsigned-char", "-fsyntax-only", *sorted((NATIVE / "python").glob("*.c")))


def test_a_distributions_flags_make_no_cleanup_run_in_a_thread_that_python_ends(monkeypatch, tmp_path):
    def cleans_up_while_unwinding(target, *flags):
        run(*CC, *STRICT, *PYTHON, "-fexceptions", *flags, "-c", NATIVE / "python/channel.c", "-o", target)
        return "__gcc_personality_v0" in symbols(target, "-u")

    monkeypatch.chdir(NATIVE.parent)
    assert cleans_up_while_unwinding(tmp_path / "theirs.o")
    assert not cleans_up_while_unwinding(tmp_path / "ours.o", *runpy.run_path("_native/build.py")["UNWINDING"])
