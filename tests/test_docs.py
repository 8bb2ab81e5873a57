"""The manual's code samples run, its links lead somewhere, and it lists the whole public surface."""

import re
from pathlib import Path

import pytest
import torch.multiprocessing
from support import mp, run_script

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# The samples on these pages need Ray, a GPU or other libraries, and run with those suites.
RUN_ELSEWHERE = {"ray.md", "gpu.md", "frameworks.md"}

SAMPLES = [
    pytest.param(sample, id=f"{page.stem}-{number}")
    for page in PAGES
    if page.name not in RUN_ELSEWHERE
    for number, sample in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_sample_runs(sample):
    """`run_script` fails on an exit status other than 0, and on anything written to stderr."""
    run_script(sample, env={"KINETO_LOG_LEVEL": "6"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.(?:pyi?|[ch]))?)`", page.read_text())
    folders = [ROOT, ROOT / "zerolink_mp", ROOT / "_native"]
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []


def test_the_reference_lists_every_name_of_our_own():
    ours = {name for name in mp.__all__ if not hasattr(torch.multiprocessing, name)}
    reference = (ROOT / "docs/api.md").read_text()
    assert {name for name in ours if not re.search(rf"`{name}[`(]", reference)} == set()
