"""The predictor for a posterior that lies in a last layer. It takes one forward pass."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...activations.watcher import Watcher
from ...data.batches import Batch
from ...errors import SubnetlapError
from ...jacobians.differentiator import Session
from ...likelihoods.links.quadrature import Quadrature
from ...model.layout import OutputLayout
from ...novelty.features import is_flat
from ...posterior.linearisation import Linearisation, Outputs, linearise, require_finite
from ...posterior.state import FitState
from ...structures.base import Covariance
from ...structures.last_layer.base import ClosedForm, FormSpec, Priors
from ...structures.last_layer.forms import closed_form_of
from ...subnet import parts_of
from ...support import budget
from ...support.devices import is_out_of_memory, to_float64
from ...support.forecast import pacing
from ..bases import AllOutputs, Evaluated
from ..exact import ExactPredictor
from ..predictor import CovarianceRoom, Measurement, Predicted, Wanted
from ..top_classes import TopClasses
from .checking import checked_pass
from .finding import find_last_layer, scores_layers_by_factors
from .last_layer import LastLayerReader, Moments, moments_suffice
from .many_classes import needs_no_matrix
from .summary import Summary, priors_for
from .tail import LastLayerPass, NotLastLayer

_BYTES_FOR_EACH_OUTPUT = 256  # its fields, and what the link makes on the way to them
_MOST_FACTORISED = 1024  # of a matrix that only the closed form needs, which takes under a second
_MOST_CONDITION = 1e10  # beyond it, only the exact predictor repairs variances that cancel

Outcome = TypeVar("Outcome")
Result = TypeVar("Result", Predicted, Measurement)


class _Found(NamedTuple):
    """A last layer's reader, with the positions of its tensors in the model."""

    reader: LastLayerReader
    positions: list[int]


# The set-up for `predict` lives as long as the posterior. Views share a covariance, and its tables.
_FORMS: WeakKeyDictionary[Covariance, dict[Hashable, ClosedForm]] = WeakKeyDictionary()
_FOUND: WeakKeyDictionary[FitState, dict[FormSpec, _Found]] = WeakKeyDictionary()


class _Pass(NamedTuple):
    """A forward pass of a few examples."""

    reader: LastLayerReader
    shown: LastLayerPass
    watcher: Watcher | None

    @property
    def outputs(self) -> Tensor:
        return self.shown.trace.tensor


class _Task(NamedTuple, Generic[Result]):
    """What is to be made of one group's examples."""

    read: Callable[[Linearisation, slice, _Pass], Result]  # for those at a place in the group
    example_bytes: int  # that this takes beyond the reader's own
    fall_back: Callable[[list[Batch]], Iterator[Result]]


@dataclass(eq=False)
class ClosedFormPredictor(ExactPredictor):
    """Reads the variance off the last layer's inputs, in passes that autograd checks.

    It leaves to the exact predictor all examples from the first on for which that does not hold.
    """

    _has_failed: bool = field(default=False, init=False)

    @staticmethod
    def suits(session: Session, state: FitState, layout: OutputLayout) -> bool:
        """Whether the closed form may hold, before any pass is made."""
        if session.differentiable or session.shift is not None:
            return False
        may_be_one_layer = len(session.parts) <= 2 or state.output.head is not None
        return may_be_one_layer and moments_suffice(state.likelihood.link, layout)

    def predict(self, groups: Iterable[Batch], wanted: Wanted) -> Iterator[Predicted]:
        room = CovarianceRoom(wanted.covariance, self.session.dtype)
        quadrature = wanted.quadrature(self.session.dtype)
        quadrature = replace(quadrature, may_skip_root=self.state.may_skip_root)
        link = self.state.likelihood.link
        exact = super().predict

        def task_for(group: Linearisation, found: _Found | None) -> _Task[Predicted]:
            basis: AllOutputs | TopClasses
            if wanted.top_k is None:
                basis = AllOutputs.of(group, room, quadrature)
                read = partial(self._of_all_outputs, basis, wanted)
            else:
                basis = TopClasses.of(self, group, wanted, room, quadrature)
                read = partial(self._of_top_classes, basis, wanted)
            takes_root = not self.uses_calibrated_link(wanted)
            if found and needs_no_matrix(found.reader, group.layout, link, quadrature):
                takes_root = False
            matrix_bytes = 0
            if basis.keeps_covariance or wanted.top_k or takes_root:
                matrix_bytes = basis.request(row_bytes=0, priors=3).example_bytes
            as_decided = replace(wanted, covariance=basis.keeps_covariance)
            return _Task(read, matrix_bytes, partial(exact, wanted=as_decided))

        spec = self._spec(priors_for(self.state, self.calibration))
        find = partial(
            self._find,
            spec=spec,
            known=_FOUND.setdefault(self.state, {}),
            forms=_FORMS.setdefault(self.state.covariance, {}),
        )
        for batch in groups:
            yield from self._results(batch, find(batch), task_for, self.calibration is not None)

    def measure(self, groups: Iterable[Batch], ridges: Tensor) -> Iterator[Measurement]:
        exact = partial(super().measure, ridges=ridges)

        def task_for(group: Linearisation, _: _Found | None) -> _Task[Measurement]:
            return _Task(self._measured, 32 * len(ridges) * math.prod(group.layout.shape), exact)

        spec = self._spec(tuple((ridge, 1.0) for ridge in ridges.tolist()))
        find = partial(self._find, spec=spec, known={}, forms={})
        for batch in groups:
            yield from self._results(batch, find(batch), task_for, watches=True)

    # The passes

    def _spec(self, priors: Priors | None) -> FormSpec:
        most_bytes = budget.WEIGHT_COPIES.of(self.session.memory_limit)  # as no engine runs
        return FormSpec(priors, torch.float64, most_bytes, _MOST_FACTORISED, _MOST_CONDITION)

    def _find(
        self,
        batch: Batch,
        spec: FormSpec,
        known: dict[FormSpec, _Found],
        forms: dict[Hashable, ClosedForm],
    ) -> _Found | None:
        """The layer, if the closed form suits this batch. What is new goes into the two dicts."""
        if self._has_failed or batch.is_whole or self.session.any_profile(batch).branches:
            return None
        if spec not in known:
            example = batch[:1].to(self.session.device)
            parts = parts_of(self.state.subnet)
            with suppress(SubnetlapError):  # the exact predictor says so again, if it matters
                found = find_last_layer(self.state, self.session.sandbox, example, parts)
                positions = [part.position for part in found.layer.parts]
                key = spec, found.layer.form, *positions
                if key not in forms:
                    forms[key] = closed_form_of(self.state.covariance, found.layer, spec)
                known[spec] = _Found(found.reader(forms[key]), positions)
        self._has_failed = spec not in known
        return known.get(spec)

    def _results(
        self,
        batch: Batch,
        found: _Found | None,
        task_for: Callable[[Linearisation, _Found | None], _Task[Result]],
        watches: bool,
    ) -> Iterator[Result]:
        """Go through one group."""
        # One example needs no plan, so its own pass can show its outputs' shape.
        lone = None
        if found is not None and len(batch) == 1:
            lone = self._attempt(self._pass, batch, found, watches)
        shape = None if lone is None else self.session.call.shape_for(batch, lone.outputs)
        group = linearise(self.session, self.state.spec, batch, shape)
        task = task_for(group, found)

        start = 0
        step = 1 if found is None else self._chunk_examples(group, found.reader, task.example_bytes)
        with pacing(len(batch)) as loop:
            while found is not None and start < len(batch) and not self._has_failed:
                place = slice(start, min(start + step, len(batch)))
                loop.at(start, place.stop - start)
                made = lone or self._attempt(self._pass, batch[place], found, watches)
                result = made and self._attempt(task.read, group[place], place, made)
                del made
                if result is not None:
                    yield result
                    start = place.stop
        if start < len(batch):
            yield from task.fall_back([batch[start:] if start else batch])

    def _attempt(self, step: Callable[..., Outcome], *args: object) -> Outcome | None:
        """None if a step finds no closed form, or too little memory."""
        try:
            return step(*args)
        except (NotLastLayer, RuntimeError) as error:
            if not isinstance(error, NotLastLayer) and not is_out_of_memory(error):
                raise
        self._has_failed = True
        return None

    def _chunk_examples(self, group: Linearisation, reader: LastLayerReader, more: int) -> int:
        """How many go into one pass, if each takes so many `more` bytes than the reader's."""
        rows = math.ceil(math.prod(group.layout.shape) / reader.units)
        needed = more + rows * (reader.row_bytes + _BYTES_FOR_EACH_OUTPUT * reader.units)
        if self.passes is not None:
            needed += self.passes.example_bytes(group.layout)
        return self.session.forward_examples(group.batch, needed)

    def _pass(self, batch: Batch, found: _Found, watches: bool) -> _Pass:
        session = self.session
        batch = batch.map(Tensor.detach).to(session.device)
        watch = self.passes.watcher if watches and self.passes else None
        others = [part.position for part in session.parts if part.position not in found.positions]
        checked = checked_pass(session.sandbox, batch, found.positions, others, watch)
        outputs = checked.shown.trace.tensor
        if not session.examples_stand_alone(batch, outputs, session.any_profile(batch)):
            raise NotLastLayer("the model branches on its values")
        if batch.targets is not None:
            require_finite(outputs, batch)
        return _Pass(found.reader, checked.shown, checked.watcher)

    # What is read from a pass

    def _of_all_outputs(
        self, basis: AllOutputs, wanted: Wanted, chunk: Linearisation, _: slice, made: _Pass
    ) -> Predicted:
        fields = self._summary(chunk, made, wanted, basis.quadrature).fields(
            made.outputs,
            chunk.layout,
            made.shown,
            distances=self._distances_in(made, chunk.layout),
            blocks=basis.blocks if basis.keeps_covariance else None,
        )
        _require_no_nan(fields["variance"])
        if basis.keeps_covariance:
            _require_no_nan(fields["covariance"])
        return Predicted(chunk, fields)

    def _of_top_classes(
        self, basis: TopClasses, wanted: Wanted, chunk: Linearisation, place: slice, made: _Pass
    ) -> Predicted:
        layout = chunk.layout
        f = layout.fold(to_float64(made.outputs))
        directions = basis.directions(Outputs(f, None, place)).vectors
        covariances, lengths = made.reader.along(made.shown, layout, directions)
        _require_no_nan(covariances)
        variances = covariances[:1].diagonal(dim1=3, dim2=4)
        moments = Moments(variances, basis.spreads(f, covariances), lengths=lengths)
        summary = self._summary(chunk, made, wanted, basis.quadrature)
        novelty = summary.novelty_of(
            f, layout, made.shown, moments, self._distances_in(made, layout)
        )
        linked = None
        if self.uses_calibrated_link(wanted):
            linked = summary.linked(f, moments, novelty, layout)
        fields = basis.fields(Evaluated(made.outputs, f, place), covariances[0], linked)
        return Predicted(chunk, {**fields, "novelty": novelty})

    def _measured(self, chunk: Linearisation, _: slice, made: _Pass) -> Measurement:
        link = chunk.likelihood.link
        moments = made.reader(made.shown, chunk.layout, link)
        _require_no_nan(moments.traces)
        outputs = chunk.layout.fold(made.outputs)
        return Measurement(
            group=chunk,
            outputs=outputs,
            spreads=moments.spreads(link).movedim(0, 2),
            layer_scores=moments.layer_scores(chunk.layout),
            novelty_outputs=to_float64(outputs),
            distances=self._distances_in(made, chunk.layout),
            took_one_pass=True,
        )

    def _summary(
        self, chunk: Linearisation, made: _Pass, wanted: Wanted, quadrature: Quadrature
    ) -> Summary:
        summary = Summary(chunk.likelihood, chunk.likelihood.link, quadrature, None, made.reader)
        if self.calibration is None:
            return summary
        summary = summary._replace(
            novelty=self.calibration.novelty, reads_variance=self.calibration.reads_variance
        )
        if not self.uses_calibrated_link(wanted):
            return summary
        return summary._replace(by=self.calibration.adjustment)

    def _distances_in(self, made: _Pass, layout: OutputLayout) -> Tensor | None:
        """Those of the pass's activations, which novelty reads unless it scores layers' factors."""
        has_positions = is_flat(layout) and len(made.shown.rows) != len(made.outputs)
        if has_positions and scores_layers_by_factors(self.state):
            raise NotLastLayer("only a backward pass shows which of its positions count")
        if made.watcher is None or self.reference is None:
            return None
        with torch.no_grad():
            return self.reference(made.watcher.finish(made.outputs, layout))


def _require_no_nan(values: Tensor) -> None:
    """A reader gives NaN where the outputs that share a covariance come from several rows."""
    if bool(values.sum().isnan()):
        raise NotLastLayer("it gives no variance for some outputs")
