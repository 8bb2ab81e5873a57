"""Run this folder's tests on a machine that has torch, pytest and a C compiler, but no package index.

On a machine that has an index, fill a folder with wheels for the other machine's Python and processor:

    python tests/cuda/run_offline.py fetch WHEELS --python-version 3.12

Take that folder and this checkout across, and there:

    python tests/cuda/run_offline.py test WHEELS [pytest's arguments]
    python tests/cuda/run_offline.py bench WHEELS [the bench command's arguments]

The tier is gpu unless ZEROLINK_TEST_CUDA says otherwise. Everything is unpacked and built in a temporary folder, so
neither the interpreter's packages nor the checkout change.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCES = ("_native", "zerolink_mp", "tests", "setup.py", "pyproject.toml", "README.md", "LICENSE")
# These are fetched without dependencies, so all are listed: pytest's plugins would otherwise bring a second pytest.
# cuda-bindings is left out, because a CUDA build of torch installs it.
BUILD = ("setuptools>=77", "cffi>=1.17", "pycparser")
RUN = ("psutil>=5.9", "rich>=13", "markdown-it-py", "mdurl", "pygments", "pytest-forked", "pytest-timeout", "py")


def fetch(wheels, python_version, machine):
    platforms = [f"--platform={tag}_{machine}" for tag in ("manylinux_2_28", "manylinux_2_17", "manylinux2014")]
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={python_version}", f"--dest={wheels}", *platforms]
    return subprocess.call([sys.executable, "-m", "pip", "download", *options, *BUILD, *RUN])


def run(wheels, arguments):
    if not (files := sorted(wheels.glob("*.whl"))):
        return f"There are no wheels in {wheels}. Fill it with: {Path(__file__).name} fetch {wheels}"
    with tempfile.TemporaryDirectory(prefix="zerolink-offline-") as scratch:
        packages, copy = Path(scratch, "packages"), Path(scratch, "checkout")
        for file in files:
            with zipfile.ZipFile(file) as wheel:
                wheel.extractall(packages)
        for source in (CHECKOUT / name for name in SOURCES):
            if source.is_dir():
                shutil.copytree(source, copy / source.name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
            else:
                shutil.copy(source, copy)
        paths = filter(None, [str(copy), str(packages), os.environ.get("PYTHONPATH")])
        environment = {"ZEROLINK_TEST_CUDA": "gpu", **os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        for command in (["setup.py", "--quiet", "build_ext", "--inplace"], arguments):
            if status := subprocess.call([sys.executable, *command], cwd=copy, env=environment):
                return status
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("fetch", "test", "bench"))
    parser.add_argument("wheels", type=Path)
    parser.add_argument("--python-version", default="{}.{}".format(*sys.version_info), help="for fetch")
    parser.add_argument("--machine", default=platform.machine(), help="for fetch: x86_64 or aarch64")
    options, rest = parser.parse_known_args()
    if options.action == "fetch":
        if rest:
            parser.error(f"fetch does not take {' '.join(rest)}")
        return fetch(options.wheels, options.python_version, options.machine)
    if options.action == "bench":
        return run(options.wheels, ["-m", "zerolink_mp", "bench", "--device", "cuda", *rest])
    return run(options.wheels, ["-m", "pytest", "tests/cuda", *rest])


if __name__ == "__main__":
    sys.exit(main())
