"""From what a forward pass showed, to the fields of a prediction."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...likelihoods.base import FoldedLikelihood
from ...likelihoods.links.adjustment import Adjustment
from ...likelihoods.links.base import Fields, Link
from ...likelihoods.links.quadrature import Quadrature
from ...model.layout import OutputLayout
from ...novelty.combined import Novelty
from ...novelty.features import NoveltyFeatures, as_field, share_of_prior
from ...posterior.state import FitState
from ...structures.last_layer.base import Priors
from ...support.devices import at_least_float32, to_float64
from ..calibration import Calibration, link_inputs
from .last_layer import LastLayerReader, Moments
from .many_classes import averaged, needs_no_matrix
from .tail import LastLayerPass


class Summary(NamedTuple):
    """Puts together the variance, then novelty, then the link.

    With a `novelty`, the reader's priors are the posterior's and any two that novelty compares.
    Without, they are the posterior's and the prior alone, and novelty is the last layer's own score
    or else the share of the prior's variance that is left.
    """

    likelihood: FoldedLikelihood
    link: Link
    by: Adjustment | Quadrature  # for the calibrated link, or for the plain one
    novelty: Novelty | None
    reader: LastLayerReader | None = None  # None if the last layer is not in the posterior
    reads_variance: bool = True  # whether the calibrated link does
    is_served: bool = False  # by a module, which gives fewer fields

    def fields(
        self,
        outputs: Tensor,
        layout: OutputLayout,
        shown: LastLayerPass | None,
        *,
        distances: Tensor | None = None,
        layer_scores: Tensor | None = None,
        blocks: OutputLayout | None = None,
    ) -> Fields:
        """A prediction's fields, in float64 but for `mean`, `covariance` and a quadrature's.

        Novelty reads the activations' `distances`, or else `layer_scores`, or else the last layer's
        own. With `blocks`, there is also a covariance between the outputs at each of its positions.
        """
        f = layout.fold(to_float64(outputs))
        fields = {"mean": outputs}
        linked = None
        if self.reader is None or shown is None:
            moments = Moments.of_certain(f, priors=3)
        else:
            matrix = None if blocks is None else at_least_float32(outputs.dtype)
            if isinstance(self.by, Quadrature):
                if needs_no_matrix(self.reader, layout, self.link, self.by):
                    linked = averaged(self.reader, shown, layout, self.link, self.by)
                else:
                    matrix = torch.float64  # as a root is taken of it
            moments = self.reader(shown, layout, self.link, matrix=matrix)
            fields["variance"] = layout.unfold(moments.variances[0])
            if blocks is not None:
                fields["covariance"] = _covariance(self.reader, shown, moments, blocks)
        novelty = self.novelty_of(f, layout, shown, moments, distances, layer_scores)
        linked = linked or self.linked(f, moments, novelty, layout)
        return {**fields, **linked, "novelty": novelty}

    def novelty_of(
        self,
        f: Tensor,
        layout: OutputLayout,
        shown: LastLayerPass | None,
        moments: Moments,
        distances: Tensor | None,
        layer_scores: Tensor | None = None,
    ) -> Tensor:
        """`Prediction.novelty` for folded outputs f."""
        if layer_scores is None:
            layer_scores = moments.layer_scores(layout)
        if self.novelty is not None:
            spreads = moments.traces[1:]
            features = NoveltyFeatures.of(
                self.likelihood, layout, f, spreads, layer_scores, distances
            )
            return as_field(self.novelty(features), layout)
        if layer_scores is not None and self._has_one_row(shown, layout):
            return layer_scores[:, 0, 0]
        return as_field(share_of_prior(moments.traces[0], moments.traces[1], layout), layout)

    def _has_one_row(self, shown: LastLayerPass | None, layout: OutputLayout) -> bool:
        """Whether an example's outputs are the results of just one row of the last layer."""
        assert self.reader is not None and shown is not None
        has_all_units = layout.positions * layout.width == self.reader.units
        return has_all_units and shown.rows.shape[0] == shown.trace.tensor.shape[0]

    def linked(self, f: Tensor, moments: Moments, novelty: Tensor, layout: OutputLayout) -> Fields:
        """The link's fields for folded outputs f."""
        if isinstance(self.by, Adjustment):
            spread = moments.spreads(self.link, priors=1)[0]
            spread, by_position = link_inputs(f, spread, novelty, self.reads_variance)
            link = self.link.served if self.is_served else self.link.calibrated
            return link(f, spread, by_position, self.by, layout)
        if moments.covariance is not None:
            return self.link.predict(f, moments.covariance, layout, self.by)
        if layout.width == 1:
            return self.link.predict(f, moments.traces[0], layout, self.by)
        return self.link.from_moments(f, moments.variances[0], {}, layout)


def priors_for(state: FitState, calibration: Calibration | None) -> Priors | None:
    """`FormSpec.priors` for the reader of a `Summary`."""
    if calibration is None:
        return None
    for_novelty = [(ridge, 1.0) for ridge in calibration.novelty_ridges]
    return ((state.covariance.ridge, state.covariance.scale), *for_novelty)


def tolerance(rounding: float) -> float:
    """By what share of their size results may differ from the exact route's, at this epsilon."""
    return max(2e-3, 16 * rounding)


def _covariance(
    reader: LastLayerReader, shown: LastLayerPass, moments: Moments, blocks: OutputLayout
) -> Tensor:
    """`Prediction.covariance`."""
    covariance = moments.covariance
    if blocks.width == 1:
        covariance = moments.variances[0]
    elif covariance is None:
        covariance = reader.by_position(shown, blocks, 1, torch.float64).covariance
    assert covariance is not None
    return covariance.reshape(-1, *blocks.position_shape, blocks.width, blocks.width)
