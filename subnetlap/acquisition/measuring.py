"""What an input's label would measure, as a few rows of the Jacobian with a noise of variance 1.

Real targets measure the outputs. A class label counts as measuring the gap between the two
likeliest classes, which is all that the predicted class depends on.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..jacobians.directions import Directions
from ..jacobians.planning.sizes import RowRequest
from ..jacobians.rows import Rows
from ..likelihoods.links.classes import ClassLink
from ..likelihoods.next_token import is_followed
from ..model.layout import real_positions
from ..posterior.linearisation import Linearisation, Outputs, linearise, require_finite
from ..posterior.state import FitState
from ..support.devices import CPU, float64_device, send, to_float64
from ..support.forecast import pacing
from ..support.randomness import signs

MOST_ROWS = 8  # for one example. Any more measurements are added to these with random signs


@dataclass(frozen=True, eq=False)
class Measurer:
    """Turns groups of unlabelled inputs into rows."""

    session: Session
    state: FitState

    @property
    def has_classes(self) -> bool:
        """Whether the labels are classes."""
        return isinstance(self.state.likelihood.link, ClassLink)

    def size(self, batch: Batch) -> int:
        """How many rows each of the batch's examples needs."""
        group = self._linearise(batch)
        return min(group.layout.positions * self._rank(group), MOST_ROWS)

    def rows(
        self, batches: Iterable[Batch], size: int, *, expanded: bool = False, gathered: bool = False
    ) -> Iterator[Rows]:
        """`size` rows for each example, a chunk at a time.

        Chunks leave room for outer products to be `expanded`, or for the rows to be `gathered`.
        """
        request = RowRequest(
            directions=size,
            multiple=size,
            row_bytes=self.state.covariance.row_bytes,
            keeps_outer_products=not expanded,
            gathers_rows=gathered,
        )
        for batch in batches:
            yield from self._rows(self._linearise(batch), request)

    def variances(self, rows: Rows) -> Tensor:
        """The posterior variance of each row's measurement, (examples, size)."""
        variances = self.state.covariance.diagonal_blocks(rows, 1).view(rows.examples, -1)
        require_finite_variances(variances)
        return variances

    def doubts(self, batch: Batch) -> Tensor:
        """(examples,) on the CPU: (1 − margin)², summed over the positions, from a forward pass.

        The margin is the highest probability less the second highest.
        """
        group = self._linearise(batch)
        link = group.likelihood.link
        assert isinstance(link, ClassLink)
        doubts = []
        for place, outputs in self._outputs(group):
            _, first, second = _two_likeliest(link, group.layout.fold(to_float64(outputs)))
            by_position = (1 - first + second).square()
            doubts.append((by_position * self._counted(group[place])).sum(dim=1))
        return torch.cat(doubts).to(CPU)

    def _linearise(self, batch: Batch) -> Linearisation:
        """With made-up targets, where the likelihood's Hessian is needed."""
        group = linearise(self.session, self.state.spec, batch)
        if group.likelihood.link.needs_draws(group.layout):
            raise SubnetlapError(
                f"choose cannot condition on {group.layout.width:,} classes at each position. Fit "
                'with output=sl.AnswerTokens(tokens) and "classification", or rank the pool by '
                "predict(pool).mutual_information."
            )
        if self.has_classes:
            return group
        labelled = group.likelihood.labels.with_placeholders(batch, group.layout)
        if labelled is None:
            raise SubnetlapError(
                "choose must know what a label would tell before it is seen, but your own "
                "likelihood's curvature may depend on the label. Fit with a built-in likelihood, "
                "or rank the pool by predict(pool).variance."
            )
        return linearise(self.session, group.spec, labelled, group.layout.shape)

    def _rank(self, group: Linearisation) -> int:
        return 1 if self.has_classes else group.likelihood.rank(group.layout.width)

    def _counted(self, group: Linearisation) -> Tensor:
        """(examples, positions) booleans, false at padding."""
        shape = len(group.batch), group.layout.positions
        real = real_positions(group.batch, group.layout)
        if group.likelihood.labels.are_shifted:
            real = is_followed(group.batch, group.layout.positions)
        device = float64_device(self.session.device)
        if real is None:
            return torch.ones(shape, dtype=torch.bool, device=device)
        return send(real.reshape(shape), device)

    def _rows(self, group: Linearisation, request: RowRequest) -> Iterator[Rows]:
        size = request.directions
        link = group.likelihood.link
        counted = self._counted(group)
        noise = self.state.noise * math.sqrt(self.state.temperature)

        def directions(outputs: Outputs) -> Directions:
            if isinstance(link, ClassLink):
                require_finite(outputs.f, group.batch, outputs.place.start)
                vectors = _along_gap(link, outputs.f)
            else:
                vectors = group.likelihood.hessian_root(outputs.f, outputs.targets)
            vectors = _folded_into(size, vectors / noise, counted[outputs.place])
            return Directions.spanning(vectors, group.layout)

        example_bytes = 32 * math.prod(group.layout.shape) * (size + self._rank(group))
        for chunk in group.chunks(replace(request, example_bytes=example_bytes), directions):
            yield chunk.first
            del chunk

    def _outputs(self, group: Linearisation) -> Iterator[tuple[slice, Tensor]]:
        """The outputs at the posterior's mean, for the examples at each place in the group."""
        session = self.session
        example_bytes = 48 * math.prod(group.layout.shape)
        start = 0
        with pacing(len(group.batch)) as loop:
            while start < len(group.batch):
                rest = group.batch[start:]
                place = slice(start, start + session.forward_examples(rest, example_bytes))
                batch = group.batch[place].to(session.device)
                loop.at(start, len(batch))
                outputs = session.sandbox.run(batch).detach()
                is_cut = len(batch) > 1 and not batch.is_whole
                profile = session.profile(batch)
                if is_cut and not session.examples_stand_alone(batch, outputs, profile):
                    continue  # with one example at a time
                outputs = session.moved(batch, outputs)
                require_finite(outputs, batch)
                yield place, group[place].without_padding(outputs)
                start += len(batch)


def require_finite_variances(variances: Tensor) -> None:
    """Refuse NaN or infinity, which would make every later pick meaningless."""
    if not bool(variances.sum().isfinite()):
        raise SubnetlapError(
            "An input's variance is NaN or infinite, though its outputs are finite. Drop the "
            "inputs for which predict gives such a variance."
        )


def _two_likeliest(link: ClassLink, f: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Those classes (examples, positions, 2), and the first's and the second's probabilities."""
    probs, classes = link.as_logits(f).softmax(dim=2).topk(2, dim=2)
    return classes, probs[..., 0], probs[..., 1]


def _along_gap(link: ClassLink, f: Tensor) -> Tensor:
    """(examples, positions, 1, width): a root of the Hessian, if the label is one of those two."""
    classes, first, second = _two_likeliest(link, f)
    length = (first * second / (first + second)).sqrt()
    entries = torch.stack([length, -length], dim=2)
    vectors = torch.zeros_like(link.as_logits(f)).scatter_(2, classes, entries)
    return vectors[:, :, None, : f.shape[2]]  # a sigmoid's second logit is no output


def _folded_into(size: int, vectors: Tensor, counted: Tensor) -> Tensor:
    """Deal the `counted` positions' vectors (examples, positions, rank, width) out to `size` rows.

    Each gets a random sign, so that on average the rows add the curvature that all the vectors
    would. Returns each row's part at each position, (examples, positions, size, width).
    """
    _, positions, rank, _ = vectors.shape
    if size == positions == rank == 1:
        return vectors * counted[:, :, None, None]
    device = vectors.device
    before = counted.cumsum(dim=1) - counted.long()  # so that padding changes no row
    numbers = before.unsqueeze(2) * rank + torch.arange(rank, device=device)
    weights = signs(0, 0, (positions * rank,), device)[numbers] * counted.unsqueeze(2)
    is_dealt = (numbers % size).unsqueeze(2) == torch.arange(size, device=device).unsqueeze(1)
    return (is_dealt * weights.unsqueeze(2)) @ vectors
