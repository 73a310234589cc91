"""Rows on a subsample, scaled so that their RᵀR estimates a sum over all the data."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.subsample import Subsample
from ..jacobians.chunk import Chunk
from ..jacobians.differentiator import Differentiator, Session
from ..jacobians.directions import Directions
from ..jacobians.planning.sizes import RowRequest
from ..jacobians.rows import Rows
from ..likelihoods.categorical import CategoricalLikelihood
from ..model.layout import TOGETHER, OutputLayout
from ..posterior.curvature import CurvatureSpec, labelled_chunks
from ..subnet import Subnet
from ..support.devices import send
from ..support.randomness import signs
from .base import SelectionTask
from .progress import Step

_MOST_DRAWS = 32  # for one example; with few large images, each is a costly pass

# A chunk's rows of the Jacobian, with the matrices (examples, positions, rank, k) that turn the k
# rows of each of their positions into the curvature's.
Mixable = tuple[Rows, Tensor]
_Chooser = Callable[[Tensor, Tensor, OutputLayout, int], Directions]


class RowSampler:
    """Exact directions where all the pool's rows are affordable, and random ones where not.

    A pass gives about `budget` rows at most, and takes the progress bar up to `until` percent.
    """

    def __init__(
        self,
        task: SelectionTask,
        subnet: Subnet,
        seed: int,
        memory_limit: int,
        by_layer: bool = False,
    ) -> None:
        self.task, self.seed, self.by_layer = task, seed, by_layer
        limit = max(1, memory_limit)
        self.differentiator = Differentiator(task.call, subnet, task.engine, limit, by_layer)

    def curvature(self, budget: int, until: int) -> Generator[Rows, None, None]:
        """For the GGN with its noise and temperature."""
        with self._groups(self.task.subsample, budget, until, self.seed + 1) as groups:
            for each in groups:
                weights = each.weights * self.task.curvature_scale
                for chunk, _, _ in each.chunks(each.spec.directions, weights, each.targets):
                    yield from chunk.pieces()

    def jacobian(self, sample: Subsample, budget: int, until: int) -> Generator[Rows, None, None]:
        """For Σ JᵀJ over `sample`, with logits centred over the classes."""
        with self._groups(sample, budget, until, self.seed) as groups:
            for each in groups:
                choose, weights = partial(_output_directions, each.spec), each.weights
                unused = torch.from_numpy(weights)
                for chunk, _, _ in each.chunks(choose, weights / sample.population, unused):
                    yield from chunk.pieces()

    def both(self, budget: int, until: int) -> Generator[Mixable, None, None]:
        """`jacobian` and `curvature` from one pass, for a budget that affords exact directions."""
        sample = self.task.subsample
        factor = math.sqrt(self.task.curvature_scale * sample.population)
        with self._groups(sample, budget, until, self.seed, exact=True) as groups:
            for each in groups:
                spec, layout = each.spec, each.layout
                choose, weights = partial(_output_directions, spec), each.weights
                for chunk, f, y in each.chunks(choose, weights / sample.population, each.targets):
                    # The Jacobian's directions are orthonormal, and span the curvature's.
                    basis = choose(f, y, layout, 0).vectors
                    mixing = factor * spec.directions(f, y, layout, 0).vectors @ basis.mT
                    start = 0
                    for rows in chunk.pieces():
                        stop = start + rows.directions // basis.shape[2]
                        yield rows, mixing[:, start:stop]
                        start = stop

    def exact_rows(self) -> int:
        """How many rows the training subsample has along exact directions, or a bound on that."""
        sample, total = self.task.subsample, 0
        with self.differentiator.open() as session:
            for group, _ in sample.sample(len(sample)):
                shape = session.output_shape(group)
                spec, layout = self.task.spec.for_outputs(shape, group.targets)
                each = layout.positions * _jacobian_width(spec, layout)
                each = max(each, replace(spec, kind="ggn").request(layout).directions)
                if len(layout.shape) <= 1 and layout.axis != TOGETHER:
                    return len(sample) * each  # each other form of input would cost a pass
                total += len(group) * each
        return total

    @contextmanager
    def _groups(
        self, sample: Subsample, budget: int, until: int, seed: int, exact: bool = False
    ) -> Iterator[Iterator["_Group"]]:
        task, examples = self.task, min(len(sample), budget)
        step = task.progress.stage(until, examples)

        def groups(session: Session) -> Iterator[_Group]:
            first = next(task.subsample.sample(2))[0]
            base = task.spec.for_outputs(session.output_shape(first), first.targets)[0]
            base, drawn = replace(base, kind="ggn", seed=seed, mc_samples=budget // examples), 0
            for group, weights in sample.sample(examples):
                spec, layout = base.for_outputs(session.output_shape(group))
                if spec.request(layout).directions > spec.mc_samples and not exact:
                    spec = replace(spec, kind="mc", mc_samples=min(spec.mc_samples, _MOST_DRAWS))
                request = replace(spec.request(layout), keeps_sides=self.by_layer)
                if exact:
                    width = _jacobian_width(spec, layout)
                    request = replace(request, directions=layout.positions * width, multiple=width)
                yield _Group(session, group, weights, spec, layout, request, drawn, step)
                drawn += len(group) * spec.draws(layout)

        with self.differentiator.open() as session:
            yield groups(session)


@dataclass(frozen=True, eq=False)
class _Group:
    session: Session
    batch: Batch
    weights: np.ndarray  # how many of the data's examples each stands for
    spec: CurvatureSpec
    layout: OutputLayout
    request: RowRequest
    drawn: int  # random signs used before it
    step: Step

    @property
    def targets(self) -> Tensor:
        return self.spec.likelihood.labels.fold(self.batch, self.layout)

    def chunks(
        self, choose: _Chooser, weights: np.ndarray, targets: Tensor
    ) -> Iterator[tuple[Chunk, Tensor, Tensor]]:
        def scaled(f: Tensor, y: Tensor, place: slice) -> Directions:
            offset = self.drawn + place.start * self.spec.draws(self.layout)
            directions = choose(f, y, self.layout, offset)
            factors = send(torch.from_numpy(np.sqrt(weights[place])), f.device)
            return replace(directions, vectors=directions.vectors * factors[:, None, None, None])

        arguments = self.session, self.batch, targets, self.layout, self.request
        for chunk, f, y in labelled_chunks(*arguments, scaled):
            yield chunk, f, y
            self.step(len(f))


def _jacobian_width(spec: CurvatureSpec, layout: OutputLayout) -> int:
    """How many exact directions a position has."""
    return layout.width - spec.likelihood.link.is_softmax


def _output_directions(
    spec: CurvatureSpec, f: Tensor, y: Tensor, layout: OutputLayout, drawn: int
) -> Directions:
    classes = spec.likelihood.link.is_softmax
    if spec.kind == "ggn" and classes:  # at equal logits, the Hessian is a multiple of centring
        labels = f.new_zeros(f.shape[:2], dtype=torch.long)
        root = CategoricalLikelihood().hessian_root(torch.zeros_like(f), labels)
        return Directions(root * math.sqrt(layout.width), layout)
    if spec.kind == "ggn":
        return Directions.identity(f, layout)
    vectors = signs(spec.seed, drawn, (*f.shape[:2], spec.mc_samples, layout.width), f.device)
    if classes:
        vectors = vectors - vectors.mean(dim=3, keepdim=True)
    return Directions.spanning(vectors / math.sqrt(spec.mc_samples), layout)
