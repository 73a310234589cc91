"""The noises of several heads. Each is part of the curvature, so each has a factor of 1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..model.heads import HeadForm
from ..model.layout import OutputLayout
from ..support.devices import CPU
from .joined import JoinedLayout, naming_head
from .noise import Noise


@dataclass(frozen=True, kw_only=True)
class HeadNoise(Noise):
    """One noise for each head, whose groups are the heads."""

    form: HeadForm
    heads: tuple[Noise, ...]
    joined: JoinedLayout

    def given(self, noise_std: object) -> Self:
        stds = self.form.per_head("noise_std", noise_std)
        if stds is None:
            stds = [noise_std if n.is_free or not self.group_shape else None for n in self.heads]
        heads = []
        for index, (noise, std) in enumerate(zip(self.heads, stds, strict=True)):
            with naming_head(self.form, index):
                heads.append(noise if std is None else noise.given(std).absorbed())
        return replace(self, heads=tuple(heads))

    def factors_to(self, noise_std: object) -> Tensor:
        """(heads,): by what factor each head's new `noise_std` differs from the fit's."""
        pairs = zip(self.heads, self.given(noise_std).heads, strict=True)
        factors = [old.given_after_fit(new.std).factor for old, new in pairs]
        return torch.tensor(factors, dtype=torch.float64, device=CPU)

    @property
    def group_shape(self) -> tuple[int, ...]:
        return (len(self.heads),) if any(noise.is_free for noise in self.heads) else ()

    def sketch_count(self, draws: int) -> int:
        return draws * len(self.heads) if self.group_shape else draws

    def groups_of_directions(self, draws: int | None) -> list[int]:
        heads = enumerate(self.joined.heads)
        return [index for index, head in heads for _ in range(draws or head.rank)]

    def residual_sums(
        self, f: Tensor, y: Tensor, layout: OutputLayout, shape: Sequence[int]
    ) -> Tensor:
        sums = f.new_zeros(*shape, 2)
        for index, (head, head_f, head_y) in enumerate(self.joined.split(f, y)):
            if head.likelihood.noise.is_free:
                sums[index] = head.likelihood.noise.residual_sums(head_f, head_y, head.layout, ())
        return sums

    def times(self, factors: Tensor, shape: Sequence[int]) -> Self:
        pairs = zip(self.heads, factors.tolist(), strict=True)
        return replace(self, heads=tuple(noise.at_factor(k).absorbed() for noise, k in pairs))
