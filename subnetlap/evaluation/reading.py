"""One pass over data, which keeps bounded samples of its positions, scored as far as can be."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..data.batches import Batch, first_bad_row
from ..errors import SubnetlapError
from ..likelihoods.links.base import Fields
from ..model.layout import real_positions
from ..posterior.linearisation import Linearisation, linearise
from ..prediction.predictor import Predictor, Wanted
from ..support import budget
from ..support.devices import CPU
from ..support.pieces import slices
from .promises import with_weights
from .scorers import Columns, Scorer, row_sample

FOR_SCORING = Wanted(for_scoring=True)

_BYTES_PER_OUTPUT = 256  # of a group's fields and scores, in float64
_DENSITY_COPIES = 300  # of a covariance, for the points that a density is averaged over


class Reader:
    """Reads labelled or unlabelled groups into two samples, whose rows name their "example".

    `inputs` has how unfamiliar each method finds every real position, as "method.alarm", and
    `labelled` the scores of those with a target, as "method.score". Until the rival's `scale` is
    known, they keep its "rows" and "targets" in place of its scores.
    """

    def __init__(self, predictor: Predictor, scorer: Scorer | None, scale: float | None) -> None:
        self.predictor = predictor
        self.scorer = scorer  # None for a user's own likelihood
        self.scale = scale
        self.examples = 0
        self.inputs = row_sample(budget.SAMPLE.of(predictor.session.memory_limit))
        self.labelled = row_sample(budget.SAMPLE.of(predictor.session.memory_limit))

    def read(self, groups: Iterable[Batch]) -> "Reader":
        """Go through the groups once, and return this reader."""
        if self.predictor.sweeps_ridges:  # draws come a few examples at a time as it is
            groups = self._affordable(groups)
        if self.scorer is None:
            for batch in groups:
                self._add_densities(batch)
            return self
        for group, fields in self.predictor.predict(groups, FOR_SCORING):
            self._add(self.scorer, group, fields)
            del fields  # a vocabulary's are large
        return self

    def _affordable(self, groups: Iterable[Batch]) -> Iterator[Batch]:
        session = self.predictor.session
        for group in groups:
            if len(group) == 1:  # whose shape would take a pass, if its length is new
                yield group
                continue
            example_bytes = _BYTES_PER_OUTPUT * math.prod(session.output_shape(group))
            step = max(2, session.memory_limit // example_bytes)
            yield from (group[start : start + step] for start in range(0, len(group), step))

    def _add(self, scorer: Scorer, group: Linearisation, fields: Fields) -> None:
        layout = group.layout
        novelty = self._checked_novelty(group, fields)
        rows = scorer.rows(group.likelihood.link, layout.fold(fields["mean"]), layout)
        novelty = novelty.repeat_interleave(rows.shape[1] // novelty.shape[1], dim=1)
        real = _real_rows(group, rows.shape[1])
        if real.any():
            self.inputs.add(self._columns(real, partial(self._alarms, scorer), rows, novelty))
        if group.targets is not None:
            targets, counted = scorer.targets(group.likelihood.labels.observed(group.y), rows)
            if counted.any():
                self._add_labelled(scorer, counted, rows, scorer.predicted(fields, layout), targets)
        self.examples += len(group.batch)

    def _add_labelled(self, scorer: Scorer, counted: Tensor, *tensors: Tensor) -> None:
        columns = self._columns(counted, partial(self._scores, scorer), *tensors)
        if scorer.guarantees:
            conformal = columns_of("conformal", columns)
            if scorer.guarantees.classes and "class" not in conformal:
                conformal["class"] = counted.nonzero()[:, 1]  # each yes-or-no output is one
            weighted = with_weights(conformal, columns["example"])
            columns |= {f"conformal.{name}": values for name, values in weighted.items()}
        self.labelled.add(columns)

    def _alarms(self, scorer: Scorer, rows: Tensor, novelty: Tensor) -> Columns:
        rows = scorer.without_targets(rows)
        columns = {"laplace.alarm": novelty, "plain.alarm": scorer.entropy(rows)}
        if self.scale is None:
            return columns | {"rows": rows}
        scaled = scorer.scaled(rows, self.scale)
        return columns | {"temperature.alarm": scorer.entropy(scaled)}

    def _scores(self, scorer: Scorer, rows: Tensor, predicted: Tensor, targets: Tensor) -> Columns:
        scores = {"laplace": scorer.score_predicted(predicted, targets)}
        if scorer.guarantees:
            scores["conformal"] = scorer.score_guarantee(predicted, targets)
        rows, targets = scorer.prepared(rows, targets)
        scores["plain"] = scorer.score(rows, targets)
        columns = {}
        if self.scale is None:
            columns = {"rows": scorer.compact(rows), "targets": targets}
        else:
            scores["temperature"] = scorer.score(scorer.scaled(rows, self.scale), targets)
        for method, table in scores.items():
            columns |= {f"{method}.{name}": values for name, values in table.items()}
        return columns

    def _columns(self, kept: Tensor, score: Callable[..., Columns], *tensors: Tensor) -> Columns:
        """Score the `kept` rows of tensors (examples, rows, ...), a few at a time."""
        examples, places = kept.nonzero().unbind(dim=1)
        # Filled in place. Small results that outlived each step would split the freed blocks of
        # a vocabulary's size, and the process would grow by 2 MB for each token.
        columns = {"example": self.examples + examples}
        for block in slices(len(places), tensors[0].shape[2], tensors[0].device):
            index = torch.stack([examples[block], places[block]])
            scores = score(*(tensor[index.to(tensor.device).unbind()] for tensor in tensors))
            for name, values in scores.items():
                if name not in columns:
                    columns[name] = values.new_empty(len(places), *values.shape[1:])
                columns[name][block] = values
            del scores, values
        return columns

    def _add_densities(self, batch: Batch) -> None:
        """A user's own likelihood has a novelty, each example's NLL, and nothing else."""
        predictions = self.predictor.predict([batch], FOR_SCORING)
        novelty = torch.cat([self._checked_novelty(part, fields) for part, fields in predictions])
        numbers = self.examples + torch.arange(len(batch), device=CPU)
        owners = numbers.repeat_interleave(novelty.shape[1])
        self.inputs.add({"example": owners, "laplace.alarm": novelty.flatten()})
        self.examples += len(batch)
        if batch.targets is not None:
            averaged, plain = _log_densities(self.predictor, batch)
            self.labelled.add({"example": numbers, "laplace.nll": -averaged, "plain.nll": -plain})

    def _checked_novelty(self, group: Linearisation, fields: Fields) -> Tensor:
        """(examples, n) in float64 on the CPU, of a prediction that is finite."""
        batch = group.batch
        outputs = group.layout.fold(fields["mean"])
        if not self.predictor.sweeps_ridges:  # a vocabulary may mask tokens or padding with −inf
            outputs = outputs.amax(dim=2).to(CPU).where(_real_rows(group, outputs.shape[1]), 0)
        for good in outputs.isfinite(), ~fields["novelty"].isnan():
            row = first_bad_row(good)
            if row is not None:
                name = "unfamiliar" if batch.targets is None else "the data"
                raise SubnetlapError(
                    f"The prediction for {batch.where(row)} of {name} (counting from 0) holds NaN "
                    "or infinity; drop that example, or mend the model."
                )
        return fields["novelty"].to(CPU).double().reshape(len(batch), -1)


def columns_of(method: str, columns: Columns) -> Columns:
    """Give the columns that are named "method.score", under the scores' names."""
    prefix = f"{method}."
    return {name.removeprefix(prefix): columns[name] for name in columns if name.startswith(prefix)}


def _real_rows(group: Linearisation, count: int) -> Tensor:
    """(examples, count) booleans for a scorer's rows, false at padding."""
    real = real_positions(group.batch, group.layout)
    if real is None:
        return torch.ones(len(group.batch), count, dtype=torch.bool, device=CPU)
    return real.flatten(1).repeat_interleave(count // group.layout.positions, dim=1)


def _log_densities(predictor: Predictor, batch: Batch) -> Tensor:
    """(2, examples): with the outputs averaged out, and of the plain network.

    The first takes a covariance between all of an example's outputs, which `predict` lacks.
    """
    covariance = predictor.state.covariance
    group = linearise(predictor.session, predictor.state.spec, batch)
    cure = 'Use predict with link="sampled", and score its result.'
    request = group.covariance_request(covariance.row_bytes, cure=cure, copies=_DENSITY_COPIES)
    quadrature = FOR_SCORING.quadrature(predictor.session.dtype)
    pieces = []
    for chunk in group.chunks(request, group.each_output):
        blocks = chunk.blocks(lambda rows: covariance.diagonal_blocks(rows, group.layout.width))
        averaged = group.likelihood.link.log_predictive(chunk.f, blocks, chunk.y, quadrature)
        pieces.append(torch.stack([averaged, group.likelihood.log_prob(chunk.f, chunk.y)]).detach())
        del chunk
    return torch.cat(pieces, dim=1).to(CPU)
