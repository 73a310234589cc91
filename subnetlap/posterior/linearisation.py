"""The one walk from examples to rows: the model, linearised in the subnet's weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.batches import Batch, first_bad_row
from ..errors import SubnetlapError
from ..jacobians.chunk import Chunk
from ..jacobians.differentiator import Session
from ..jacobians.directions import Directions
from ..jacobians.planning.sizes import RowRequest
from ..jacobians.products import combinations
from ..jacobians.rows import Rows
from ..likelihoods.base import FoldedLikelihood
from ..model.layout import OutputLayout, with_absent
from ..structures.base import Covariance
from ..support.devices import float64_device, send, to_float64
from ..support.memory import require_memory
from .curvature import CurvatureSpec


class Outputs(NamedTuple):
    """What the forward pass of a chunk gave, from which its directions are chosen."""

    f: Tensor  # folded, in float64
    y: Tensor | None  # the folded targets, if there are any
    place: slice  # of the chunk's examples in their group

    @property
    def targets(self) -> Tensor:
        """`y`, where it is known to exist."""
        assert self.y is not None
        return self.y


DirectionChooser = Callable[[Outputs], Directions]


@dataclass(frozen=True, eq=False)
class Linearisation:
    """A group of examples, with the likelihood and the layout that fit their outputs."""

    session: Session
    batch: Batch
    spec: CurvatureSpec  # which keeps to this layout's class axis
    layout: OutputLayout
    targets: Tensor | None  # checked and folded, if the batch has any

    def __getitem__(self, place: slice) -> "Linearisation":
        """Some of the examples."""
        targets = None if self.targets is None else self.targets[place]
        return replace(self, batch=self.batch[place], targets=targets)

    @property
    def likelihood(self) -> FoldedLikelihood:
        """The spec's likelihood, for this layout."""
        return self.spec.likelihood

    @property
    def y(self) -> Tensor:
        """The folded targets, where the batch is known to have some."""
        assert self.targets is not None
        return self.targets

    def without_padding(self, outputs: Tensor) -> Tensor:
        """The model's outputs for all the examples, less any classes that are padding."""
        return with_absent(outputs, self.layout.absent(self.batch))

    def chunks(self, request: RowRequest, directions: DirectionChooser) -> Iterator["LinearChunk"]:
        """The examples in order, a few at a time, with their rows along these `directions`.

        The outputs of examples with targets must be finite. A loop should `del` its chunk at the
        end of each step, so that two chunks' rows are never held at once.
        """
        y = None
        if self.targets is not None:
            y = send(self.y, float64_device(self.session.device))

        absent = self.layout.absent(self.batch)
        absent = None if absent is None else send(absent, self.session.device)

        def masked(outputs: Tensor, place: slice) -> Tensor:
            return with_absent(outputs, None if absent is None else absent[place])

        def choose(outputs: Tensor, place: slice) -> Directions:
            if y is not None:
                require_finite(outputs, self.batch, place.start)
            f = self.layout.fold(to_float64(masked(outputs, place)))
            chosen = directions(Outputs(f, None if y is None else y[place], place))
            return chosen if absent is None else chosen.without(absent[place])

        for chunk in self.session.chunks(self.batch, request, choose):
            chunk = replace(chunk, outputs=masked(chunk.outputs, chunk.place))
            yield LinearChunk(**vars(chunk), group=self, _group_y=y)
            del chunk

    def gradient_chunks(
        self, scale: float = 1.0, covariance: Covariance | None = None, *, gathered: bool = False
    ) -> Iterator["LinearChunk"]:
        """Chunks with one row for each example: the gradient of its NLL, times `scale`.

        They are sized for any `covariance` that is to read them, perhaps `gathered` from many.
        """
        spec = replace(self.spec, kind="ef")
        request = replace(spec.request(self.layout), gathers_rows=gathered)
        if covariance is not None:
            request = replace(request, row_bytes=covariance.row_bytes, keeps_outer_products=True)

        def gradients(outputs: Outputs) -> Directions:
            directions = spec.directions(outputs.f, outputs.targets, self.layout, 0)
            return replace(directions, vectors=scale * directions.vectors)

        return self.chunks(request, gradients)

    def covariance_request(
        self, row_bytes: int, *, cure: str, copies: int = 1, block: OutputLayout | None = None
    ) -> RowRequest:
        """What it takes to hold `copies` of the covariance at each position, or else a refusal.

        `row_bytes` is the working memory for each row, and `cure` ends the refusal. `block` has
        the positions and the number of directions at each, if they are not the outputs' own.
        """
        block = block or self.layout
        outputs = max(block.width, self.layout.width)
        needed = 8 * block.positions * block.width * ((5 + copies) * block.width + 2 * outputs)
        what = f"The covariance of {block.width:,} classes at {block.positions:,} positions"
        require_memory(needed, float64_device(self.session.device), what, cure)
        count = block.positions * block.width
        return RowRequest(count, block.width, row_bytes, needed, keeps_outer_products=True)

    def each_output(self, outputs: Outputs) -> Directions:
        """One direction for each output, so that the rows are the Jacobian."""
        return Directions.identity(outputs.f, self.layout)

    def centred_outputs(self, outputs: Outputs) -> Directions:
        """`each_output`, less any shift that the link ignores. It would drown the rest."""
        units = self.each_output(outputs)
        if not self.likelihood.link.is_softmax:
            return units
        centred = units.vectors[0, 0] - 1 / self.layout.width
        return Directions(centred.expand_as(units.vectors), self.layout)


@dataclass(eq=False, kw_only=True)
class LinearChunk(Chunk):
    """Examples of a `group` that went through the model at once, with their rows R = VᵀJ.

    Its outputs are those at the posterior's mean.
    """

    group: Linearisation
    _group_y: Tensor | None

    @property
    def batch(self) -> Batch:
        """The examples."""
        return self.group.batch[self.place]

    @cached_property
    def f(self) -> Tensor:
        """The outputs, folded and in float64."""
        return self.group.layout.fold(to_float64(self.outputs))

    @property
    def y(self) -> Tensor:
        """The folded targets, where the examples have them."""
        assert self._group_y is not None
        return self._group_y[self.place]

    def blocks(self, read: Callable[[Rows], Tensor], axis: int = -3) -> Tensor:
        """Apply `read` to each piece, and join the results, whose `axis` runs over blocks of rows.

        That axis becomes two, (examples, blocks). So with a covariance's `diagonal_blocks`, the
        result is (examples, positions, width, width).
        """
        results = [read(rows) for rows in self.pieces()]
        axis %= results[0].ndim
        by_example = [result.unflatten(axis, (len(self.outputs), -1)) for result in results]
        return torch.cat(by_example, dim=axis + 1)

    def jvp(self, offsets: Tensor) -> Tensor:
        """J · offsets, folded and in float64: (n, S) -> (n, examples, positions, width)."""
        changes = to_float64(self.group.session.jvp(self.batch, offsets))
        return self.group.layout.fold(changes.flatten(0, 1)).unflatten(0, changes.shape[:2])

    def vjp(self) -> Tensor:
        """JᵀV summed over all examples and directions, (S,) in float64."""
        ones = self.f.new_ones(1, 1)
        sums = [combinations(ones.expand(1, len(rows)), rows)[0] for rows in self.pieces()]
        return torch.stack(sums).sum(dim=0)


def linearise(
    session: Session, spec: CurvatureSpec, batch: Batch, shape: tuple[int, ...] | None = None
) -> Linearisation:
    """Look at the outputs of a group of examples, whose rows can then be had in chunks.

    `shape` is that of one example's outputs, if a pass has shown it already.
    """
    shape = session.output_shape(batch) if shape is None else shape
    spec, layout = spec.for_outputs(shape, batch.targets)
    targets = None if batch.targets is None else spec.likelihood.labels.fold(batch, layout)
    return Linearisation(session, batch, spec, layout, targets)


def require_finite(outputs: Tensor, batch: Batch, start: int = 0) -> None:
    """Refuse outputs that hold NaN or infinity. They are those of the batch from row `start`."""
    row = first_bad_row(outputs.isfinite())
    if row is None:
        return
    row += start
    cure = "drop that example, or mend the model"
    if not batch.is_whole and any(x[row].isnan().any() for x in batch.tensors):
        cure = "its input has a NaN, so fill that in as for training, or drop the example"
    raise SubnetlapError(
        f"The model's output for {batch.where(row)} (counting from 0) holds NaN or infinity; "
        f"{cure}."
    )
