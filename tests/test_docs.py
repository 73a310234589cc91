"""The README and the manual, run and followed as written, and the code of released manuals."""

import hashlib
import re
from pathlib import Path

import pytest

import subnetlap as sl
from tests.helpers.manuals import MODULES, RELEASES, blocks_in, released_pages, run_blocks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
# For each release, how the SHA-256 of its file in tests/data/manuals/ begins.
RELEASED = {"f54625a": "5f3053148bcd5b78", "7e236eb": "3e8fc122ac364a37"}
GIVEN_BY_CALLS = "evaluation.Report", "monitoring.Monitor", "adaptation.report.ShiftReport"


def blocks(page):
    return blocks_in(page.read_text("utf-8"))


def programs():
    """Each page's name, today's and released, by its blocks. Pages that are alike count once."""
    names = {blocks(page): page.name for page in PAGES if blocks(page)}
    for release in RELEASED:
        for path, code in released_pages(release).items():
            if "guides" not in path:  # tests/experiments/ has stand-ins for their downloads
                names.setdefault(code, f"{release}-{Path(path).name}")
    return names


PROGRAMS = programs()


@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
@pytest.mark.parametrize("code", PROGRAMS, ids=PROGRAMS.get)
def test_the_code_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(code, PROGRAMS[code])


@pytest.mark.parametrize("release", RELEASED)
def test_a_released_manual_is_as_it_was(release):
    text = (RELEASES / f"{release}.md").read_text("utf-8")
    assert hashlib.sha256(text.encode()).hexdigest().startswith(RELEASED[release])
    assert sum(released_pages(release).values(), ()) == blocks_in(text)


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


def test_the_reference_lists_each_public_name_once():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    listed = re.findall(r"^::: subnetlap\.(\S+)$(?!\n +options)", reference, re.MULTILINE)
    public = [name for name in sl.__all__ if name not in MODULES]
    public += [f"{module}.{name}" for module in MODULES for name in getattr(sl, module).__all__]
    assert sorted(listed) == sorted([*public, *GIVEN_BY_CALLS, "__version__"])


@pytest.mark.parametrize("name", ["contributing.md", "file-format.md"])
def test_a_page_about_the_code_names_things_that_exist(name):
    page = (ROOT / "docs" / name).read_text("utf-8")
    paths = set(re.findall(r"`([\w/]+(?:/|\.py))`", page))
    assert [
        p for p in paths if not (ROOT / p).exists() and not (ROOT / "subnetlap" / p).exists()
    ] == []
    source = "".join(path.read_text("utf-8") for path in (ROOT / "subnetlap").rglob("*.py"))
    classes = set(re.findall(r"`([A-Z][a-z]\w+)[`.]", page))
    assert [name for name in classes if f"class {name}" not in source] == []
