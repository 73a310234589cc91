"""All that the rest of the package may ask of a likelihood."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from ..model.layout import OutputLayout
from ..support.ranks import Ranks
from .labels import Labels
from .links.base import Link
from .noise import Noise


class View(NamedTuple):
    """One way to predict from a fit whose likelihood joins several outputs."""

    likelihood: "FoldedLikelihood"
    class_dim: int | None


@dataclass(frozen=True)
class FoldedLikelihood(ABC):
    """A likelihood over float64 outputs f that are folded to (batch, positions, width).

    A new one is a frozen dataclass with `log_prob`, `hessian_root` and `sample`, whose targets y
    are those of `labels.fold`. Its fields are saved as JSON. It has three parts, which it may
    replace: `labels` reads the targets, `link` turns uncertain outputs into a prediction, and
    `noise` is what tuning may change.
    """

    is_symmetric: ClassVar[bool] = False  # its classes are places, whose order means nothing

    # The name of the user's own class, which a file cannot hold, so that `load` must be given it.
    user_class: str | None = field(default=None, kw_only=True, repr=False)

    @abstractmethod
    def log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        """log p(y | f) for each example, (batch,), at a noise factor of 1."""

    @abstractmethod
    def hessian_root(self, f: Tensor, y: Tensor) -> Tensor:
        """V (batch, positions, rank, width), with VᵀV the Hessian of −log p at each position."""

    @abstractmethod
    def sample(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> Tensor:
        """Draw one target for each example, in the user's shape."""

    # The parts

    @property
    def labels(self) -> Labels:
        """How targets are read. By default there is one number for each output."""
        return Labels()

    @property
    def link(self) -> Link:
        """What uncertain outputs say about the targets. By default, nothing but their density."""
        return Link(self.log_prob)

    @property
    def noise(self) -> Noise:
        """The noise that can be changed after a fit. By default there is none."""
        return Noise()

    def with_noise(self, noise: Noise) -> Self:
        """This likelihood with a changed copy of its `noise`."""
        return self

    def at_noise_factor(self, factor: float) -> Self:
        """This likelihood with another common factor on its noise."""
        return self.with_noise(self.noise.at_factor(factor))

    # The outputs

    def layout(
        self, shape: tuple[int, ...], targets: Tensor | None, class_dim: int | None
    ) -> OutputLayout:
        """How outputs shaped (batch, *shape) fold. By default each is a position of its own."""
        return OutputLayout(shape, None)

    def for_layout(self, layout: OutputLayout) -> Self:
        """This likelihood, knowing whatever it needs to about outputs of that layout."""
        return self

    def check_outputs(self, f: Tensor, last_operation: str) -> None:  # noqa: B027
        """Refuse outputs that cannot be right. `last_operation` names their autograd node."""

    def on_zero_curvature(self) -> None:  # noqa: B027
        """Refuse a fit whose Hessian was zero on all the data, if that is a mistake."""

    # Shortcuts for the fit, whose defaults are always right

    def rank(self, width: int) -> int:
        """At most how many vectors `hessian_root` gives for a position."""
        return width

    def sketch(self, f: Tensor, y: Tensor, signs: Tensor) -> Tensor:
        """Random vectors whose second moment is the Hessian.

        They are shaped like the random `signs`, (batch, positions, draws, width).
        """
        root = self.hessian_root(f, y)
        return signs[..., : root.shape[2]] @ root

    def evidence_terms(self, f: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The summed log-likelihood without the squares that the noise divides, and their sum."""
        return self.log_prob(f, y).sum().detach(), f.new_zeros(())

    def unweighted(self, y: Tensor) -> tuple[Self, Tensor]:
        """The likelihood and its targets without class weights, as a prediction is scored."""
        return self, y

    # Several outputs in one fit

    def views(self) -> list[View]:
        """The likelihoods that predict in this one's place, if it joins several outputs."""
        return []

    def agreed_by(self, ranks: Ranks) -> Self:
        """This likelihood with what the other ranks' data has shown. A rank may have had none."""
        return self

    # The file

    @property
    def format_version(self) -> int:
        """That of the oldest file that can hold this likelihood."""
        return 1

    def options(self) -> dict[str, Any]:
        """What `from_options` needs to make this likelihood again, as JSON."""
        return {name: getattr(self, name) for name in self.option_names()}

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """The likelihood that gave these `options`. A KeyError says that one is missing."""
        return cls(**{name: options[name] for name in cls.option_names()})

    @classmethod
    def option_names(cls) -> list[str]:
        """The fields that a user sets, which are those that are printed."""
        return [option.name for option in fields(cls) if option.repr]
