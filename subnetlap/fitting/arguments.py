"""What the user asked of a fit."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ..data.streams import Stream
from ..likelihoods.registry import LikelihoodLike
from ..model.calling import ModelCall
from ..posterior.curvature import CurvatureSpec
from ..select.base import Selector
from ..subnet import weight_count
from ..support.numbers import host_values
from ..types import PriorValues


@dataclass(frozen=True, eq=False)
class FitArguments:
    """The arguments of `sl.fit`, checked. Its docstring says what they mean."""

    call: ModelCall
    stream: Stream
    likelihood: LikelihoodLike  # as the user gave it, for a selector of their own
    selector: Selector | None  # None if no subnet was given
    spec: CurvatureSpec  # whose kind is "ggn" while `curvature` is "auto"
    curvature: str
    structure: str
    engine: str
    prior_precision: PriorValues
    prior_mean: PriorValues
    scale_prior: bool
    temperature: float

    def prior_factor(self, size: int) -> float:
        """Return the factor on the prior's precision for a subnet of `size` weights."""
        return size / weight_count(self.call.model) if self.scale_prior else 1.0

    def typical_precision(self, size: int) -> float:
        """Return the prior precision's geometric mean, as a selector can take only one number."""
        precision = self.prior_precision
        values = precision.values() if isinstance(precision, Mapping) else [precision]
        flat = torch.cat([host_values("prior_precision", value).reshape(-1) for value in values])
        return float(flat.log().mean().exp()) * self.prior_factor(size)
