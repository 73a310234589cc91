"""All that the rest of the package may ask of a likelihood."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.reading import make_batch
from ..errors import SubnetlapError
from ..model.calling import ModelCall
from ..model.layout import OutputLayout
from ..support.devices import to_float64
from ..support.numbers import check_values, host_values
from ..support.randomness import Seed
from ..support.randomness import generator as numpy_generator
from ..support.ranks import Ranks
from ..types import Numbers, Targets
from .adjustment import FOR_PRIOR_ALONE, Adjustment, Allowance
from .links import Quadrature, covariance_root

Fields = dict[str, Tensor]  # of a `Prediction`, by name


class View(NamedTuple):
    """A way to predict from a fit whose likelihood joins several outputs."""

    likelihood: "FoldedLikelihood"
    class_dim: int | None


class FoldedLikelihood(ABC):
    """A likelihood over folded float64 outputs f, shaped (batch, positions, width).

    The public methods are those of the `Likelihood` protocol. The others are for the package:
    their targets y are what `_targets` returned, and their covariances are shaped (batch,
    positions, width, width). The curvature is taken at a noise factor of 1.
    """

    _is_softmax: ClassVar[bool] = False  # so that a shift common to all outputs changes nothing
    _shifts_labels: ClassVar[bool] = False  # each position predicts the label after it
    _has_noise: ClassVar[bool] = False
    _allowance: ClassVar[Allowance] = FOR_PRIOR_ALONE

    def log_prob(
        self, outputs: Tensor, targets: Targets, *, class_dim: int | None = None
    ) -> Tensor:
        """log p(targets | outputs) for each example, (batch,).

        >>> sl.likelihoods.Categorical().log_prob(torch.zeros(1, 4), torch.tensor([2])).exp()
        tensor([0.2500])
        """
        _, f, y = self._folded(outputs, targets, class_dim)
        return self._log_prob(f, y).to(outputs.dtype).to(outputs.device)

    def hessian_root(
        self, outputs: Tensor, targets: Targets, *, class_dim: int | None = None
    ) -> Tensor:
        """V (batch, K, *outputs.shape[1:]), with VᵀV each example's Hessian or Fisher of −log p.

        >>> sl.likelihoods.Bernoulli().hessian_root(torch.zeros(1, 1), torch.ones(1, 1))
        tensor([[[0.5000]]])
        """
        layout, f, y = self._folded(outputs.detach(), targets, class_dim)
        apart = self._root(f, y).movedim(1, 3).diag_embed(dim1=1, dim2=3)  # (b, p, rank, p, width)
        root = layout.unfold(apart.flatten(0, 2)).unflatten(0, (len(f), -1))
        return root.to(outputs.dtype).to(outputs.device)

    def sample(
        self, outputs: Tensor, generator: Seed = None, *, class_dim: int | None = None
    ) -> Tensor:
        """One target for each example.

        >>> sl.likelihoods.Categorical().sample(torch.tensor([[0.0, 99.0]]))
        tensor([1])
        """
        layout = self._layout(tuple(outputs.shape[1:]), None, class_dim)
        drawn = self._draw(layout.fold(to_float64(outputs)), layout, numpy_generator(generator))
        return (drawn.to(outputs.dtype) if drawn.is_floating_point() else drawn).to(outputs.device)

    def _folded(
        self, outputs: Tensor, targets: Targets, class_dim: int | None
    ) -> tuple[OutputLayout, Tensor, Tensor]:
        batch = make_batch(outputs, targets)
        layout = self._layout(tuple(outputs.shape[1:]), batch.targets, class_dim)
        f = layout.fold(to_float64(outputs))
        return layout, f, self._targets(batch, layout).to(f.device)

    # Outputs, targets and curvature

    def _reading(self, call: ModelCall) -> ModelCall:
        """The call that gives this likelihood's outputs, and reads its batches."""
        return call

    def _as_on_all(self, ranks: Ranks) -> Self:
        """With what other ranks' data has shown. A rank may have had none."""
        return self

    def _views(self) -> list[View]:
        return []

    def _layout(
        self, shape: tuple[int, ...], targets: Tensor | None, class_dim: int | None
    ) -> OutputLayout:
        """How outputs shaped (batch, *shape) fold."""
        return OutputLayout(shape, None)

    def _for_layout(self, layout: OutputLayout) -> Self:
        return self

    @abstractmethod
    def _targets(self, batch: Batch, layout: OutputLayout) -> Tensor:
        """The batch's targets, checked and folded like the outputs."""

    def _any_targets(
        self, batch: Batch, layout: OutputLayout, real: Tensor | None
    ) -> Tensor | None:
        """Made-up targets in the user's form; None if the curvature may depend on the targets.

        They are ignored, if any can be, where `real` is false. It broadcasts to the positions.
        """
        return None

    def _with_any_targets(
        self, batch: Batch, layout: OutputLayout, real: Callable[[OutputLayout], Tensor | None]
    ) -> Batch | None:
        targets = self._any_targets(batch, layout, real(layout))
        return None if targets is None else replace(batch, targets=targets)

    def _check_outputs(self, f: Tensor, last_operation: str) -> None:  # noqa: B027
        """Refuse outputs that cannot be what the likelihood expects."""

    def _check_flat(self) -> None:  # noqa: B027
        """Called if the Hessian was zero on all the data."""

    @abstractmethod
    def _log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        """(batch,)."""

    def _rank(self, width: int) -> int:
        """At most how many vectors `_root` gives for a position."""
        return width

    @abstractmethod
    def _root(self, f: Tensor, y: Tensor) -> Tensor:
        """V (batch, positions, rank, width), with VᵀV the Hessian of −log p at each position."""

    def _sketch(self, f: Tensor, y: Tensor, signs: Tensor) -> Tensor:
        """Random vectors whose second moment is that Hessian, shaped like `signs`.

        `signs` is ±1, shaped (batch, positions, draws, width).
        """
        root = self._root(f, y)
        return signs[..., : root.shape[2]] @ root

    def _gradient(self, f: Tensor, y: Tensor) -> Tensor:
        """∂(−log p)/∂f, shaped like f."""
        f = f.detach().requires_grad_()
        return torch.autograd.grad(-self._log_prob(f, y).sum(), f)[0]

    def _fit_terms(self, f: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The summed log-likelihood without the squares that a noise divides, and those."""
        return self._log_prob(f, y).sum().detach(), f.new_zeros(())

    # The predictive

    @abstractmethod
    def _draw(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> Tensor:
        """One target for each example, in the user's shape."""

    def _is_estimated(self, layout: OutputLayout) -> bool:
        """Whether these outputs are so many that variances come from a few draws of the weights."""
        return False

    def _observed(self, y: Tensor) -> Tensor:
        """What was seen, without weights or noise, to score a prediction against.

        Real values (batch, positions, D); labels (batch, positions) with −1 for none; or shares of
        the classes (batch, positions, C), all zero for none.
        """
        return y

    def _plain(self, f: Tensor, layout: OutputLayout) -> Fields:
        """What the network says alone: a real target's fields, or the classes' folded `logits`."""
        return self._predict_from_moments(f, torch.zeros_like(f), {}, layout)

    def _reported_layout(self, layout: OutputLayout) -> OutputLayout:
        """Which outputs share a covariance in a prediction that keeps no more than it needs."""
        return layout

    def _predict(
        self, f: Tensor, covariance: Tensor, layout: OutputLayout, link: Quadrature
    ) -> Fields:
        """What outputs N(f, covariance) say about the targets."""
        return self._predict_from_moments(f, covariance.diagonal(dim1=2, dim2=3), {}, layout)

    def _draw_statistics(self, f: Tensor, changes: Tensor, mirror: bool) -> Fields:
        """Terms (draws, batch, ...) to average over sampled outputs f + changes.

        With `mirror`, f − changes are as likely, and may be used too.
        """
        return {}

    def _predict_from_moments(
        self, f: Tensor, variances: Tensor, statistics: Fields, layout: OutputLayout
    ) -> Fields:
        """The same as `_predict`, from sampled outputs' moments and mean `_draw_statistics`."""
        return {}

    def _log_predictive(self, f: Tensor, covariance: Tensor, y: Tensor, link: Quadrature) -> Tensor:
        """log p(y) (batch,) with the outputs N(f, covariance) averaged out.

        This one averages over the link's points, at all positions at once.
        """
        points = link.points(f.shape[2], f.device).double()
        spread = covariance_root(covariance.flatten(0, 1), link.may_wait) @ points
        draws = f.unsqueeze(1) + spread.unflatten(0, f.shape[:2]).movedim(3, 1)
        targets = y.repeat_interleave(points.shape[1], dim=0)
        values = self._log_prob(draws.flatten(0, 1), targets)
        return values.view(len(f), -1).logsumexp(dim=1) - math.log(points.shape[1])

    def _log_predictives(
        self, f: Tensor, covariances: Tensor, y: Tensor, link: Quadrature
    ) -> Tensor:
        """(n, batch), for n covariances along a new first axis."""
        return torch.stack([self._log_predictive(f, each, y, link) for each in covariances])

    # Calibration. A spread is a position's covariance, or (1, 1) for the summed variance along its
    # `_probes`. Novelty is shaped (batch, positions, 1).

    def _probes(self, f: Tensor) -> Tensor | None:
        """A few directions (batch, positions, k, width) that stand for all, if there are such."""
        return None

    def _probe_count(self, width: int) -> int:
        """How many `_probes` there are. They involve the largest outputs, one more than this."""
        return 0

    def _outline(self, f: Tensor) -> tuple[Tensor, Tensor]:
        """For novelty: a predicted class (batch, positions), and features (batch, positions, m)."""
        return f.new_zeros(f.shape[:2], dtype=torch.long), f[..., :0]

    def _has_target(self, y: Tensor, layout: OutputLayout) -> Tensor:
        """(batch, positions), false where the target is ignored."""
        return y.new_ones(len(y), layout.positions, dtype=torch.bool)

    def _unweighted(self, y: Tensor) -> tuple[Self, Tensor]:
        """The likelihood and its targets without weights on classes, as a prediction is scored."""
        return self, y

    def _steadied(self, f: Tensor, y: Tensor, scale: float, share: float) -> Tensor:
        """Targets for `_adjusted_log_prob`, with a `share` of their noise averaged out."""
        return y

    def _adjusted(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, layout: OutputLayout
    ) -> Fields:
        """The calibrated counterpart of `_predict`."""
        return {}

    def _adjusted_log_prob(
        self,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
        by: Adjustment,
        y: Tensor,
        link: Quadrature,
    ) -> Tensor:
        """The summed log p(y) under `_adjusted`."""
        pieces = zip(*(each.split(256) for each in (f, spread, y)), strict=True)
        return torch.cat([self._log_predictive(a, b, c, link) for a, b, c in pieces]).sum()

    # The noise, for a likelihood that has one to tune

    @property
    def _noise_factor(self) -> float:
        """The one number that tuning moves."""
        return 1.0

    @property
    def _noise_std(self) -> Tensor:
        """As the user would give it, in float64 on the CPU."""
        return host_values("noise_std", 1.0)

    def _with_noise(self, noise_std: Numbers) -> Self:
        """Before a fit, when the noise may have any proportions between the outputs."""
        check_values("noise_std", noise_std)
        noise = host_values("noise_std", noise_std)
        if noise.numel() != 1 or float(noise) != 1:
            raise SubnetlapError('noise_std belongs to the likelihood "regression"; leave it out.')
        return self

    def _with_fitted_noise(self, noise_std: Numbers) -> Self:
        """After a fit, which has made those proportions part of the curvature."""
        return self._with_noise(noise_std)

    def _at_noise_factor(self, factor: float) -> Self:
        return self

    def _squares(self, f: Tensor, y: Tensor) -> Tensor:
        """Squared residuals in units of the noise at a factor of 1, (batch, positions)."""
        raise NotImplementedError

    def _with_more_noise(self, y: Tensor, factors: Tensor) -> Tensor:
        """The targets as if each position's noise were `factors` (positions,) times as large."""
        return y

    def _with_typical_noise(self, typical: float) -> Self:
        """For examples that bring their own noise. Those without one get this."""
        raise SubnetlapError('A noise for each example belongs to the likelihood "regression".')

    def _at_unit_factor(self) -> Self:
        """The same noise, with all of it in the curvature."""
        return self

    def _with_noise_held(self) -> "FoldedLikelihood":
        """For one of several heads, whose noise cannot rescale the whole curvature."""
        return self

    # Shares of the curvature that are kept apart, so that each can have its own noise

    @property
    def _shares_shape(self) -> tuple[int, ...]:
        """That of `_residual_sums`, where the likelihood has shares other than its outputs."""
        return ()

    def _share_count(self, shape: Sequence[int]) -> int:
        return math.prod(shape)

    def _sketch_count(self, draws: int) -> int:
        """How many vectors `_sketch` makes of so many draws. Each lies within one share."""
        return draws

    def _shares_of_directions(self, draws: int | None) -> list[int]:
        """If there is a `_shares_shape`: of a sketch with so many draws, or of the exact GGN."""
        return []

    def _residual_sums(self, f: Tensor, y: Tensor, layout: OutputLayout, shape: Any) -> Tensor:
        return self._squares(f, y).reshape(len(f), *layout.shape).sum_to_size(shape)

    # The file

    @property
    def _format_version(self) -> int:
        return 1

    def _options(self) -> dict[str, Any]:
        """What `_from_options` needs, as JSON. A subclass must be a dataclass."""
        own: Any = self
        return {each.name: getattr(self, each.name) for each in fields(own)}

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> Self:
        own: Any = cls
        return cls(**{each.name: options[each.name] for each in fields(own)})

    @property
    def _type_name(self) -> str:
        return type(self).__name__
