"""The built-in likelihoods as users see them: a name, its options, and the public protocol."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ..data.reading import make_batch
from ..model.layout import OutputLayout
from ..support.devices import to_float64
from ..support.randomness import Seed
from ..support.randomness import generator as numpy_generator
from ..types import Numbers, Targets
from .base import FoldedLikelihood
from .bernoulli import BernoulliLikelihood
from .categorical import CategoricalLikelihood
from .gaussian import GaussianLikelihood
from .heteroscedastic import HeteroscedasticLikelihood
from .labels import IGNORED, weight_tuple
from .next_token import NextTokenLikelihood


class BuiltIn:
    """The methods of the `Likelihood` protocol, for outputs and targets in the user's shapes."""

    _folded_class: ClassVar[type[FoldedLikelihood]]

    def log_prob(
        self, outputs: Tensor, targets: Targets, *, class_dim: int | None = None
    ) -> Tensor:
        """log p(targets | outputs) for each example, (batch,).

        >>> sl.likelihoods.Categorical().log_prob(torch.zeros(1, 4), torch.tensor([2])).exp()
        tensor([0.2500])
        """
        _, f, y = self._fold(outputs, targets, class_dim)
        return folded(self).log_prob(f, y).to(outputs.dtype).to(outputs.device)

    def hessian_root(
        self, outputs: Tensor, targets: Targets, *, class_dim: int | None = None
    ) -> Tensor:
        """V (batch, K, *outputs.shape[1:]), with VᵀV each example's Hessian or Fisher of −log p.

        >>> sl.likelihoods.Bernoulli().hessian_root(torch.zeros(1, 1), torch.ones(1, 1))
        tensor([[[0.5000]]])
        """
        layout, f, y = self._fold(outputs.detach(), targets, class_dim)
        by_position = folded(self).hessian_root(f, y)
        apart = by_position.movedim(1, 3).diag_embed(dim1=1, dim2=3)  # (b, p, rank, p, width)
        root = layout.unfold(apart.flatten(0, 2)).unflatten(0, (len(f), -1))
        return root.to(outputs.dtype).to(outputs.device)

    def sample(
        self, outputs: Tensor, generator: Seed = None, *, class_dim: int | None = None
    ) -> Tensor:
        """One target for each example.

        >>> sl.likelihoods.Categorical().sample(torch.tensor([[0.0, 99.0]]))
        tensor([1])
        """
        likelihood = folded(self)
        layout = likelihood.layout(tuple(outputs.shape[1:]), None, class_dim)
        f = layout.fold(to_float64(outputs))
        targets = likelihood.sample(f, layout, numpy_generator(generator))
        if targets.is_floating_point():
            targets = targets.to(outputs.dtype)
        return targets.to(outputs.device)

    def _fold(
        self, outputs: Tensor, targets: Targets, class_dim: int | None
    ) -> tuple[OutputLayout, Tensor, Tensor]:
        likelihood = folded(self)
        batch = make_batch(outputs, targets)
        layout = likelihood.layout(tuple(outputs.shape[1:]), batch.targets, class_dim)
        f = layout.fold(to_float64(outputs))
        return layout, f, likelihood.labels.fold(batch, layout).to(f.device)


@dataclass(frozen=True)
class Categorical(BuiltIn):
    """Softmax over logits or log-probabilities; what `"classification"` stands for.

    Targets are labels, or one-hot or soft rows. `weight` (C,) multiplies the log-likelihood of each
    class, and labels equal to `ignore_index` add nothing.

    >>> x, y = torch.randn(20, 4), torch.randint(3, (20,))
    >>> likelihood = sl.likelihoods.Categorical(weight=[1.0, 1.0, 5.0])
    >>> sl.fit(nn.Linear(4, 3), [(x, y)], likelihood, 10).predict(x).probs.shape
    torch.Size([20, 3])
    """

    _folded_class: ClassVar[type[FoldedLikelihood]] = CategoricalLikelihood

    weight: Numbers | None = None
    ignore_index: int = IGNORED

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", weight_tuple("weight", self.weight))


@dataclass(frozen=True)
class NextToken(Categorical):
    """The logits at each position predict the label after it; what `"next_token"` stands for.

    Logits are (batch, positions, vocabulary). Labels are shaped like the input tokens and not
    shifted; a batch without any is its own. A label adds nothing if it is `ignore_index`, or if
    `attention_mask` is 0 at its position or the one before.

    >>> model = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 12))
    >>> tokens = torch.randint(12, (5, 7))
    >>> sl.fit(model, [(tokens, tokens)], "next_token").predict(tokens).probs.shape
    torch.Size([5, 7, 12])
    """

    _folded_class = NextTokenLikelihood


@dataclass(frozen=True)
class Bernoulli(BuiltIn):
    """A sigmoid of each logit; what `"bernoulli"` stands for.

    Targets lie in [0, 1] and are shaped like the outputs. `pos_weight`, one number or one for each
    entry of the last axis, multiplies the log-likelihood of positives. Targets equal to
    `ignore_index` add nothing.

    >>> x, y = torch.randn(20, 4), torch.randint(2, (20, 3))
    >>> likelihood = sl.likelihoods.Bernoulli(pos_weight=2.0)
    >>> sl.fit(nn.Linear(4, 3), [(x, y)], likelihood, 10).predict(x).probs.shape
    torch.Size([20, 3])
    """

    _folded_class = BernoulliLikelihood

    pos_weight: Numbers | None = None
    ignore_index: int = IGNORED

    def __post_init__(self) -> None:
        object.__setattr__(self, "pos_weight", weight_tuple("pos_weight", self.pos_weight))


@dataclass(frozen=True)
class Gaussian(BuiltIn):
    """Noise around each output, of size `fit(..., noise_std=)`; what `"regression"` stands for.

    >>> x, y = torch.randn(20, 4), torch.randn(20, 2)
    >>> laplace = sl.fit(nn.Linear(4, 2), [(x, y)], sl.likelihoods.Gaussian(), 10, noise_std=0.5)
    >>> laplace.predict(x).noise_variance[0]
    tensor([0.2500, 0.2500])
    """

    _folded_class = GaussianLikelihood


@dataclass(frozen=True)
class Heteroscedastic(BuiltIn):
    """Outputs that hold D means and then D log-variances along one axis, for D targets.

    The Hessian in these outputs is indefinite, so the curvature uses its expectation, the Fisher.

    >>> x, y = torch.randn(20, 4), torch.randn(20, 1)
    >>> laplace = sl.fit(nn.Linear(4, 2), [(x, y)], sl.likelihoods.Heteroscedastic(), 10)
    >>> laplace.predict(x).total_variance.shape
    torch.Size([20, 1])
    """

    _folded_class = HeteroscedasticLikelihood


def folded(built_in: BuiltIn) -> FoldedLikelihood:
    """The package's own form of a built-in likelihood, with the same options."""
    options = {name: getattr(built_in, name) for name in built_in._folded_class.option_names()}
    if type(built_in).__module__ != __name__:  # a user's subclass
        options["user_class"] = type(built_in).__name__
    return built_in._folded_class(**options)
