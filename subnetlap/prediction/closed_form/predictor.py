"""The predictor for a posterior that lies in a last layer. It takes no backward pass."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...data.batches import Batch
from ...errors import SubnetlapError
from ...jacobians.differentiator import Session
from ...jacobians.planning.sizes import RowRequest
from ...likelihoods.links.base import Link
from ...model.layout import OutputLayout
from ...novelty.features import is_flat
from ...posterior.linearisation import Linearisation, linearise, require_finite
from ...posterior.state import FitState
from ...structures.base import Covariance
from ...structures.last_layer.base import ClosedForm, FormSpec, Priors
from ...structures.last_layer.forms import closed_form_of, priors_of
from ...subnet import parts_of
from ...support import budget
from ...support.devices import is_out_of_memory, to_float64
from ..bases import AllOutputs
from ..exact import ExactPredictor
from ..predictor import CovarianceRoom, Measurement, Predicted, Wanted
from .finding import find_last_layer
from .last_layer import LastLayerReader, moments_suffice
from .reading import Reading
from .summary import Summary, priors_for, tolerance
from .tail import LastLayerPass, NotLastLayer

# With fewer outputs in a group, the exact predictor's backward passes cost less than the set-up.
# The choice never depends on earlier calls, so that a repeated call gives the very same numbers.
_FEWEST_OUTPUTS = 1000
_BYTES_FOR_EACH_OUTPUT = 256  # its fields, and what the link makes on the way to them
_MOST_FACTORISED = 256  # a matrix of this order takes a few milliseconds

# The set-up for `predict` lives as long as the posterior. Heads share a covariance, and its tables.
_FORMS: WeakKeyDictionary[Covariance, dict[Hashable, ClosedForm]] = WeakKeyDictionary()
_READERS: WeakKeyDictionary[FitState, dict[FormSpec, LastLayerReader]] = WeakKeyDictionary()

Result = TypeVar("Result", Predicted, Measurement)


class _Shown(NamedTuple):
    """What a forward pass showed of a chunk."""

    last: LastLayerPass
    distances: Tensor | None  # of its activations


@dataclass(eq=False)
class ClosedFormPredictor(ExactPredictor):
    """Reads the variance off the last layer's inputs, once one example has matched the exact route.

    It leaves small groups to the exact predictor, and all examples from the first on for which the
    closed form does not hold.
    """

    _has_failed: bool = field(default=False, init=False)

    @staticmethod
    def suits(session: Session, link: Link, layout: OutputLayout, group: Batch) -> bool:
        """Whether the closed form may hold for a group and be quicker, before any pass is made."""
        if len(session.parts) > 2 or session.differentiable or session.shift is not None:
            return False
        # A lone example of a new length has had its pass, which the exact predictor goes on from.
        outputs = len(group) * math.prod(layout.shape) if len(group) > 1 else layout.width
        return outputs >= _FEWEST_OUTPUTS and not group.is_whole and moments_suffice(link, layout)

    def predict(self, groups: Iterable[Batch], wanted: Wanted) -> Iterator[Predicted]:
        room = CovarianceRoom(wanted.covariance, self.session.dtype)
        quadrature = wanted.quadrature(self.session.dtype)
        spec = self._spec(priors_for(self.state, self.calibration))
        readers = _READERS.setdefault(self.state, {})
        forms = _FORMS.setdefault(self.state.covariance, {})
        for batch in groups:
            group = linearise(self.session, self.state.spec, batch)
            basis = AllOutputs.of(group, room, quadrature)
            reader = self._reader(group, spec, readers, forms)
            matrix_bytes = 0
            if basis.keeps_covariance or not self.uses_calibrated_link(wanted):
                matrix_bytes = basis.request(row_bytes=0, priors=3).example_bytes
            read = partial(self._predicted, basis, wanted)
            as_decided = replace(wanted, covariance=basis.keeps_covariance)
            fall_back = partial(super().predict, wanted=as_decided)
            watches = self.calibration is not None
            yield from self._results(group, reader, matrix_bytes, watches, read, fall_back)

    def measure(self, groups: Iterable[Batch], ridges: Tensor) -> Iterator[Measurement]:
        spec = self._spec(tuple((ridge, 1.0) for ridge in ridges.tolist()))
        fall_back = partial(super().measure, ridges=ridges)
        readers: dict[FormSpec, LastLayerReader] = {}
        for batch in groups:
            group = linearise(self.session, self.state.spec, batch)
            reader = self._reader(group, spec, readers, forms={})
            spread_bytes = 32 * len(ridges) * math.prod(group.layout.shape)
            yield from self._results(group, reader, spread_bytes, True, self._measured, fall_back)

    def _results(
        self,
        group: Linearisation,
        reader: LastLayerReader | None,
        example_bytes: int,
        watches: bool,
        read: Callable[[Linearisation, LastLayerReader, _Shown], Result],
        fall_back: Callable[[list[Batch]], Iterator[Result]],
    ) -> Iterator[Result]:
        """Go through a group, whose results take `example_bytes` each beyond the reader's own."""
        if reader is None:
            yield from fall_back([group.batch])
            return
        rows = math.ceil(math.prod(group.layout.shape) / reader.units)
        example_bytes += rows * (reader.row_bytes + _BYTES_FOR_EACH_OUTPUT * reader.units)
        if watches and self.passes is not None:
            example_bytes += self.passes.example_bytes(group.layout)
        step = self.session.chunk_examples(group.batch, RowRequest(1, example_bytes=example_bytes))
        for start in range(0, len(group.batch), step):
            chunk = group[start : start + step]
            try:
                result = read(chunk, reader, self._guarded_pass(chunk, watches))
            except (NotLastLayer, RuntimeError) as error:
                if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                    raise
                break  # the exact predictor also knows how to use less memory
            yield result
        else:
            return
        self._has_failed = True
        yield from fall_back([group.batch[start:]])

    def _predicted(
        self,
        basis: AllOutputs,
        wanted: Wanted,
        chunk: Linearisation,
        reader: LastLayerReader,
        shown: _Shown,
    ) -> Predicted:
        summary = Summary(chunk.likelihood, chunk.likelihood.link, basis.quadrature, None, reader)
        if self.calibration is not None:
            summary = summary._replace(
                novelty=self.calibration.novelty, reads_variance=self.calibration.reads_variance
            )
            if self.uses_calibrated_link(wanted):
                summary = summary._replace(by=self.calibration.adjustment)
        blocks = basis.blocks if basis.keeps_covariance else None
        last, distances = shown
        fields = summary.fields(
            last.trace.tensor, chunk.layout, last, distances=distances, blocks=blocks
        )
        _require_no_nan(fields.get("covariance", fields["variance"]))
        return Predicted(chunk, fields)

    def _measured(
        self, chunk: Linearisation, reader: LastLayerReader, shown: _Shown
    ) -> Measurement:
        link = chunk.likelihood.link
        moments = reader(shown.last, chunk.layout, link)
        _require_no_nan(moments.traces)
        outputs = chunk.layout.fold(shown.last.trace.tensor)
        return Measurement(
            group=chunk,
            outputs=outputs,
            spreads=moments.spreads(link).movedim(0, 2),
            layer_scores=moments.layer_scores(chunk.layout),
            novelty_outputs=to_float64(outputs),
            distances=shown.distances,
            took_one_pass=True,
        )

    def _guarded_pass(self, chunk: Linearisation, watches: bool = False) -> _Shown:
        session = self.session
        batch = chunk.batch.map(Tensor.detach).to(session.device)
        watcher = self.passes.watcher(batch) if watches and self.passes else None
        weights = [session.sandbox.constants[part.position] for part in session.parts]
        reading = Reading(weights, watcher)
        outputs = session.sandbox.run(batch, reading.handle)
        shown = reading.tail.finish(outputs)
        if reading.tail.skips_autograd:
            raise NotLastLayer("a step after it may have another derivative than it shows")
        if is_flat(chunk.layout) and len(shown.rows) != len(batch):
            raise NotLastLayer("only a backward pass shows which of its positions count")
        if not session.examples_stand_alone(batch, outputs, session.profile(batch)):
            raise NotLastLayer("the model branches on its values")
        if batch.targets is not None:
            require_finite(outputs, batch)
        shown = shown._replace(trace=shown.trace._replace(tensor=outputs.detach()))
        if watcher is None or self.reference is None:
            return _Shown(shown, None)
        return _Shown(shown, self.reference(watcher.finish(outputs, chunk.layout)).detach())

    def _reader(
        self,
        group: Linearisation,
        spec: FormSpec,
        readers: dict[FormSpec, LastLayerReader],
        forms: dict[Hashable, ClosedForm],
    ) -> LastLayerReader | None:
        """The reader for a group, if the closed form suits it. New ones go into the two dicts."""
        if not self.suits(self.session, group.likelihood.link, group.layout, group.batch):
            return None
        self._has_failed |= self.session.profile(group.batch).branches
        if spec not in readers and not self._has_failed:
            with suppress(SubnetlapError):  # the exact predictor says so again, if it matters
                readers[spec] = self._checked_reader(group[:1], spec, forms)
        self._has_failed |= spec not in readers
        return None if self._has_failed else readers[spec]

    def _checked_reader(
        self, example: Linearisation, spec: FormSpec, forms: dict[Hashable, ClosedForm]
    ) -> LastLayerReader:
        """Make a reader, and see that it gives one example's exact spreads; or NotLastLayer."""
        batch = example.batch.to(self.session.device)
        parts = parts_of(self.state.subnet)
        found = find_last_layer(self.state, self.session.sandbox, batch, parts)
        key = spec, found.layer.form
        if key not in forms:
            forms[key] = closed_form_of(self.state.covariance, found.layer, spec)
        reader = found.reader(forms[key])
        measured = self._measured(example, reader, self._guarded_pass(example))
        ridges, scales = priors_of(self.state.covariance, spec)
        (exact,) = super().measure([example.batch], ridges)
        exact_traces = _traces(exact) / scales
        most = tolerance(self.session.profile(batch).rounding) * exact_traces.amax(dim=0)
        if not bool(((_traces(measured) - exact_traces).abs() <= most).all()):
            raise NotLastLayer("a backward pass gives other variances")
        return reader

    def _spec(self, priors: Priors | None) -> FormSpec:
        most_bytes = budget.WEIGHT_COPIES.of(self.session.memory_limit)  # as no engine runs
        return FormSpec(priors, torch.float64, most_bytes, most_factorised=_MOST_FACTORISED)


def _traces(measured: Measurement) -> Tensor:
    """Those of one example's spreads, (positions, ridges)."""
    return measured.spreads[0].diagonal(dim1=2, dim2=3).sum(dim=2)


def _require_no_nan(values: Tensor) -> None:
    """A reader gives NaN where the outputs that share a covariance come from several rows."""
    if bool(values.isnan().any()):
        raise NotLastLayer("it gives no variance for some outputs")
