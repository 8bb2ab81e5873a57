"""Compile the stand-ins, and give the environment in which a process uses them."""

import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
DRIVER = "libcuda.so.1"
RUNTIME = "libcudart_standin.so"
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-g", "-Wall", "-fPIC", "-shared", "-pthread", "-Wl,-Bsymbolic-functions"]


def build(directory):
    """Put both libraries in a folder under `directory`, unless these sources were built there, and return it."""
    sources = sorted(SOURCES.glob("*.[ch]"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, Path(__file__)])).hexdigest()
    output = Path(directory).absolute() / digest[:16]
    output.mkdir(parents=True, exist_ok=True)
    runtime = SOURCES / "runtime.c"
    driver = [path for path in sources if path.suffix == ".c" and path != runtime]
    _compile(output / DRIVER, [*driver, "-ldl", f"-Wl,-soname,{DRIVER}"])
    _compile(output / RUNTIME, [runtime, output / DRIVER, "-Wl,-rpath,$ORIGIN"])
    return output


def _compile(library, arguments):
    if library.exists():
        return
    compiler = shlex.split(os.environ.get("CC", "cc"))
    # Renamed into place, so that a concurrent test run never loads half a library.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        partial = Path(scratch, library.name)
        subprocess.run([*compiler, *FLAGS, *arguments, "-o", partial], check=True)
        partial.replace(library)


def environment(libraries, machine, *, runtime):
    """The variables for a process on the stand-ins. Those with the same `machine` folder share their devices."""

    def prepended(name, path):
        return os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))

    variables = {
        "CUDA_STANDIN_DIR": str(machine),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "LD_LIBRARY_PATH": prepended("LD_LIBRARY_PATH", libraries),
    }
    if runtime:
        variables["LD_PRELOAD"] = prepended("LD_PRELOAD", libraries / RUNTIME)
    return variables
