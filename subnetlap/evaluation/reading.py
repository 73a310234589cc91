"""One pass over data, which keeps a bounded sample of its positions, scored as far as can be."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..data.batches import Batch, first_bad_row
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..jacobians.directions import Directions
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.base import Fields
from ..likelihoods.links.quadrature import Quadrature
from ..model.layout import OutputLayout
from ..posterior.curvature import labelled_chunks
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.collect import Collector
from ..prediction.exact import ExactPredictor, covariance_request
from ..prediction.predictor import Wanted
from ..support.devices import CPU, float64_device, to_float64
from ..support.reservoir import Reservoir
from .kinds import ABSENT_CLASS, LEVEL, Columns, Kind, kind_of

MOST_POSITIONS = 2**18
_SHARE_OF_MEMORY = 16  # for each sample
_BYTES_PER_OUTPUT = 256  # of a group's fields and scores, in float64


@dataclass(eq=False)
class Reader:
    """Reads labelled or unlabelled groups. Each row of its samples names its example, as `owner`.

    `inputs` has each method's `alarm` at every position, as unlabelled data has no others to
    compare with, and `labelled` their scores at those with a target, as `method.name`. Until the
    rival's `scale` is known, they keep the `plain` outputs and the `targets` in place of its own.
    """

    state: FitState
    calibration: Calibration | None
    session: Session
    scale: float | None
    kind: Kind | None = None
    examples: int = 0
    inputs: Reservoir = field(init=False)
    labelled: Reservoir = field(init=False)
    # In float32, the link would round a likely yes to certainty.
    link: Quadrature = field(default_factory=lambda: Quadrature(torch.float64))

    def __post_init__(self) -> None:
        most_bytes = self.session.owner.memory_limit / _SHARE_OF_MEMORY
        self.inputs, self.labelled = (
            Reservoir(MOST_POSITIONS, most_bytes, ABSENT_CLASS) for _ in range(2)
        )

    def read(self, groups: Iterable[Batch]) -> "Reader":
        for group in self._affordable(groups):
            shape = self.session.output_shape(group)
            spec, layout = self.state.spec.for_outputs(shape, group.targets)
            self._read(group, spec.likelihood, layout)
            self.examples += len(group)
        return self

    def _affordable(self, groups: Iterable[Batch]) -> Iterator[Batch]:
        for group in groups:
            size = _BYTES_PER_OUTPUT * math.prod(self.session.output_shape(group))
            step = max(2, self.session.owner.memory_limit // size)
            yield from (group[start : start + step] for start in range(0, len(group), step))

    def _read(self, group: Batch, likelihood: FoldedLikelihood, layout: OutputLayout) -> None:
        y = None if group.targets is None else likelihood.labels.fold(group, layout)
        fields = self._predict(group, layout)
        own = likelihood.link.without_variance(layout.fold(to_float64(fields["mean"])), layout)
        kind = self.kind = kind_of(own)
        novelty = fields["novelty"].to(CPU).reshape(len(group), -1, 1)
        if kind is None:
            self._keep(self.inputs, {"laplace.alarm": novelty[..., 0]})
            if y is not None:
                self._keep(self.labelled, self._densities(group, y, likelihood, layout))
            return
        plain = kind.plain(own, layout)
        rivals = {"plain": plain}
        if self.scale is not None:
            rivals["temperature"] = kind.scaled(plain, self.scale)
        undecided = {"plain": plain} if self.scale is None else {}
        novelty = novelty.expand(-1, -1, plain.shape[1] // novelty.shape[1]).flatten(1)
        alarms = {f"{method}.alarm": kind.entropy(each) for method, each in rivals.items()}
        real = self._real_positions(group, novelty) if len(layout.shape) > 1 else None
        self._keep(self.inputs, {"laplace.alarm": novelty, **alarms, **undecided}, real)
        if y is None:
            return
        targets, counted = kind.targets(likelihood.labels.observed(y).to(CPU), plain)
        columns = {**undecided, "targets": targets} if undecided else {}
        for method, predicted in {"laplace": kind.predicted(fields, layout), **rivals}.items():
            scores = kind.score(predicted.flatten(0, 1), targets.flatten(0, 1))
            columns |= {f"{method}.{name}": v.view_as(counted) for name, v in scores.items()}
        guarantees = self.calibration.guarantees if self.calibration else None
        if guarantees and guarantees.reaches(LEVEL):
            scores = kind.guaranteed(guarantees, fields, targets, layout)
            columns |= {f"conformal.{name}": values for name, values in scores.items()}
        self._keep(self.labelled, columns, counted)

    def _predict(self, group: Batch, layout: OutputLayout) -> Fields:
        predictor = ExactPredictor(self.session, self.state, self.calibration)
        collector = Collector(torch.float64, float64_device(self.session.sandbox.device))
        for _, some in predictor.predict([replace(group, targets=None)], Wanted(for_scoring=True)):
            collector.add(some)
        fields = collector.joined()
        for good in fields["mean"].isfinite(), ~fields["novelty"].isnan():
            if (row := first_bad_row(good)) is not None:
                name = "unfamiliar" if group.targets is None else "the data"
                raise SubnetlapError(
                    f"The prediction for {group.where(row)} of {name} (counting from 0) holds NaN "
                    "or infinity; drop that example, or mend the model."
                )
        return fields

    def _densities(
        self, group: Batch, y: Tensor, likelihood: FoldedLikelihood, layout: OutputLayout
    ) -> Columns:
        """Each example's NLL, from a covariance between all its outputs, which `predict` lacks."""
        session, operator, pieces = self.session, self.state.covariance, []
        cure = 'Use predict with link="sampled", and score its result.'
        request = covariance_request(operator, layout, layout.width, session, 300, cure)
        for chunk, f, own in labelled_chunks(
            session, group, y, layout, request, lambda f, *_: Directions.identity(f, layout)
        ):
            blocks = [operator.diagonal_blocks(rows, layout.width) for rows in chunk.pieces()]
            covariance = torch.cat([each.unflatten(0, (len(f), -1)) for each in blocks], dim=1)
            averaged = likelihood.link.log_predictive(f, covariance, own, self.link)
            pieces.append(torch.stack([averaged, likelihood.log_prob(f, own)], dim=1).detach())
        nll = -torch.cat(pieces).to(CPU)
        return {"laplace.nll": nll[:, :1], "plain.nll": nll[:, 1:]}

    def _keep(self, sample: Reservoir, columns: Columns, counted: Tensor | None = None) -> None:
        """Of columns shaped (batch, rows, ...)."""
        if counted is None:
            counted = torch.ones(
                next(iter(columns.values())).shape[:2], dtype=torch.bool, device=CPU
            )
        owners = counted.nonzero()[:, 0] + self.examples
        sample.add({"owner": owners, **{name: v[counted] for name, v in columns.items()}})

    def _real_positions(self, group: Batch, values: Tensor) -> Tensor | None:
        """By Hugging Face's `attention_mask`, if it lines up with `values` (batch, rows)."""
        mask = self.session.owner.call.tensor_named(group, "attention_mask")
        if mask is None or mask.shape != values.shape or mask.shape[1] == 1:
            return None
        return mask.to(CPU) != 0
