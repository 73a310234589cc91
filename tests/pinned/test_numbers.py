"""Every public route gives the numbers, shapes, dtypes and warnings that were recorded for it."""

import numpy as np
import pytest

from tests.pinned import record
from tests.pinned.routes import ROUTES, TOLERANCES

ROUNDING = 1e-12
# An entry near zero is allowed the error of one that is this share of its tensor's largest.
SMALLEST_SHARE = 0.1


@pytest.fixture(scope="module")
def stored():
    return record.read()


def test_the_stored_cases_are_the_routes(stored):
    assert set(stored) == set(ROUTES)


@pytest.mark.parametrize("name", ROUTES)
def test_a_route_gives_its_recorded_numbers(name, stored):
    wanted = stored[name]
    found = record.run(name)
    assert found.layout == wanted.layout
    assert found.warnings == wanted.warnings
    for key, values in wanted.values.items():
        tolerance = TOLERANCES[name] if "float" in wanted.layout[key] else 0
        largest = np.abs(values[np.isfinite(values)]).max(initial=0)
        floor = tolerance * SMALLEST_SHARE * largest + ROUNDING
        np.testing.assert_allclose(found.values[key], values, tolerance, floor, err_msg=key)
