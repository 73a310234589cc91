"""Adding data to a posterior, with targets or without. A fit and an update both come this way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from ..data.batches import Batch, check_finite
from ..data.graphs import Split
from ..data.seen import Hasher
from ..data.streams import Stream, empty_data_error
from ..errors import SubnetlapError, warn
from ..jacobians.differentiator import Differentiator, Session
from ..model.changes import IdleTensors, changes_unread
from ..model.output_probe import OutputProbe
from ..posterior.curvature import CurvatureSpec
from ..posterior.placeholders import with_placeholders
from ..posterior.state import FitState
from ..subnet import parts_of
from ..support.ranks import Ranks
from .accumulate import Accumulator
from .distributed import merge_sums, require_same_posterior

PASS_TARGETS = "pass batches (inputs, targets), or mappings with 'labels'"

# The outputs' variance under a unit prior, in logits or relative to small real outputs. On trained
# nets, subnets of dead weights measured 1.4e-3 or less, and ten random weights 0.14 or more.
_NEGLIGIBLE_VARIANCE = 2e-3


@dataclass(eq=False)
class TrainingData:
    """One rank's data for a fit or an update. It may be empty, if another rank's is not."""

    stream: Stream
    has_targets: bool = True

    @classmethod
    def of(cls, stream: Stream, ranks: Ranks, is_first: bool = False) -> "TrainingData":
        """Find out whether the data has targets, on which all ranks with any must agree."""
        has_targets = ranks.together(lambda: stream.has_targets(is_first))
        ranks.require_same("kinds of data", "give targets on all or on none", has_targets)
        return cls(stream, has_targets=False not in ranks.gather(has_targets))

    def read(self, session: Session, spec: CurvatureSpec) -> Iterator[Batch]:
        """Yield groups with targets. The GGN is the same for any, so missing ones are made up."""
        if self.has_targets:
            yield from self.stream.labelled("Fit", split=Split.TRAINING, allow_empty=True)
            return
        for batch in self.stream.without_targets():
            check_finite(batch)
            shape = session.output_shape(batch)
            labelled, spec = with_placeholders(batch, spec, session.sandbox, shape)
            yield labelled


def add_data(
    old: FitState, differentiator: Differentiator, data: TrainingData, ranks: Ranks
) -> FitState:
    """Return the posterior that has seen every rank's `data` too, from one pass over it."""
    if not data.has_targets and old.spec.kind == "ef":
        raise SubnetlapError(
            f'curvature="ef" is made of the targets, and this data has none; {PASS_TARGETS}, or '
            'fit with curvature="ggn" or "mc".'
        )
    require_same_posterior(old, ranks)
    hasher = Hasher(data.has_targets, old.likelihood.labels.ignore_index)
    read = partial(_read, old, differentiator, data, hasher, ranks.rank)
    sums, output_probe, idle = ranks.together(read)
    merge_sums(sums, ranks)
    if sums.totals.examples == old.totals.examples:
        raise empty_data_error()
    if data.has_targets and sums.totals.outputs == old.totals.outputs:
        raise SubnetlapError("Every target is NaN. Repair them, or pass the inputs alone.")
    new = replace(
        old,
        spec=sums.spec,
        curvature=sums.curvature,
        totals=sums.totals,
        arity=sums.arity,
        residual_squares=sums.residual_squares,
        output_probe=output_probe,
        seen=sum(ranks.gather(hasher.seen()), old.seen),
        fingerprint=old.fingerprint.with_idle(frozenset.intersection(*ranks.gather(idle))),
        activations=sums.watch.merged(ranks),
    )
    _check_curvature(new, is_first=not old.totals.examples)
    return new if data.has_targets else _without_made_up_sums(old, new)


def _read(
    state: FitState, differentiator: Differentiator, data: TrainingData, hasher: Hasher, rank: int
) -> tuple[Accumulator, OutputProbe | None, frozenset[str]]:
    """Pass over this rank's data. Returns its sums, the output probe, and the idle tensors.

    A first fit makes the probe, and an update checks it.
    """
    sums = Accumulator(state, rank)
    is_first = not state.totals.examples
    fingerprint = state.fingerprint
    probe = state.output_probe
    with (
        differentiator.open(shift=state.shift) as session,
        changes_unread(fingerprint, session.sandbox),
    ):
        candidates = fingerprint.tensors if is_first else fingerprint.idle
        idle = IdleTensors(session.sandbox, candidates, [part.position for part in session.parts])
        if probe is not None:
            probe.check(session.sandbox)
        groups = data.read(session, state.spec)
        if state.spec.clip is None:  # with it, nothing of a single example is kept
            groups = hasher.reading(groups)
        sums.read(session, groups, data.stream.expected_examples() or 0)
        if is_first and sums.sketch is not None:
            rounding = max(each.rounding for each in differentiator.findings.profiles.values())
            probe = OutputProbe.of(session.sandbox, sums.sketch, rounding)
    return sums, probe, idle.found()


def _without_made_up_sums(old: FitState, new: FitState) -> FitState:
    """Take back all that made-up targets added to `old`, but for the curvature and the counts."""
    totals = replace(old.totals, examples=new.totals.examples, drawn=new.totals.drawn)
    residual_squares = None if new.residual_squares is None else old.residual_squares
    if not old.totals.examples:  # then the outputs' own sums are kept, as all that shows their size
        totals = replace(new.totals, log_likelihood=0.0, squares=0.0)
        if new.residual_squares is not None:
            residual_squares = new.residual_squares.clone()
            residual_squares[..., 0] = 0
    return replace(
        new,
        totals=totals,
        residual_squares=residual_squares,
        no_evidence="its curvature counts inputs without targets, which have no likelihood",
    )


def _check_curvature(state: FitState, is_first: bool) -> None:
    """Refuse a curvature that is not finite. After a first fit, warn of one that is near zero."""
    traces = state.curvature.traces()
    for part, finite in zip(parts_of(state.subnet), traces.isfinite().tolist(), strict=True):
        if not finite:
            raise SubnetlapError(
                f"The gradient of {part.name} is NaN or infinite on some example, though the "
                "outputs are finite. Look for a square root or norm at zero, an overflow in half "
                "precision, or a NaN input that is masked only after it has met a weight."
            )
    if not is_first:
        return
    totals = state.totals
    if not totals.direction_squares and not totals.log_likelihood:
        warn("No target counted: all labels are ignored or have no weight. This is just the prior.")
    elif not totals.direction_squares and state.spec.kind != "ef":
        state.likelihood.on_zero_curvature()
    least = _NEGLIGIBLE_VARIANCE
    if state.likelihood.noise.is_free:
        least *= min(1.0, totals.output_squares / totals.outputs)
    if float(traces.sum()) < least * totals.direction_squares and state.spec.clip is None:
        warn(
            "The subnet carries almost no variance: the outputs barely depend on its weights, so "
            "predictions will be the plain network's. Pass a size, subnet=n, to have them chosen."
        )
