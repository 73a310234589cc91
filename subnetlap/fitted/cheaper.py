"""What is cheaper than a call that will take long. Nothing is advised that the user has done."""

from ..posterior.state import FitState
from ..prediction.predictor import SAMPLED_LINKS, Wanted
from ..subnet import parts_of

_FEWER_EXAMPLES = "pass fewer examples"
_LAST_LAYER = "fit with subnet=sl.select.LastLayer(), whose variance takes no backward pass"
_DRAWN_CURVATURE = 'fit with curvature="mc", which takes no backward pass for each output'


def fit(*, chose_subnet: bool, curvature: str) -> str:
    """The advice for `fit`, from its arguments."""
    ways = [_FEWER_EXAMPLES]
    if chose_subnet:
        ways.append("leave out the subnet, to have one chosen by its cost")
    if curvature == "ggn" or (chose_subnet and curvature == "auto"):
        ways.append(_DRAWN_CURVATURE)
    return _sentence(ways)


def update(state: FitState) -> str:
    """The advice for `update`."""
    ways = [_FEWER_EXAMPLES]
    if state.spec.kind == "ggn" and state.totals.outputs > state.totals.examples:
        ways.append(_DRAWN_CURVATURE)
    return _sentence(ways)


def tune(state: FitState, *, has_data: bool) -> str:
    """The advice for `tune`."""
    if has_data:
        return _sentence(["tune with no data, on the evidence", _FEWER_EXAMPLES])
    return _sentence(["set the prior with replace", *_smaller_posterior(state)])


def scoring(state: FitState) -> str:
    """The advice for `calibrate`, `adapt`, `evaluate` and `compare`."""
    return _sentence([_FEWER_EXAMPLES, *_smaller_posterior(state)])


def predict(state: FitState, wanted: Wanted, *, is_calibrated: bool) -> str:
    """The advice for `predict`."""
    if wanted.link in SAMPLED_LINKS:
        return sample(state)
    ways = _smaller_posterior(state)
    likelihoods = [view.likelihood for view in state.likelihood.views()] or [state.likelihood]
    has_softmax = any(each.link.is_softmax for each in likelihoods)
    if has_softmax and wanted.top_k is None and not wanted.joint:
        ways.append("pass top_k, for the likeliest classes alone")
    if _is_deep(state) and not state.likelihood.labels.are_shifted:
        ways.append('pass link="sampled", whose cost does not grow with the outputs')
    if not is_calibrated and not _is_deep(state) and has_softmax:
        ways.append("calibrate first, as the calibrated link averages over no points")
    return _sentence([*ways, _FEWER_EXAMPLES])


def sample(state: FitState) -> str:
    """The advice for drawing weights, outputs or targets."""
    return _sentence(["draw fewer samples", *_smaller_posterior(state)])


def attribution(state: FitState, *, needs_exact: bool = False) -> str:
    """The advice for `influence` and `leave_one_out`."""
    if state.curvature.is_exact and not needs_exact:
        return _sentence([_FEWER_EXAMPLES, 'fit with structure="kron"'])
    return _sentence([_FEWER_EXAMPLES, "fit a smaller subnet"])


def choose(state: FitState) -> str:
    """The advice for `choose`."""
    return _sentence(
        ["choose fewer at once", "pass a part of the pool", *_smaller_posterior(state)]
    )


def products() -> str:
    """The advice for `precision_times` and `covariance_times`."""
    return _sentence(["pass fewer vectors", "fit a smaller subnet"])


def _smaller_posterior(state: FitState) -> list[str]:
    if _is_deep(state) and not state.likelihood.labels.are_shifted:
        return [_LAST_LAYER]
    if state.curvature.name in ("full", "gram"):
        return ['fit with structure="kron", or a smaller subnet']
    return []


def _is_deep(state: FitState) -> bool:
    """Whether the subnet lies in more layers than one for each head."""
    heads = 1 if state.output.form is None else len(state.output.form.keys)
    return len({part.module for part in parts_of(state.subnet)}) > heads


def _sentence(ways: list[str]) -> str:
    return f"To make it cheaper, {'; or '.join(ways)}."
