"""What a posterior shows of itself: its settings, what `fit` chose, and each layer's block."""

from ..likelihoods.registry import label_of
from ..posterior.state import FitState
from ..prediction.views import AnyCalibration
from ..support.tables import html_table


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
    facts += [f"{name}={value}" for name, value in _prior_and_noise(state)]

    details = [] if calibration is None else [calibration.describe()]
    details += [f"chose {reason}" for reason in state.reasons]
    blocks = state.curvature.describe()
    width = max((len(names) for names, _ in blocks), default=0)
    details += [f"{names:<{width}}  {form}" for names, form in blocks]
    return "\n  ".join([f"Laplace({', '.join(facts)})", *details])


def describe_in_html(state: FitState, calibration: AnyCalibration | None) -> str:
    """The same facts as a table, for a notebook."""
    rows = [
        ("likelihood", label_of(state.likelihood)),
        ("weights", f"{len(state.subnet):,}"),
        ("examples", f"{state.totals.examples:,}"),
        ("structure", state.curvature.name),
        ("curvature", state.spec.kind),
    ]
    if state.shift is not None:
        rows.append(("mean", "moved"))
    rows += _prior_and_noise(state)
    lines = ["none"] if calibration is None else calibration.describe().splitlines()
    rows += [("calibration", line.strip()) for line in lines]
    rows += [("chose", reason) for reason in state.reasons]
    return html_table("Laplace", rows + state.curvature.describe())


def _prior_and_noise(state: FitState) -> list[tuple[str, str]]:
    values = [("prior_precision", _brief(*state.prior.precision.range()))]
    noise = state.likelihood.noise
    if noise.is_free:
        values.append(("noise_std", _brief(float(noise.std.min()), float(noise.std.max()))))
    return values


def _brief(low: float, high: float) -> str:
    return f"{low:.4g}" if low == high else f"{low:.4g}..{high:.4g}"
