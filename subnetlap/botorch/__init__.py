"""A posterior as a BoTorch model, for Bayesian optimisation. Needs botorch."""

from importlib.util import find_spec

if find_spec("botorch") is None:
    raise ImportError('sl.botorch needs BoTorch: pip install "subnetlap[botorch]"')

from .model import LaplaceModel  # noqa: E402

__all__ = ["LaplaceModel"]
