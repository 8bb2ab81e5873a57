"""Installs the sdist, the wheel and the git URL, each into a clean environment, and runs the main example there.

`tox -e package` runs this. The environments borrow torch from the calling one, to save three large installs.
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command, cwd):
    print("$", *command, flush=True)
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def check_wheel(wheel):
    assert "-cp311-abi3-" in wheel.name, wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert {"zerolink_mp/_native.abi3.so", "zerolink_mp/py.typed"} <= set(names)
    strays = [name for name in names if not name.startswith(("zerolink_mp/", "zerolink_mp-", "_zerolink_mp_"))]
    assert not strays, strays


def check_install(source, home):
    venv.create(home)
    python = home / "bin/python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", source, cwd=home)
    assert (packages / "zerolink_mp/_native.abi3.so").exists()
    output = run(python, shutil.copy(ROOT / "examples/quickstart.py", home), cwd=home)
    print(output)
    assert "on the C path" in output
    (home / "program.py").write_text("import multiprocessing; print(type(multiprocessing.Queue()))")
    assert "zerolink_mp" in run(home / "bin/zerolink", "run", "program.py", cwd=home)


def main():
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        # `build` makes the wheel from the sdist.
        run(sys.executable, "-m", "build", "--outdir", work, ROOT, cwd=work)
        (sdist,), (wheel,) = work.glob("*.tar.gz"), work.glob("*.whl")
        check_wheel(wheel)
        for kind, source in {"sdist": sdist, "wheel": wheel, "git": f"git+{ROOT.as_uri()}"}.items():
            check_install(source, work / kind)


if __name__ == "__main__":
    main()
