"""The C code compiles without a warning, as it is built for users."""

import shutil

import pytest
from c_programs import CC, CORE, NATIVE, PYTHON, STRICT, compile_each


def test_every_file_compiles_cleanly(tmp_path):
    assert compile_each([*CC, *STRICT, "-O2", *PYTHON], sorted(NATIVE.rglob("*.c")), tmp_path)


def test_the_core_compiles_cleanly_for_arm64(tmp_path):
    compiler = "aarch64-linux-gnu-gcc"
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    assert compile_each([compiler, *STRICT, "-O2"], CORE, tmp_path)
