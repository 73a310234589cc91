"""What the model's outputs mean."""

from .custom import Likelihood
from .public import Bernoulli, Categorical, Gaussian, Heteroscedastic, NextToken

__all__ = ["Bernoulli", "Categorical", "Gaussian", "Heteroscedastic", "Likelihood", "NextToken"]
