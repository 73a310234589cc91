"""Rows on a subsample, scaled so that their RᵀR estimates a sum over all the data."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..data.subsample import Subsample
from ..jacobians.differentiator import Differentiator
from ..jacobians.directions import Directions
from ..jacobians.rows import Rows
from ..likelihoods.categorical import CategoricalLikelihood
from ..model.layout import TOGETHER
from ..posterior.linearisation import LinearChunk, Linearisation, Outputs, linearise, require_finite
from ..subnet import Subnet
from ..support.devices import send
from ..support.randomness import signs
from .base import SelectionTask

_MOST_DRAWS = 32  # for one example; with few large images, each is a costly pass

Pieces = Generator[Rows, None, None]

# Gives a chunk's directions. The number says how many random signs earlier examples have used.
_Chooser = Callable[[Linearisation, Outputs, int], Directions]


class RowSampler:
    """Computes rows along exact directions where those are affordable, and random ones where not.

    A pass gives about `most_rows` at most, and takes the progress bar up to `until` percent. It
    holds the model while it runs, so read it inside `contextlib.closing`.
    """

    def __init__(
        self, task: SelectionTask, subnet: Subnet, seed: int, limit: int, by_layer: bool = False
    ) -> None:
        self.task = task
        self._seed = seed
        self._by_layer = by_layer
        self.differentiator = Differentiator(
            task.call, subnet, task.engine, max(1, limit), by_layer=by_layer
        )

    def curvature(self, most_rows: int, until: int) -> Pieces:
        """Rows of the GGN, with its noise and temperature."""
        return _rows_of(self._chunks(self.task.subsample, most_rows, until, _curvature_directions))

    def jacobian(self, sample: Subsample, most_rows: int, until: int) -> Pieces:
        """Rows of the mean of JᵀJ over `sample`, with logits centred over the classes."""
        return _rows_of(self._chunks(sample, most_rows, until, _jacobian_directions))

    def both(self, most_rows: int, until: int) -> Generator[tuple[Rows, Tensor], None, None]:
        """`jacobian` and `curvature` from one pass, along exact directions.

        The Jacobian's rows come with matrices (examples, positions, rank, k), which turn the k rows
        of each position into the curvature's.
        """
        sample = self.task.subsample
        factor = math.sqrt(self.task.curvature_scale * sample.population)
        exact_chunks = self._chunks(sample, most_rows, until, _jacobian_directions, exact=True)
        with closing(exact_chunks) as chunks:
            for chunk in chunks:
                outputs = Outputs(chunk.f, chunk.y, chunk.place)
                # The Jacobian's directions are orthonormal, and span the curvature's.
                basis = _jacobian_directions(chunk.group, outputs, 0).vectors
                mixing = factor * _curvature_directions(chunk.group, outputs, 0).vectors @ basis.mT
                start = 0
                for rows in chunk.pieces():
                    stop = start + rows.directions // basis.shape[2]
                    yield rows, mixing[:, start:stop]
                    start = stop

    def exact_rows(self) -> int:
        """How many rows the training subsample has along exact directions, or a bound on that."""
        sample = self.task.subsample
        spec = replace(self.task.spec, kind="ggn")
        total = 0
        with self.differentiator.open() as session:
            for batch, _ in sample.sample(len(sample)):
                group = linearise(session, spec, batch)
                layout = group.layout
                per_example = layout.positions * _jacobian_width(group)
                per_example = max(per_example, group.spec.request(layout).directions)
                if len(layout.shape) <= 1 and layout.axis != TOGETHER:
                    return len(sample) * per_example  # each other form of input would cost a pass
                total += len(batch) * per_example
        return total

    def _chunks(
        self, sample: Subsample, most_rows: int, until: int, choose: _Chooser, exact: bool = False
    ) -> Generator[LinearChunk, None, None]:
        """Chunks of the sample, each example weighted by how many of the data's it stands for."""
        task = self.task
        is_curvature = choose is _curvature_directions  # a sum, where the Jacobian's is a mean
        scale = task.curvature_scale if is_curvature else 1 / sample.population
        examples = min(len(sample), most_rows)
        step = task.progress.stage(until, examples)
        with self.differentiator.open() as session:
            first, _ = next(task.subsample.sample(2))
            spec = linearise(session, task.spec, first).spec
            affordable = most_rows // examples
            draws = min(affordable, _MOST_DRAWS)
            spec = replace(spec, kind="ggn", seed=self._seed + is_curvature, mc_samples=draws)
            drawn = 0
            for batch, counts in sample.sample(examples):
                if not (is_curvature or exact):  # the Jacobian alone asks nothing of the targets
                    batch = replace(batch, targets=None, target_parts=())
                group = linearise(session, spec, batch)
                layout = group.layout
                if group.spec.request(layout).directions > affordable and not exact:
                    group = replace(group, spec=replace(group.spec, kind="mc"))
                request = replace(group.spec.request(layout), keeps_outer_products=self._by_layer)
                if exact:
                    width = _jacobian_width(group)
                    request = replace(request, directions=layout.positions * width, multiple=width)
                weighted = partial(_weighted, choose, group, counts * scale, drawn)
                for chunk in group.chunks(request, weighted):
                    yield chunk
                    step(len(chunk.outputs))
                drawn += len(batch) * group.spec.draws(layout)


def _rows_of(chunks: Generator[LinearChunk, None, None]) -> Pieces:
    with closing(chunks):
        for chunk in chunks:
            yield from chunk.pieces()


def _weighted(
    choose: _Chooser, group: Linearisation, weights: np.ndarray, drawn: int, outputs: Outputs
) -> Directions:
    """The chosen directions, scaled so that each example's RᵀR is multiplied by its weight."""
    start = outputs.place.start
    if outputs.y is None:  # or `chunks` has checked
        require_finite(outputs.f, group.batch, start)
    directions = choose(group, outputs, drawn + start * group.spec.draws(group.layout))
    factors = send(torch.from_numpy(np.sqrt(weights[outputs.place])), outputs.f.device)
    return directions.scaled(factors)


def _curvature_directions(group: Linearisation, outputs: Outputs, drawn: int) -> Directions:
    return group.spec.directions(outputs.f, outputs.targets, group.layout, drawn)


def _jacobian_directions(group: Linearisation, outputs: Outputs, drawn: int) -> Directions:
    f = outputs.f
    spec = group.spec
    width = group.layout.width
    is_centred = group.likelihood.link.is_softmax
    if spec.kind == "mc":
        vectors = signs(spec.seed, drawn, (*f.shape[:2], spec.mc_samples, width), f.device)
        if is_centred:
            vectors = vectors - vectors.mean(dim=3, keepdim=True)
        return Directions.spanning(vectors / math.sqrt(spec.mc_samples), group.layout)
    if not is_centred:
        return group.each_output(outputs)
    # At equal logits the Hessian is a multiple of centring, and its root saves one direction.
    labels = f.new_zeros(f.shape[:2], dtype=torch.long)
    root = CategoricalLikelihood().hessian_root(torch.zeros_like(f), labels)
    return Directions(root * math.sqrt(width), group.layout)


def _jacobian_width(group: Linearisation) -> int:
    """How many exact directions a position has."""
    return group.layout.width - group.likelihood.link.is_softmax
