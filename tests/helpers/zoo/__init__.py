"""Tiny seeded models, each named for the trap it sets.

`CASES` must match the oracle and `REFUSED` must raise an error that matches `.cause`. Both map
names to a `Case`:

    with CASES["gru"].build(device) as (model, x):
        indices = CASES["gru"].indices(model)
"""

from tests.helpers.zoo import (
    control_flow,
    example_axis,
    in_place,
    layers,
    libraries,
    precision,
    refused,
    reparametrised,
    sequences,
    sharing,
    wrappers,
)
from tests.helpers.zoo.case import ENGINES, Case, cases_in, randomise_norms, seeded

__all__ = ["CASES", "ENGINES", "REFUSED", "Case", "randomise_norms", "seeded"]

CASES = cases_in(
    layers,
    in_place,
    sharing,
    example_axis,
    reparametrised,
    sequences,
    control_flow,
    precision,
    wrappers,
    libraries,
)
REFUSED = cases_in(refused)
