"""The README and the manual, run and followed as written."""

import importlib
import inspect
import re
from pathlib import Path

import matplotlib
import pytest
import torch

import subnetlap as sl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))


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


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guide_shows_the_lines_of_its_script(page):
    """Guides download their models, so their scripts are run in their place."""
    module = re.search(r"^python -m (experiments\S+)", page.read_text("utf-8"), re.MULTILINE)[1]
    script = ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")
    known = {line.strip() for line in script.splitlines()}
    shown = [line.strip() for block in blocks(page) for line in block.splitlines()]
    settings = ("folder, ", "from experiments import")  # the script's come from its arguments
    others = [line for line in shown if line not in known and not line.startswith(settings)]
    assert shown and others == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES + GUIDES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    links = [(page.parent / target if target else page, anchor) for target, anchor in links]
    assert [target.name for target, _ in links if not target.exists()] == []
    assert [anchor for target, anchor in links if anchor and anchor not in anchors(target)] == []


def test_the_reference_has_an_entry_for_each_member_of_laplace():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    section = reference.split("## `sl.Laplace`")[1].split("\n## ")[0]
    entries = re.findall(r"^\| `(\w+)\(?([^`)]*)\)?` \|", section, re.MULTILINE)
    members = {name: each for name, each in vars(sl.Laplace).items() if not name.startswith("_")}
    assert {name: re.findall(r"\w+", arguments) for name, arguments in entries} == {
        name: list(inspect.signature(each).parameters)[1:] if callable(each) else []
        for name, each in members.items()
    }


def test_the_reference_lists_the_public_names():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in sl.__all__ if f"`sl.{name}" not in reference] == []
    modules = re.findall(r"^\| `sl\.([a-z_]+)` \| (.*) \|$", reference, re.MULTILINE)
    assert len(modules) == 7
    for module, names in modules:
        listed = re.findall(r"`(\w+)`", names.split(";")[0])
        assert sorted(listed) == sorted(importlib.import_module(f"subnetlap.{module}").__all__)


def test_the_map_of_the_code_names_things_that_exist():
    page = (ROOT / "docs" / "contributing.md").read_text("utf-8")
    paths = set(re.findall(r"`([\w/]+(?:/|\.py))`", page))
    assert [
        p for p in paths if not (ROOT / p).exists() and not (ROOT / "subnetlap" / p).exists()
    ] == []
    source = "".join(path.read_text("utf-8") for path in (ROOT / "subnetlap").rglob("*.py"))
    classes = set(re.findall(r"`([A-Z][a-z]\w+)[`.]", page))
    assert [name for name in classes if f"class {name}" not in source] == []
