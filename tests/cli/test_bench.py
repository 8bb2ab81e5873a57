"""The bench command and the quickstart example work, and refuse to mislead. Speed is never asserted."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

from zerolink_mp._cli import main
from zerolink_mp._cli.bench import runner
from zerolink_mp._cli.bench.process import MeasurementError
from zerolink_mp._cli.bench.results import print_results
from zerolink_mp._cli.bench.rows import OURS, ROWS, STREAMS, TORCH, Figure, Row
from zerolink_mp._cli.bench.workloads.payloads import PAGE_BYTES, CorruptMessageError, NewTensor, tensor_bytes
from zerolink_mp._cli.bench.workloads.transports import Torch, UnfairMeasurementError, Zerolink

QUICKSTART = Path(__file__).parents[2] / "examples" / "quickstart.py"


def python(*arguments, **environment):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment)


def plan_of(rows, contestants=(TORCH, OURS), rounds=1, **options):
    return runner.Plan(tuple(rows), contestants, rounds, repeat_all=False, quick=True, **options)


def test_json_has_both_sides_and_their_ratio_without_numpy(tmp_path):
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError(\"No module named 'numpy'\", name='numpy')")
    rows = ("queue-4k", "dataloader", "fragmentation")
    run = python("-m", "zerolink_mp", "bench", "--quick", "--json", "--rows", *rows, PYTHONPATH=str(tmp_path))
    assert run.returncode == 0, run.stderr
    queue, loader, pool, power_of_two = json.loads(run.stdout)["results"]
    assert (queue["row"], loader["row"]) == ("queue-4k", "dataloader")
    for result in (queue, loader):
        assert result["speedup"] == pytest.approx(result["medians"]["torch"] / result["medians"]["zerolink_mp"])
    assert pool["medians"]["zerolink_mp"] >= 1
    assert 1 <= power_of_two["medians"]["zerolink_mp"] < 2


@pytest.mark.long
def test_no_speedup_is_reported_off_the_c_path(monkeypatch, capsys):
    monkeypatch.setenv("ZEROLINK_DISABLE", "1")
    assert main(["bench", "--quick", "--rows", "queue-4k"]) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert "not the C path" in output.err
    assert "ZEROLINK_DISABLE" in output.err


def test_one_fallback_refuses_the_run(monkeypatch):
    monkeypatch.setattr(Zerolink, "mp", SimpleNamespace(stats=lambda: SimpleNamespace(fallbacks=1)))
    with pytest.raises(UnfairMeasurementError, match="not the C path"):
        Zerolink().audit_run()


def test_torch_is_not_measured_in_a_process_that_imported_us():
    with pytest.raises(UnfairMeasurementError, match="zerolink_mp was imported"):
        Torch().audit_run()


@pytest.mark.long
def test_a_failing_sender_is_reported_instead_of_awaited(tmp_path):
    (tmp_path / "broken.py").write_text(
        "from workloads.queues import stream\n"
        "def negative_size(transport, effort):\n"
        "    return stream(transport, effort, size_bytes=-1, depth=1)\n"
    )
    row = Row("broken", "broken:negative_size", (Figure("Broken"),))
    with pytest.raises(MeasurementError, match=r"(?s)broken under torch failed.*negative dimension"):
        runner.run_plan(plan_of([row], (TORCH,), import_paths=(tmp_path,)))


@pytest.mark.parametrize("offset", [0, PAGE_BYTES, 2 * PAGE_BYTES, -1])
def test_the_receiver_notices_any_wrong_page(offset):
    payload = NewTensor(2 * PAGE_BYTES + 100)
    tensor, check = payload.maker()(7), payload.checker(tensor_bytes)
    check(tensor, 7)
    tensor[offset] = 0
    with pytest.raises(CorruptMessageError):
        check(tensor, 7)


def test_the_receiver_notices_a_stale_or_short_message():
    payload = NewTensor(PAGE_BYTES)
    tensor, check = payload.maker()(7), payload.checker(tensor_bytes)
    for message, index in ((tensor, 8), (tensor[:-1], 7), (torch.empty(0), 7)):
        with pytest.raises(CorruptMessageError):
            check(message, index)


def test_rounds_interleave_and_give_medians():
    order = []
    seconds = {TORCH: iter([90.0, 10.0, 20.0]), OURS: iter([1.0, 9.0, 2.0])}

    def run_heat(plan, row, entrants):
        order.extend(entrants)
        return [(entrant, {"seconds": next(seconds[entrant])}) for entrant in entrants]

    (result,) = runner.run_plan(plan_of(STREAMS[:1], rounds=3), run_heat)
    assert order == [TORCH, OURS, OURS, TORCH, TORCH, OURS]
    assert result.speedup == 10


def test_every_row_fits_on_one_line_of_80_columns():
    results = [
        runner.Result(row, figure, {name: [0.1234] for name in row.contestants})
        for row in ROWS
        for figure in row.figures
    ]
    output = io.StringIO()
    print_results(Console(file=output, width=80), plan_of(ROWS), results)
    for result in results:
        assert re.search(rf"^{re.escape(result.figure.label)} .*\dx *$", output.getvalue(), re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "remedy"), [(["--rows", "queue-4"], "queue-4k"), (["--rounds", "0"], "1 or more")]
)
def test_a_bad_option_says_what_is_accepted(capsys, arguments, remedy):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert remedy in capsys.readouterr().err


def test_quickstart_prints_its_speedup_on_the_c_path():
    run = python(QUICKSTART)
    assert run.returncode == 0, run.stderr
    assert re.search(r"Speed-up: [\d.]+x, on the C path", run.stdout)
