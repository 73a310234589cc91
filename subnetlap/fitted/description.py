"""What printing a posterior shows: its settings, what `fit` chose, and each layer's block."""

from ..likelihoods.registry import label_of
from ..posterior.state import FitState
from ..prediction.calibration import Calibration


def describe(state: FitState, calibration: Calibration | None) -> str:
    spec, noise = state.spec, state.likelihood.noise.std
    facts = [
        label_of(spec.likelihood),
        f"{len(state.subnet):,} weights",
        f"{state.totals.examples:,} examples",
        f"{state.curvature.name} {spec.kind}",
        *([] if state.shift is None else ["moved mean"]),
        f"prior_precision={_brief(*state.prior.precision.range())}",
        *(
            [f"noise_std={_brief(float(noise.min()), float(noise.max()))}"]
            if state.likelihood.noise.is_free
            else []
        ),
    ]
    blocks = state.curvature.describe()
    width = max((len(names) for names, _ in blocks), default=0)
    return "\n".join(
        [
            f"Laplace({', '.join(facts)})",
            *([f"  {calibration.describe()}"] if calibration else []),
            *(f"  chose {reason}" for reason in state.reasons),
            *(f"  {names:<{width}}  {form}" for names, form in blocks),
        ]
    )


def _brief(low: float, high: float) -> str:
    return f"{low:.4g}" if low == high else f"{low:.4g}..{high:.4g}"
