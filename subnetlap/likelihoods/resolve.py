"""From what a user passes as the likelihood to a `Family`."""

from typing import Any

from ..devices import host_values
from ..errors import SubnetlapError, check_choice
from ..prior import check_values
from .bernoulli import Bernoulli
from .categorical import Categorical
from .custom import Custom, Likelihood
from .family import Family
from .gaussian import Gaussian, Heteroscedastic

NAMES: dict[str, type[Family]] = {
    "classification": Categorical,
    "regression": Gaussian,
    "bernoulli": Bernoulli,
    "heteroscedastic": Heteroscedastic,
}


def resolve(likelihood: Any) -> Family:
    if isinstance(likelihood, Family):
        return likelihood
    if isinstance(likelihood, Likelihood) and not isinstance(likelihood, type):
        return Custom(likelihood)
    if not isinstance(likelihood, str):
        raise SubnetlapError(
            f"likelihood must be one of {list(NAMES)}, an instance from subnetlap.likelihoods, or "
            f"an object with log_prob(outputs, targets); got {likelihood!r}."
        )
    check_choice("likelihood", likelihood, NAMES)
    return NAMES[likelihood]()


def with_noise(family: Family, noise_std: Any) -> tuple[Family, float]:
    """The family with any noise per output built in, and the one factor that is left to tune."""
    check_values("noise_std", noise_std)
    noise = host_values("noise_std", noise_std)
    if not isinstance(family, Gaussian):
        if noise.numel() != 1 or float(noise) != 1:
            raise SubnetlapError('noise_std belongs to the likelihood "regression"; leave it out.')
        return family, 1.0
    if noise.numel() == 1:
        return Gaussian(), float(noise)
    return Gaussian(_pattern=noise.tolist()), 1.0
