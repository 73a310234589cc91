"""A likelihood for each of several heads, which are independent given the outputs."""

from dataclasses import dataclass, field, replace
from typing import NoReturn, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.batches import Batch
from ..data.labelling import with_packed, with_part
from ..model.calling import ModelCall
from ..model.heads import HeadForm, HeadLabelling, JoinedShape
from ..model.layout import TOGETHER, OutputLayout
from ..support.devices import CPU, to_float64
from ..support.ranks import Ranks
from .base import FoldedLikelihood, View
from .head_noise import HeadNoise
from .joined import JoinedHead, JoinedLayout, naming_head
from .labels import Labels
from .links.base import Link
from .links.quadrature import Quadrature
from .noise import Noise

_NO_TARGETS = torch.empty(1, 0, device=CPU)
_NOT_SEEN = JoinedLayout((), TOGETHER)


@dataclass(frozen=True)
class HeadsLikelihood(FoldedLikelihood):
    """A likelihood over all heads' joined outputs, as one position. Its `views` predict."""

    form: HeadForm
    heads: tuple[FoldedLikelihood, ...]
    axes: tuple[int | None, ...]  # each head's class axis, once it is known
    joined: JoinedLayout = field(default=_NOT_SEEN, compare=False, repr=False)

    format_version = 2

    @property
    def labels(self) -> Labels:
        return _HeadLabels(self.form, self.joined)

    @property
    def link(self) -> Link:
        return _HeadsLink(self.log_prob, self.joined)

    @property
    def noise(self) -> HeadNoise:
        noises = tuple(head.noise for head in self.heads)
        return HeadNoise(form=self.form, heads=noises, joined=self.joined)

    def with_noise(self, noise: Noise) -> Self:
        assert isinstance(noise, HeadNoise)
        pairs = zip(self.heads, noise.heads, strict=True)
        heads = tuple(head.with_noise(head_noise) for head, head_noise in pairs)
        return self if heads == self.heads else replace(self, heads=heads, joined=_NOT_SEEN)

    def log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        terms = [head.likelihood.log_prob(a, b) for head, a, b in self.joined.split(f, y)]
        return torch.stack(terms).sum(dim=0)

    def hessian_root(self, f: Tensor, y: Tensor) -> Tensor:
        root = f.new_zeros(len(f), self.rank(f.shape[2]), f.shape[2])
        row = 0
        heads = zip(self.joined.split(f, y), _columns_of_heads(self.joined, f), strict=True)
        for (head, head_f, head_y), columns in heads:
            vectors = head.likelihood.hessian_root(head_f, head_y)
            places = columns.unsqueeze(2).expand_as(vectors).flatten(1, 2)
            root[:, row : row + places.shape[1]].scatter_(2, places, vectors.flatten(1, 2))
            row += head.rank
        return root.unsqueeze(1)

    def sample(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> NoReturn:
        raise NotImplementedError("each view draws its own")

    def layout(
        self, shape: tuple[int, ...], targets: Tensor | None, class_dim: int | None
    ) -> OutputLayout:
        if not isinstance(shape, JoinedShape):
            return self.joined if shape == self.joined.shape else OutputLayout(shape, TOGETHER)
        given_axes = self.form.per_head("class_dim", class_dim) or [class_dim] * len(self.heads)
        heads = []
        for index, head_shape in enumerate(shape.heads):
            batch = with_part(shape.batch, index)
            axis = self.axes[index] or given_axes[index]
            with naming_head(self.form, index):
                layout = self.heads[index].layout(head_shape, batch.targets, axis)
                likelihood = self.heads[index].for_layout(layout)
                y = _NO_TARGETS
                if batch.targets is not None:
                    y = likelihood.labels.fold(batch[:1], layout)
            heads.append(JoinedHead(likelihood, layout, tuple(y.shape[1:]), y.dtype))
        return JoinedLayout(tuple(shape), TOGETHER, tuple(heads), shape.last_operations)

    def for_layout(self, layout: OutputLayout) -> Self:
        if not isinstance(layout, JoinedLayout):
            return self
        axes = tuple(head.layout.axis or None for head in layout.heads)
        return replace(self, axes=axes, joined=layout)

    def check_outputs(self, f: Tensor, last_operation: str) -> None:
        for index, head_f in enumerate(self.joined.split_outputs(f)):
            operation = self.joined.last_operations.get(index, "")
            with naming_head(self.form, index):
                self.joined.heads[index].likelihood.check_outputs(head_f, operation)

    def on_zero_curvature(self) -> None:
        for head in self.heads:
            head.on_zero_curvature()

    def rank(self, width: int) -> int:
        return sum(head.rank for head in self.joined.heads)

    def sketch(self, f: Tensor, y: Tensor, signs: Tensor) -> Tensor:
        draws = signs.shape[2]
        by_head = signs[:, 0].split([head.size for head in self.joined.heads], dim=2)
        blocks = []
        for (head, head_f, head_y), flat in zip(self.joined.split(f, y), by_head, strict=True):
            head_signs = flat.unflatten(2, head_f.shape[1:]).transpose(1, 2)
            vectors = head.likelihood.sketch(head_f, head_y, head_signs)
            unfolded = head.layout.unfold(vectors.transpose(1, 2).flatten(0, 1))
            blocks.append(unfolded.reshape(len(f), draws, head.size))
        if self.noise.group_shape:  # a noise can be changed only if no vector mixes the heads
            last = len(blocks) - 1
            blocks = [
                pad(block, (0, 0, index * draws, (last - index) * draws))
                for index, block in enumerate(blocks)
            ]
        return torch.cat(blocks, dim=2).unsqueeze(1)

    def views(self) -> list[View]:
        pairs = zip(self.heads, self.axes, strict=True)
        return [View(head.with_noise(head.noise.held()), axis) for head, axis in pairs]

    def agreed_by(self, ranks: Ranks) -> Self:
        for axis in self.axes:
            ranks.require_same("class axes", "pass class_dim to fit", axis)
        by_head = zip(*ranks.gather(self.axes), strict=True)
        return replace(self, axes=tuple(next(filter(None, axes), None) for axes in by_head))


@dataclass(frozen=True)
class _HeadLabels(Labels):
    """Folds to (batch, 1, total): each head's folded targets, side by side."""

    form: HeadForm
    joined: JoinedLayout

    def configure(self, call: ModelCall) -> ModelCall:
        output = replace(call.output, form=self.form)
        return replace(call, output=output, labelling=HeadLabelling(self.form))

    def fold(self, batch: Batch, layout: OutputLayout) -> Tensor:
        columns = []
        for index, head in enumerate(self.joined.heads):
            with naming_head(self.form, index):
                y = head.likelihood.labels.fold(with_part(batch, index), head.layout)
            columns.append(to_float64(y).reshape(len(y), -1))
        return torch.cat(columns, dim=1).unsqueeze(1)

    def with_placeholders(self, batch: Batch, layout: OutputLayout) -> Batch | None:
        arrays = []
        for index, head in enumerate(self.joined.heads):
            targets = head.likelihood.labels.placeholders(with_part(batch, index), head.layout)
            if targets is None:
                return None
            arrays.append(targets)
        return with_packed(batch, arrays)


@dataclass(frozen=True, eq=False)
class _HeadsLink(Link):
    """Scores each position of each head on its own, as it is predicted."""

    joined: JoinedLayout

    def log_predictive(
        self, f: Tensor, covariance: Tensor, y: Tensor, quadrature: Quadrature
    ) -> Tensor:
        terms = []
        heads = zip(self.joined.split(f, y), _columns_of_heads(self.joined, f), strict=True)
        for (head, head_f, head_y), (columns,) in heads:
            blocks = covariance.squeeze(-3)[..., columns[:, :, None], columns[:, None, :]]
            terms.append(head.likelihood.link.log_predictive(head_f, blocks, head_y, quadrature))
        return torch.stack(terms).sum(dim=0)


def _columns_of_heads(joined: JoinedLayout, f: Tensor) -> list[Tensor]:
    """Where each head's outputs are among the joined ones, folded: (1, positions, width)."""
    return joined.split_outputs(torch.arange(f.shape[2], device=f.device).view(1, 1, -1))
