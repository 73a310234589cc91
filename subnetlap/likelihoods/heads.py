"""A likelihood for each of several heads, which are independent given the outputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.labelling import side_by_side, with_packed, with_part
from ..errors import SubnetlapError, TooLargeError
from ..model.calling import ModelCall
from ..model.heads import HeadForm, HeadLabelling, JoinedShape
from ..model.layout import TOGETHER, OutputLayout
from ..support.devices import CPU, to_float64
from ..support.ranks import Ranks
from .base import FoldedLikelihood, View
from .links import Quadrature

_NONE = torch.empty(1, 0, device=CPU)  # the targets of inputs that have none


class _Head(NamedTuple):
    """How one head lies in a group's joined outputs and targets."""

    likelihood: FoldedLikelihood
    layout: OutputLayout
    target_shape: tuple[int, ...]  # of one example's, as `likelihood._targets` gives them
    target_dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def rank(self) -> int:
        return self.layout.positions * self.likelihood._rank(self.layout.width)

    def flattened(self, vectors: Tensor) -> Tensor:
        """(batch, positions, k, width) -> (batch, k, size), in the order of the outputs."""
        whole = self.layout.unfold(vectors.transpose(1, 2).flatten(0, 1))
        return whole.reshape(len(vectors), vectors.shape[2], self.size)


@dataclass(frozen=True)
class _JoinedLayout(OutputLayout):
    heads: tuple[_Head, ...] = field(default=(), compare=False)
    last_operations: Mapping[int, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Heads(FoldedLikelihood):
    """Over the joined outputs, as one position. Predictions are made by its `_views`.

    A head's noise is part of the curvature, so each of `heads` has a noise factor of 1.
    """

    form: HeadForm
    heads: tuple[FoldedLikelihood, ...]
    axes: tuple[int | None, ...]  # each head's class axis, once it is known
    _joined: _JoinedLayout = field(default=_JoinedLayout((), TOGETHER), compare=False, repr=False)

    def _reading(self, call: ModelCall) -> ModelCall:
        output = replace(call.output, form=self.form)
        return replace(call, output=output, labelling=HeadLabelling(self.form))

    def _as_on_all(self, ranks: Ranks) -> Self:
        for axis in self.axes:
            ranks.require_same("class axes", "pass class_dim to fit", axis)
        each_head = zip(*ranks.gather(self.axes), strict=True)
        return replace(self, axes=tuple(next(filter(None, axes), None) for axes in each_head))

    def _views(self) -> list[View]:
        pairs = zip(self.heads, self.axes, strict=True)
        return [View(head._with_noise_held(), axis) for head, axis in pairs]

    def _layout(
        self, shape: tuple[int, ...], targets: Tensor | None, class_dim: Any
    ) -> OutputLayout:
        if not isinstance(shape, JoinedShape):
            return self._joined if shape == self._joined.shape else OutputLayout(shape, TOGETHER)
        given = self.form.per_head("class_dim", class_dim) or [class_dim] * len(self.heads)
        heads = []
        for index, (likelihood, own) in enumerate(zip(self.heads, shape.heads, strict=True)):
            batch, axis = with_part(shape.batch, index), self.axes[index] or given[index]
            with self._naming(index):
                layout = likelihood._layout(own, batch.targets, axis)
                likelihood = likelihood._for_layout(layout)
                y = _NONE if batch.targets is None else likelihood._targets(batch[:1], layout)
            heads.append(_Head(likelihood, layout, tuple(y.shape[1:]), y.dtype))
        return _JoinedLayout(tuple(shape), TOGETHER, tuple(heads), shape.last_operations)

    def _for_layout(self, layout: OutputLayout) -> Self:
        if not isinstance(layout, _JoinedLayout):
            return self
        return replace(
            self, axes=tuple(h.layout.axis or None for h in layout.heads), _joined=layout
        )

    def _targets(self, batch: Batch, layout: OutputLayout) -> Tensor:
        """(batch, 1, total): each head's own, side by side."""
        columns = []
        for index, head in enumerate(self._joined.heads):
            with self._naming(index):
                own = head.likelihood._targets(with_part(batch, index), head.layout)
            columns.append(to_float64(own).reshape(len(own), -1))
        return torch.cat(columns, dim=1).unsqueeze(1)

    def _with_any_targets(
        self, batch: Batch, layout: OutputLayout, real: Callable[[OutputLayout], Tensor | None]
    ) -> Batch | None:
        own = [
            h.likelihood._any_targets(batch, h.layout, real(h.layout)) for h in self._joined.heads
        ]
        found = [each for each in own if each is not None]
        return with_packed(batch, found) if len(found) == len(own) else None

    def _check_outputs(self, f: Tensor, last_operation: str) -> None:
        for index, (head, own) in enumerate(zip(self._joined.heads, self._parts(f), strict=True)):
            with self._naming(index):
                head.likelihood._check_outputs(own, self._joined.last_operations.get(index, ""))

    def _check_flat(self) -> None:
        for head in self.heads:
            head._check_flat()

    def _log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        return torch.stack([h.likelihood._log_prob(a, b) for h, a, b in self._each(f, y)]).sum(
            dim=0
        )

    def _rank(self, width: int) -> int:
        return sum(head.rank for head in self._joined.heads)

    def _root(self, f: Tensor, y: Tensor) -> Tensor:
        root, row, column = f.new_zeros(len(f), self._rank(f.shape[2]), f.shape[2]), 0, 0
        for head, own, targets in self._each(f, y):
            vectors, layout = head.likelihood._root(own, targets), head.layout
            positions, count = vectors.shape[1:3]
            places = torch.arange(head.size, device=f.device).view(1, *layout.shape)
            places = layout.fold(places + column).unsqueeze(2).expand_as(vectors).flatten(1, 2)
            root[:, row : row + positions * count].scatter_(2, places, vectors.flatten(1, 2))
            row, column = row + head.rank, column + head.size
        return root.unsqueeze(1)

    def _sketch(self, f: Tensor, y: Tensor, signs: Tensor) -> Tensor:
        vectors, draws = [], signs.split([head.size for head in self._joined.heads], dim=3)
        for (head, own, targets), some in zip(self._each(f, y), draws, strict=True):
            some = some[:, 0].unflatten(2, own.shape[1:]).transpose(1, 2)
            vectors.append(head.flattened(head.likelihood._sketch(own, targets, some)))
        if self._shares_shape:  # a noise can be changed only if no vector mixes the heads
            zeros = [torch.zeros_like(each) for each in vectors]
            vectors = [
                torch.cat([own if at == index else zero for at in range(len(vectors))], dim=1)
                for index, (own, zero) in enumerate(zip(vectors, zeros, strict=True))
            ]
        return torch.cat(vectors, dim=2).unsqueeze(1)

    def _draw(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> NoReturn:
        raise NotImplementedError("each view draws its own")

    def _log_predictive(self, f: Tensor, covariance: Tensor, y: Tensor, link: Quadrature) -> Tensor:
        return self._log_predictives(f, covariance[None], y, link)[0]

    def _log_predictives(
        self, f: Tensor, covariances: Tensor, y: Tensor, link: Quadrature
    ) -> Tensor:
        """Each position of each head on its own, as it is predicted."""
        places = self._parts(torch.arange(f.shape[2], device=f.device).view(1, 1, -1))
        terms = []
        for (head, own, targets), at in zip(self._each(f, y), places, strict=True):
            blocks = covariances[:, :, 0][:, :, at[0, :, :, None], at[0, :, None, :]]
            terms.append(head.likelihood._log_predictives(own, blocks, targets, link))
        return torch.stack(terms).sum(dim=0)

    # The noise

    def _with_noise(self, noise_std: Any) -> Self:
        if (noises := self.form.per_head("noise_std", noise_std)) is None:
            anywhere = any(head._has_noise for head in self.heads)
            noises = [noise_std if head._has_noise or not anywhere else None for head in self.heads]
        heads = []
        for index, (head, noise) in enumerate(zip(self.heads, noises, strict=True)):
            with self._naming(index):
                heads.append(head if noise is None else head._with_noise(noise)._at_unit_factor())
        return replace(self, heads=tuple(heads))

    def _noise_factors(self, noise_std: Any) -> Tensor:
        """(heads,), by which a new `noise_std` differs from the fit's."""
        pairs = zip(self.heads, self._with_noise(noise_std).heads, strict=True)
        factors = [
            old._with_fitted_noise(new._noise_std)._noise_factor if old._has_noise else 1.0
            for old, new in pairs
        ]
        return torch.tensor(factors, dtype=torch.float64, device=CPU)

    def _with_noise_times(self, factors: Sequence[float]) -> Self:
        pairs = zip(self.heads, factors, strict=True)
        heads = tuple(head._at_noise_factor(factor)._at_unit_factor() for head, factor in pairs)
        return replace(self, heads=heads, _joined=_JoinedLayout((), TOGETHER))

    @property
    def _shares_shape(self) -> tuple[int, ...]:
        """For each head, the sum of its squared residuals and their number."""
        return (len(self.heads), 2) if any(head._has_noise for head in self.heads) else ()

    def _share_count(self, shape: Sequence[int]) -> int:
        return shape[0]

    def _sketch_count(self, draws: int) -> int:
        return draws * len(self.heads) if self._shares_shape else draws

    def _shares_of_directions(self, draws: int | None) -> list[int]:
        heads = enumerate(self._joined.heads)
        return [index for index, head in heads for _ in range(draws or head.rank)]

    def _residual_sums(self, f: Tensor, y: Tensor, layout: OutputLayout, shape: Any) -> Tensor:
        sums = f.new_zeros(shape)
        for index, (head, own, targets) in enumerate(self._each(f, y)):
            if head.likelihood._has_noise:
                squares = head.likelihood._squares(own, targets)
                sums[index, 0], sums[index, 1] = squares.sum(), squares.numel()
        return sums

    @property
    def _format_version(self) -> int:
        return 2

    def _parts(self, f: Tensor) -> list[Tensor]:
        """Each head's folded outputs."""
        layouts = [head.layout for head in self._joined.heads]
        pieces = side_by_side(f[:, 0], [layout.shape for layout in layouts])
        return [layout.fold(piece) for layout, piece in zip(layouts, pieces, strict=True)]

    def _each(self, f: Tensor, y: Tensor) -> Iterator[tuple[_Head, Tensor, Tensor]]:
        heads = self._joined.heads
        targets = side_by_side(y[:, 0], [head.target_shape for head in heads])
        for head, own, theirs in zip(heads, self._parts(f), targets, strict=True):
            yield head, own, theirs.to(head.target_dtype)

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except TooLargeError:
            raise
        except SubnetlapError as error:
            raise type(error)(f"In the head {self.form.keys[index]!r}: {error}") from None
