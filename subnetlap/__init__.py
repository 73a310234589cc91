"""Exact, fast subnetwork Laplace uncertainty for trained PyTorch models."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from . import gradients, likelihoods, select
from .data.sharing import shared
from .errors import (
    CheckpointError,
    StalePosteriorError,
    SubnetlapError,
    SubnetlapWarning,
    TooLargeError,
    UnsupportedModelError,
)
from .front import fit, load
from .jacobians.engines.rules.registry import register_rule
from .jacobians.front import gramian, jacobian, plan
from .jacobians.planning.plan import Plan
from .laplace import Laplace
from .model.answer_tokens import AnswerTokens
from .prediction.result import Prediction
from .subnet import Subnet
from .version import __version__ as __version__

if TYPE_CHECKING:
    from . import botorch as botorch
    from . import laplace_torch as laplace_torch
    from . import metrics as metrics
    from . import nn as nn
    from . import plot as plot

__all__ = [
    "AnswerTokens",
    "CheckpointError",
    "Laplace",
    "Plan",
    "Prediction",
    "StalePosteriorError",
    "Subnet",
    "SubnetlapError",
    "SubnetlapWarning",
    "TooLargeError",
    "UnsupportedModelError",
    "fit",
    "gradients",
    "gramian",
    "jacobian",
    "likelihoods",
    "load",
    "plan",
    "register_rule",
    "select",
    "shared",
]


def __getattr__(name: str) -> ModuleType:
    # These bring other libraries with them, or are seldom used, so they load late.
    if name in ("botorch", "laplace_torch", "metrics", "nn", "plot"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
