"""Run one side of one program, and refuse the figures unless it was what it claims to be and gave the right result."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import process_tree
from catalogue import STOCK, Program

from zerolink_mp._cli.bench.process import ONE_THREAD, MeasurementError
from zerolink_mp._cli.bench.rows import Contestant

_HERE = Path(__file__).resolve().parent
# What the `zerolink` script does. `python -m zerolink_mp run` would import torch before it starts the program.
_SWITCH = ("-c", "import _zerolink_mp_command as command; raise SystemExit(command.main())", "run")
_TIMEOUT_SECONDS = 300
_LOG_LINES = 25


class Trials:
    """All the runs of one program, on one input."""

    def __init__(self, program: Program, arguments: list[str]) -> None:
        self._program, self._arguments = program, arguments
        self._first: tuple[Contestant, list[float]] | None = None

    def run(self, side: Contestant) -> dict[str, float]:
        program = self._program
        switch = () if side in STOCK or program.imports_us else _SWITCH
        command = [sys.executable, *switch, str(_HERE / program.script), *self._arguments, *program.flags[side.name]]
        with (
            tempfile.TemporaryDirectory() as scratch,
            tempfile.TemporaryFile("w+", errors="replace") as output,
            tempfile.TemporaryFile("w+", errors="replace") as errors,
        ):
            env = {**os.environ, **ONE_THREAD, "TMPDIR": scratch}
            env.pop("PYTHONDONTWRITEBYTECODE", None)  # or a checkout would be compiled at each start, and torch not
            usage = process_tree.measure(command, env, output, errors, _TIMEOUT_SECONDS)
            output.seek(0)
            errors.seek(0)
            if usage.status:
                what = f"ended with status {usage.status} after {usage.wall_seconds:.0f} of {_TIMEOUT_SECONDS} s"
                raise self._failure(side, f"{what}. Its last errors:\n{''.join(errors.readlines()[-_LOG_LINES:])}")
            report = json.loads(output.readlines()[-1])
        self.check(side, report)
        return report["seconds"] | {
            "wall": usage.wall_seconds,
            "cpu": usage.user_seconds + usage.system_seconds,
            "system": usage.system_seconds,
            "memory": usage.peak_bytes,
        }

    def check(self, side: Contestant, report: dict[str, Any]) -> None:
        pool, result = report["pool"], report["result"]
        if side in STOCK:
            if pool is not None:
                raise self._failure(side, "imported zerolink_mp. Do not start this benchmark under `zerolink run`.")
        elif pool is None or not pool["is_on"]:
            raise self._failure(side, "ran without the pool. Unset ZEROLINK_DISABLE, and see `zerolink doctor`.")
        elif pool["fallbacks"]:
            raise self._failure(side, f"did not keep to the usual path: {pool['fallbacks']}.")
        if result is None:
            return
        self._first = other, expected = self._first or (side, result)
        if len(result) != len(expected):
            raise self._failure(side, f"gave {len(result)} numbers, and {len(expected)} under {other.name}.")
        for place, (found, wanted) in enumerate(zip(result, expected, strict=True)):
            if not abs(found - wanted) <= self._program.tolerance:
                raise self._failure(side, f"gave {found} as number {place}, and {wanted} under {other.name}.")

    def _failure(self, side: Contestant, what: str) -> MeasurementError:
        return MeasurementError(f"{self._program.name} under {side.name} {what}")
