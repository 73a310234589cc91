"""The README and the manual, run and followed as written."""

import importlib
import re
from pathlib import Path

import matplotlib
import pytest
import torch

import subnetlap as sl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    namespace = {"__name__": "__main__"}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for block in blocks(page):
            exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_the_public_names():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in sl.__all__ if f"`sl.{name}" not in reference] == []
    modules = re.findall(r"^\| `sl\.([a-z_]+)` \| (.*) \|$", reference, re.MULTILINE)
    assert len(modules) == 7
    for module, names in modules:
        listed = re.findall(r"`(\w+)`", names.split(";")[0])
        assert sorted(listed) == sorted(importlib.import_module(f"subnetlap.{module}").__all__)
