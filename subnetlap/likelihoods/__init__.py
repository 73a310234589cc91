"""What the model's outputs mean.

Inside the package a likelihood is a `FoldedLikelihood`; begin with base.py. Its three parts are in
labels.py, links/ and noise.py. public.py has the classes that users see.
"""

from .custom import Likelihood
from .public import Bernoulli, Categorical, Gaussian, Heteroscedastic, NextToken

__all__ = ["Bernoulli", "Categorical", "Gaussian", "Heteroscedastic", "Likelihood", "NextToken"]
