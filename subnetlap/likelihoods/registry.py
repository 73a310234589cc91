"""The likelihoods by name. A new one is one more line in `LIKELIHOODS`."""

from collections.abc import Mapping, Sequence

from ..errors import SubnetlapError, check_choice, warn
from ..model.heads import HeadForm
from . import bernoulli, categorical, gaussian, heteroscedastic, next_token, preference
from .base import FoldedLikelihood
from .custom import CustomLikelihood, Likelihood
from .heads import HeadsLikelihood
from .public import BuiltIn, folded

_OneLikelihood = str | Likelihood
LikelihoodLike = _OneLikelihood | Sequence[_OneLikelihood | None] | Mapping[str, _OneLikelihood]

LIKELIHOODS: dict[str, type[FoldedLikelihood]] = {
    "classification": categorical.CategoricalLikelihood,
    "regression": gaussian.GaussianLikelihood,
    "bernoulli": bernoulli.BernoulliLikelihood,
    "heteroscedastic": heteroscedastic.HeteroscedasticLikelihood,
    "preference": preference.PreferenceLikelihood,
    "next_token": next_token.NextTokenLikelihood,
}


def resolve(likelihood: LikelihoodLike | FoldedLikelihood) -> FoldedLikelihood:
    """The package's own form of whatever a user passes as a likelihood."""
    if isinstance(likelihood, FoldedLikelihood):
        return likelihood
    if isinstance(likelihood, BuiltIn):
        if type(likelihood).log_prob is not BuiltIn.log_prob:
            warn(
                f"{type(likelihood).__name__} overrides a built-in likelihood's log_prob, which "
                "the fit does not call; for a likelihood of your own, inherit from none of them."
            )
        return folded(likelihood)
    if isinstance(likelihood, Likelihood) and not isinstance(likelihood, type):
        return CustomLikelihood(likelihood, user_class=type(likelihood).__name__)
    if isinstance(likelihood, Mapping | tuple | list):
        return _heads(likelihood)
    if not isinstance(likelihood, str):
        raise SubnetlapError(
            f"likelihood must be one of {list(LIKELIHOODS)}, an instance from "
            f"subnetlap.likelihoods, or an object with log_prob(outputs, targets); "
            f"got {likelihood!r}."
        )
    check_choice("likelihood", likelihood, LIKELIHOODS)
    return LIKELIHOODS[likelihood]()


def _heads(
    likelihoods: Mapping[str, _OneLikelihood] | Sequence[_OneLikelihood | None],
) -> HeadsLikelihood:
    form = HeadForm.of(likelihoods)
    heads = tuple(map(resolve, form.pick(likelihoods) or ()))
    if any(head.views() for head in heads):
        raise SubnetlapError(
            'A head cannot hold further heads or be "preference"; flatten them with output=, and '
            "fit preferences on their own."
        )
    return HeadsLikelihood(form, heads, (None,) * len(heads))


def label_of(likelihood: FoldedLikelihood) -> str:
    """What a printed posterior calls its likelihood."""
    if isinstance(likelihood, HeadsLikelihood):
        return str(likelihood.form.build(list(map(label_of, likelihood.heads))))
    return name_of(likelihood) or "custom likelihood"


def name_of(likelihood: FoldedLikelihood) -> str | None:
    """The likelihood's key in `LIKELIHOODS`, or None for a user's own."""
    if likelihood.user_class is not None:
        return None
    return next((name for name, kind in LIKELIHOODS.items() if type(likelihood) is kind), None)
