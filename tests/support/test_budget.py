"""The shares of memory_limit add up, and none is forgotten."""

from pathlib import Path

import pytest

import subnetlap as sl
from subnetlap.support import budget

SHARES = {name: share for name, share in vars(budget).items() if isinstance(share, budget.Share)}


@pytest.mark.parametrize("step", budget.HELD_TOGETHER)
def test_what_a_step_holds_at_once_stays_within_the_promise(step):
    assert sum(share.fraction for share in budget.HELD_TOGETHER[step]) <= budget.MOST_HELD


@pytest.mark.parametrize("name", SHARES)
def test_each_share_is_used_and_counted(name):
    sources = (path.read_text("utf-8") for path in Path(sl.__file__).parent.rglob("*.py"))
    assert any(f"budget.{name}." in source for source in sources)
    counted = (share for step in budget.HELD_TOGETHER.values() for share in step)
    assert any(share is SHARES[name] for share in counted)
