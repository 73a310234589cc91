"""What printing a posterior shows: its settings, what `fit` chose, and each layer's block."""

from ..likelihoods.registry import label_of
from ..posterior.state import FitState
from ..prediction.views import AnyCalibration


def describe(state: FitState, calibration: AnyCalibration | None) -> str:
    """The text that printing a posterior shows."""
    facts = [
        label_of(state.likelihood),
        f"{len(state.subnet):,} weights",
        f"{state.totals.examples:,} examples",
        f"{state.curvature.name} {state.spec.kind}",
    ]
    if state.shift is not None:
        facts.append("moved mean")
    facts.append(f"prior_precision={_brief(*state.prior.precision.range())}")
    noise = state.likelihood.noise
    if noise.is_free:
        facts.append(f"noise_std={_brief(float(noise.std.min()), float(noise.std.max()))}")

    details = [] if calibration is None else [calibration.describe()]
    details += [f"chose {reason}" for reason in state.reasons]
    blocks = state.curvature.describe()
    width = max((len(names) for names, _ in blocks), default=0)
    details += [f"{names:<{width}}  {form}" for names, form in blocks]
    return "\n  ".join([f"Laplace({', '.join(facts)})", *details])


def _brief(low: float, high: float) -> str:
    return f"{low:.4g}" if low == high else f"{low:.4g}..{high:.4g}"
