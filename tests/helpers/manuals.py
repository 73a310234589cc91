"""The Python blocks of the manual, today's and those of each release."""

import re
from pathlib import Path

import matplotlib
import torch

RELEASES = Path(__file__).parents[1] / "data" / "manuals"
MODULES = "botorch gradients laplace_torch likelihoods metrics nn plot select".split()  # noqa: SIM905


def blocks_in(text):
    return tuple(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def released_pages(release):
    """The blocks of each page of that release's manual, by the page's path."""
    text = (RELEASES / f"{release}.md").read_text("utf-8")
    _, *parts = re.split(r"^## (\S+\.md)$", text, flags=re.MULTILINE)
    return {path: blocks_in(page) for path, page in zip(parts[::2], parts[1::2], strict=True)}


def run_blocks(blocks, page, **known):
    """Run a page's blocks as one program that starts with the `known` names. Returns its names."""
    matplotlib.use("agg")
    namespace = {"__name__": "__main__", **known}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for block in blocks:
            exec(compile(block, page, "exec"), namespace)
    return namespace
