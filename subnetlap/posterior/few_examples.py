"""Noticing Kronecker factors on so few examples that the evidence and updates go wrong.

The true curvature has a direction for each output seen. Kronecker factors have one for each example
and unit, in every layer, so they take the data to have settled far more weights than it can.
"""

from ..errors import warn
from .state import FitState

FEW_EXAMPLES = 1000
_FEW_OUTPUTS = 10_000  # of all examples; with more, no exact posterior is within reach


def warn_of_few_examples(state: FitState, harm: str) -> None:
    """Warn if the posterior is such a one. `harm` says what then goes wrong in the caller's job."""
    totals = state.totals
    if totals.examples > FEW_EXAMPLES or totals.outputs > _FEW_OUTPUTS:
        return
    units = state.curvature.rank_per_example()
    # Outputs go uncounted without targets, and then a lone layer is taken to be the last.
    has_more_units = sum(units) * totals.examples > totals.outputs and not state.no_evidence
    if len(units) > 1 or has_more_units:
        warn(
            f"Kronecker factors are poor on only {totals.examples:,} examples: {harm}. Fit with "
            'structure="gram", which is exact, and cheap where the examples are few.'
        )
