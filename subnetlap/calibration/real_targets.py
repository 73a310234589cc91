"""What tuning the link takes for real targets, beyond the search that all likelihoods share.

A novel input need not be a hard one: a smooth function is as well known in a gap of the data as
beside it. A posterior over all the weights tells the two apart, if its prior is the evidence's. So
there novelty widens a prediction only as far as the variance agrees.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ..likelihoods.labels import residuals
from ..likelihoods.links.adjustment import Adjustment
from ..likelihoods.links.real import Normal, RealLink
from ..posterior.few_examples import FEW_EXAMPLES
from ..posterior.state import FitState
from ..prediction.predictor import Predictor
from ..subnet import weight_count
from ..support.devices import CPU
from .measured import Measured, joined, observe
from .output_widths import OutputWidths
from .search import Guidance, TunedLink, tune_link

_NEARLY_ALL = 0.9  # of the model's weights
_WIDEST_SPAN = 10.0  # of the outputs' widths; past it, the fit has all but ignored the narrow ones
_FULL_SHARE = 2.0
# A failure makes errors as large as a part of the signal, so the further the signal stands above
# the usual error, the more a wider prediction may save.
_STRENGTH_BY_SIGNAL = 0.02
_LEAST_STRENGTH = 0.1


def tune_real_link(
    predictor: Predictor,
    tuning: list[Measured],
    shifted: list[Measured],
    tolerance: float | None,
    ridges: Sequence[float],
    searched: slice,
) -> TunedLink:
    """Do as `tune_link` does, under the `ridges`: the `searched` ones of all measured."""
    state = predictor.state
    tuning = list(joined(tuning))
    widths = OutputWidths.of(tuning, [_plain(part) for part in tuning])
    if widths is not None:
        tuning = [widths.standardised(part, _plain(part)) for part in tuning]
        shifted = [widths.standardised(part, _plain(part)) for part in joined(shifted)]

    guidance = None
    is_left_to_us = tolerance is None and not shifted
    had_right_noise = widths is None or widths.span < _WIDEST_SPAN
    if is_left_to_us and had_right_noise and tuning[0].has_variances and _sees_gaps(predictor):
        widening = Adjustment(1.0, strength=_strength(tuning, widths), full_share=_FULL_SHARE)
        guidance = Guidance(_narrowness(state, ridges), widening)
    clean = observe(tuning, searched)
    observed_shift = observe(shifted, searched) if shifted else None
    link = tune_link(predictor, clean, observed_shift, tolerance, guidance=guidance)
    if widths is None:
        return link

    tuned = [_tuned(part, link, state, searched) for part in tuning]
    factors = widths.factors(tuning, tuned).to(state.covariance.device)
    return link._replace(adjustment=replace(link.adjustment, by_output=factors))


def _sees_gaps(predictor: Predictor) -> bool:
    """Whether a small variance shows that the data pins an output down."""
    state = predictor.state
    has_all = len(state.subnet) >= _NEARLY_ALL * weight_count(predictor.session.call.model)
    if state.curvature.name == "kron":  # on few examples it takes too many weights for settled
        return has_all and state.totals.examples > FEW_EXAMPLES
    return has_all and state.curvature.name != "diag"  # which knows no correlations


def _narrowness(state: FitState, ridges: Sequence[float]) -> Callable[[int, float], float]:
    """The evidence is highest where the weights' penalty equals their effective number (MacKay).

    In that form it takes the validation data's noise, and needs no training targets.
    """
    values, counts = (tensor.to(CPU) for tensor in state.covariance.eigenvalues())
    values = values.clamp(min=0)
    unit_penalty = float(state.prior.penalties(state.mean).sum()) / state.covariance.level

    def narrowness(place: int, noise: float) -> float:
        effective = float((counts * values / (values + ridges[place])).sum())
        level = ridges[place] * state.scale_at(noise)
        return level * unit_penalty / effective if effective >= 1 else torch.inf

    return narrowness


def _strength(standardised: Sequence[Measured], widths: OutputWidths | None) -> float:
    """That of the widening, from how much more the outputs vary than they err."""
    signal = 0.0
    error = 0.0
    for part in standardised:
        plain = _plain(part)
        changes = (plain.mean - plain.mean.mean(dim=0)).masked_fill(part.observed.isnan(), 0)
        if widths is not None:
            changes = changes / widths.folded(plain, part)
        signal += float((changes.square() / plain.noise_variance).sum())
        error += float((residuals(part.observed, plain.mean).square() / plain.noise_variance).sum())
    strength = _STRENGTH_BY_SIGNAL * math.sqrt(signal / error) if error else 1.0
    return min(1.0, max(_LEAST_STRENGTH, strength))


def _plain(part: Measured) -> Normal:
    """The network's own prediction, with the noise of the fit."""
    link = part.likelihood.link
    assert isinstance(link, RealLink)
    return link.for_targets(part.f, torch.zeros_like(part.columns["spreads"][:, :, 0]), 1.0, part.y)


def _tuned(part: Measured, found: TunedLink, state: FitState, searched: slice) -> Normal:
    """The prediction under the prior and noise that the search has `found`."""
    link = part.likelihood.at_noise_factor(found.noise).link
    assert isinstance(link, RealLink)
    spread = part.columns["spreads"][:, :, searched][:, :, found.ridge]
    return link.for_targets(
        part.f, spread / state.scale_at(found.noise), found.adjustment.scale, part.y
    )
