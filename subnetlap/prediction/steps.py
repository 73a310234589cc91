"""The steps of `predict`: choose a predictor, run it, and join what it gives."""

import math
from collections.abc import Iterable

from ..data.batches import Batch
from ..jacobians.differentiator import Session
from ..likelihoods.links.base import Fields
from ..likelihoods.next_token import is_followed
from ..model.columns import targets_name
from ..novelty.features import real_rows
from ..posterior.state import FitState
from ..support.forecast import paced
from ..support.memory import require_memory
from .calibration import Calibration
from .choice import choose_predictor
from .collect import Collector, SequenceCollector
from .predictor import SAMPLED_LINKS, Predicted, Wanted
from .result import FOLLOWED, REAL, Prediction, TargetForm
from .sampled import predict_from_samples

_NO_COVARIANCE = (
    "there is one only for flat outputs or along a class axis, and these outputs have neither. "
    "Read .variance for each output, or .joint_covariance for all their pairs"
)


def predict(
    session: Session,
    state: FitState,
    calibration: Calibration | None,
    groups: Iterable[Batch],
    wanted: Wanted,
    examples: int = 0,
) -> Prediction:
    """One prediction for the examples of all the groups.

    `examples` is their number, if that is known and they all have one shape.
    """
    if wanted.joint:
        groups = paced(_with_room_for_joint(session, state, groups))
    pieces: Iterable[Predicted]
    if wanted.link in SAMPLED_LINKS:
        pieces = predict_from_samples(session, state, groups, wanted)
        fields = joined_fields(session, state, pieces, wanted, examples)
    else:
        predictor, groups = choose_predictor(session, state, calibration, groups, wanted)
        pieces = predictor.predict(groups, wanted)
        if calibration is not None:
            pieces = map(_with_real_rows, pieces)
        fields = joined_fields(session, state, pieces, wanted, examples)
        if wanted.joint:
            fields["joint_covariance"] = predictor.joint_covariance(fields["variance"].shape)
    guarantees = None if calibration is None else calibration.guarantees
    absent = {"covariance": _NO_COVARIANCE} if wanted.covariance else {}
    return Prediction(fields, guarantees, wanted.link == "auto", absent, target_form(state))


def _with_real_rows(predicted: Predicted) -> Predicted:
    """A monitor must leave out the novelty of padding."""
    group, fields = predicted
    if fields["novelty"].ndim > 1:
        fields[REAL] = real_rows(group.batch, group.layout)
    return predicted


def target_form(state: FitState) -> TargetForm:
    """How the fit took its targets."""
    columns = state.inputs.columns.get(targets_name(state.output.head or 0))
    return TargetForm(state.likelihood.labels.ignore_index, columns)


def _with_room_for_joint(session: Session, state: FitState, groups: Iterable[Batch]) -> list[Batch]:
    """Read all the inputs before any rows are made, and refuse as soon as they are too many."""
    kept = []
    outputs = 0
    for batch in groups:
        _, layout = state.spec.for_outputs(session.output_shape(batch), batch.targets)
        outputs += len(batch) * math.prod(layout.shape)
        what = f"The joint covariance of {outputs:,} or more outputs"
        require_memory(24 * outputs**2, session.device, what, "Predict fewer examples at once.")
        kept.append(batch if batch.is_whole else batch.clone())  # a loader may refill its buffers
    return kept


def joined_fields(
    session: Session,
    state: FitState,
    pieces: Iterable[Predicted],
    wanted: Wanted,
    examples: int = 0,
) -> Fields:
    """The fields of consecutive examples, joined. `examples` is as for `predict`."""
    are_tokens = state.likelihood.labels.are_shifted
    collector_class = SequenceCollector if are_tokens else Collector
    collector = collector_class(session.dtype, session.device)
    for group, fields in pieces:
        if are_tokens:
            fields[FOLLOWED] = is_followed(group.batch, group.layout.positions)
        if examples > len(group.batch):
            _require_room_for_all(session, fields, wanted, examples)
            examples = 0
        collector.add(fields)
        del fields  # before the next ones are made, as a vocabulary's are large
    return collector.joined()


def _require_room_for_all(session: Session, first: Fields, wanted: Wanted, examples: int) -> None:
    """Refuse a prediction that will not fit, by the fields of its first few examples."""
    sizes = [
        examples * values[0].numel() * min(values.itemsize, session.dtype.itemsize)
        for name, values in first.items()
        if name != "covariance" or wanted.covariance  # or else it is dropped once it is large
    ]
    needed = sum(sizes) + max(sizes)  # the fields are joined one at a time
    what = f"The prediction for {examples:,} examples"
    require_memory(needed, session.device, what, "Predict fewer at once.")
