"""Runs each example as a user would, and checks the figures that it prints, but for the timings.

These tests download distilbert/distilgpt2. They use the GPU if torch sees one.
"""

import importlib.util
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
LIMIT_S = 600

pytestmark = pytest.mark.timeout(LIMIT_S + 30)
needs_transformers = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")


def run(example, *arguments):
    command = [sys.executable, EXAMPLES / f"{example}.py", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as program:
        try:
            output, errors = program.communicate(timeout=LIMIT_S)
        except BaseException:
            os.killpg(program.pid, signal.SIGKILL)
            raise
    print(output)
    assert program.returncode == 0 and "Traceback" not in errors, errors
    return output


def figures(output, row, pattern):
    """The numbers that stand for each # of `pattern`, in the line that starts with `row`."""
    match = re.search(f"^{re.escape(row)}.*?" + pattern.replace("#", r"(nan|\d[\d.e+-]*)"), output, re.MULTILINE)
    assert match, f"no {pattern!r} for {row!r}"
    return [float(number) for number in match.groups()]


@needs_transformers
def test_four_programs_serve_from_one_published_copy():
    output = run("serving")
    private, mapped, published = (
        figures(output, way, "#x .* differ by #$") for way in ("private copies", "memory-mapped", "zerolink_mp.attach")
    )
    assert private[0] > 3.8
    # On a GPU the figure includes the unused part of each slab.
    assert 0.9 < published[0] <= (2 if "GPU memory" in output else 1.1)
    assert private[1] == mapped[1] == published[1] == 0
    assert re.search(r"^torch\.multiprocessing", output, re.MULTILINE)


@needs_transformers
def test_the_pipeline_gives_the_logits_of_the_unsplit_model():
    output = run("pipeline", "--batches", "3")
    for module in ("torch.multiprocessing", "zerolink_mp"):
        assert figures(output, module, "unsplit model's by #$") == [0]


def test_training_learns_the_same_with_less_memory_in_its_workers():
    output = run("training", "--steps", "100")
    theirs, ours = (
        figures(output, module, "# MiB private in a worker, loss # -> #$")
        for module in ("torch.multiprocessing", "zerolink_mp")
    )
    assert ours[0] < theirs[0]
    assert ours[2] < ours[1] / 4
    assert figures(output, "Speed-up", "losses differ by #$") == [0]


def test_hogwild_workers_train_the_parents_model():
    output = run("hogwild", "--steps", "300")
    for module in ("torch.multiprocessing", "zerolink_mp"):
        untrained, trained = figures(output, module, "accuracy # -> #$")
        assert untrained < 0.3 and trained > 0.7
