"""The steps of `predict`: choose a predictor, run it, and join what it gives."""

from collections.abc import Iterable

from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..likelihoods.links.base import Fields
from ..likelihoods.next_token import is_followed
from ..posterior.state import FitState
from .calibration import Calibration
from .choice import choose_predictor
from .collect import Collector, SequenceCollector
from .predictor import SAMPLED_LINKS, Predicted, Wanted
from .result import FOLLOWED, Prediction
from .sampled import predict_from_samples


def predict(
    session: Session,
    state: FitState,
    calibration: Calibration | None,
    groups: Iterable[Batch],
    wanted: Wanted,
) -> Prediction:
    """One prediction for the examples of all the groups."""
    if wanted.link in SAMPLED_LINKS:
        fields = _joined(session, state, predict_from_samples(session, state, groups, wanted))
    else:
        predictor, groups = choose_predictor(session, state, calibration, groups, wanted)
        fields = _joined(session, state, predictor.predict(groups, wanted))
        if wanted.joint:
            fields["joint_covariance"] = predictor.joint_covariance(fields["variance"].shape)
    guarantees = None if calibration is None else calibration.guarantees
    return Prediction(fields, guarantees, wanted.link == "auto")


def _joined(session: Session, state: FitState, pieces: Iterable[Predicted]) -> Fields:
    are_tokens = state.likelihood.labels.are_shifted
    collector_class = SequenceCollector if are_tokens else Collector
    collector = collector_class(session.dtype, session.device)
    for group, fields in pieces:
        if are_tokens:
            fields[FOLLOWED] = is_followed(group.batch, group.layout.positions)
        collector.add(fields)
        del fields  # before the next ones are made, as a vocabulary's are large
    return collector.joined()
