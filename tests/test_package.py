"""The package as a whole: its number, and what importing it loads."""

import re
import subprocess
import sys
from pathlib import Path

import subnetlap as sl
from subnetlap.storage.container import VERSION

ROOT = Path(__file__).parent.parent
SLOW_TO_IMPORT = {"botorch", "laplace", "matplotlib", "pandas", "scipy.optimize", "scipy.stats"}


def test_importing_the_package_loads_no_optimiser_and_no_extra():
    code = "import sys, subnetlap; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "subnetlap" in loaded
    assert SLOW_TO_IMPORT & set(loaded) == set()


def test_the_table_of_releases_ends_with_this_one():
    page = (ROOT / "docs" / "saving.md").read_text("utf-8")
    release, reads = re.findall(r"^\| (\d+\.\d+\.\d+)[^|]*\| ([\d, ]+) \|", page, re.MULTILINE)[-1]
    assert release == sl.__version__
    assert reads.split(", ") == [str(version) for version in range(1, VERSION + 1)]
