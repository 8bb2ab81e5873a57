"""Has ``startup/sitecustomize.py`` run in each new interpreter that descends from this one. A fork needs nothing."""

import multiprocessing.spawn
import os
import runpy
from pathlib import Path
from typing import Any

from .._base.calls import Call

_FOLDER = Path(__file__).parent / "startup"


def add_to_python_path(folder: str) -> None:
    path = os.environ.get("PYTHONPATH")
    others = [entry for entry in path.split(os.pathsep) if entry != folder] if path else []
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *others])


def export() -> None:
    """For any program that inherits the environment, such as a rank of torchrun."""
    add_to_python_path(str(_FOLDER))


def add_to_preparation() -> None:
    """For a child of multiprocessing that does not: its fork server may be running already, or Python may have -I."""
    get_preparation_data = multiprocessing.spawn.get_preparation_data

    def with_startup(name: str) -> dict[str, Any]:
        data = get_preparation_data(name)
        # The child would take the parent's path only after it has loaded this, and may need it to find the package.
        set_path = Call(setattr, Call(__import__, "sys"), "path", data["sys_path"])
        return {**data, "zerolink_mp.install": (set_path, Call(runpy.run_path, str(_FOLDER / "sitecustomize.py")))}

    multiprocessing.spawn.get_preparation_data = with_startup
