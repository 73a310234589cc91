"""The variance that a last layer's weights give the model's outputs."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import UnsupportedModelError
from ...likelihoods.base import FoldedLikelihood
from ...model.layout import OutputLayout
from ...structures.last_layer import ClosedForm, OutputCovariances, log_sizes
from ...support.buffers import Constants
from ...support.devices import to_float64
from ...support.pieces import in_pieces
from .tail import Trace


class Moments(NamedTuple):
    """In float64, under R priors."""

    variances: Tensor  # (R, batch, positions, width); for a softmax, under the first prior alone
    sizes: Tensor | None  # (R, batch, positions, 1, 1): the traces of the likelihood's spreads
    covariance: Tensor | None = None  # (batch × positions, width, width), under the first prior
    score: Tensor | None = None  # (batch, 1, 2), as `Covariance.input_scores`

    @staticmethod
    def of_certain(f: Tensor, priors: int) -> "Moments":
        """For outputs whose last layer is not in the posterior."""
        zeros = torch.zeros_like(f).expand(priors, -1, -1, -1)
        return Moments(zeros, zeros[..., :1, None])

    def spreads(self, likelihood: FoldedLikelihood, priors: slice = slice(None)) -> Tensor:
        """No calibrated link reads the entries off the diagonal, which are left at zero."""
        if likelihood.link.is_softmax or self.variances.shape[3] == 1:
            assert self.sizes is not None
            return self.sizes[priors]
        return self.variances[priors].diag_embed()


class LastLayerReader(Constants):
    def __init__(self, head: ClosedForm, units: int, in_order: bool) -> None:
        """`in_order`: whether the classes at a position are all the layer's units, as they come."""
        super().__init__()
        self.head, self.units, self.in_order = head, units, in_order

    def forward(
        self,
        rows: Tensor,
        trace: Trace,
        f: Tensor,
        layout: OutputLayout,
        likelihood: FoldedLikelihood,
        *,
        sizes: bool = True,
        covariance: bool = False,
        score: bool = False,
    ) -> Moments:
        features = features_of(rows)
        places, slopes = _folded(trace, layout, features.device)
        if trace.normalised is not None and not (
            likelihood.link.is_softmax and trace.normalised == layout.axis
        ):
            raise UnsupportedModelError("a log-softmax comes after it, and not over its classes")
        if self.head.needs_plain_logits and not (
            trace.is_untouched and places is None and layout.width == self.units
        ):
            raise UnsupportedModelError(
                "Other steps follow the last layer for this input than for the module's example. "
                "Pass an input like this one as to_module(example=), or use predict."
            )
        if likelihood.link.is_softmax:
            probed = likelihood.link.contrast_count(layout.width) + 1 if sizes else 0
            wanted = probed, covariance, trace.normalised is not None
            variances, traces, matrices, sums = self._of_classes(
                features, places, slopes, f, *wanted
            )
        else:
            variances, traces, matrices, sums = self._of_outputs(features, places, slopes, f)
        if not score or sums is None:
            return Moments(variances, traces, matrices)
        means = sums.reshape(f.shape[0], 1, -1, 2).mean(dim=2)
        return Moments(variances, traces, matrices, log_sizes(means))

    def _of_outputs(
        self, features: Tensor, places: Tensor | None, slopes: Tensor | None, f: Tensor
    ) -> tuple[Tensor, Tensor, None, Tensor | None]:
        variances, sums = in_pieces(self._variances, self.head.row_elements, features)
        variances = variances.transpose(0, 1).flatten(1)
        if places is not None:
            variances = variances[:, places.flatten()]
            sums = None if sums is None else sums[places.flatten() // self.units]
        variances = variances.reshape(-1, *f.shape)
        variances = variances if slopes is None else variances * slopes.square()
        return variances, variances.sum(dim=3)[..., None, None], None, sums

    def _variances(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        covariances = self.head(features)
        return covariances.variances().transpose(0, 1), covariances.sums

    def _of_classes(
        self,
        features: Tensor,
        places: Tensor | None,
        slopes: Tensor | None,
        f: Tensor,
        probed: int,
        matrix: bool,
        normalised: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        width, units = f.shape[2], None
        if places is None and (width != self.units or not self.in_order):
            places = torch.arange(f.numel(), device=f.device).view(f.shape)
        if places is not None:
            features, units = self._picked(features, places.flatten(0, 1))
        elements = self.head.row_elements + (matrix or normalised) * 2 * width * self.units
        read = partial(self._classes, probed=probed, matrix=matrix, normalised=normalised)
        slopes = None if slopes is None else slopes.flatten(0, 1)
        variances, sizes, covariance, sums = in_pieces(
            read, elements, features, f.flatten(0, 1), units, slopes
        )
        sizes = None if sizes is None else sizes.T.reshape(-1, f.shape[0], f.shape[1], 1, 1)
        return variances.reshape(1, *f.shape), sizes, covariance, sums

    def _picked(self, features: Tensor, places: Tensor) -> tuple[Tensor, Tensor | None]:
        """The row of each position, and its units. NaN if a position has not one row's alone.

        The example that the module was made with had. A traced program cannot raise for another.
        """
        if self.in_order and places.shape[1] != self.units:
            raise UnsupportedModelError(
                f"The outputs have {places.shape[1]} classes, where the last layer has "
                f"{self.units}. Give the inputs the axes that they had in the fit, or use predict."
            )
        rows = places[:, 0] // self.units
        units = places - rows[:, None] * self.units
        if self.in_order:
            strays = units != torch.arange(self.units, device=units.device)
        else:
            twice = (units[:, :, None] == units[:, None]).long().sum(dim=2) > 1
            strays = (units < 0) | (units >= self.units) | twice
        features = features[rows].masked_fill(strays.any(dim=1, keepdim=True), torch.nan)
        return features, None if self.in_order else units.clamp(0, self.units - 1)

    def _classes(
        self,
        features: Tensor,
        f: Tensor,
        units: Tensor | None,
        slopes: Tensor | None,
        probed: int,
        matrix: bool,
        normalised: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        every: OutputCovariances = self.head(features)
        sums, sizes = every.sums, None
        every = every if units is None else every.of_units(units)
        if probed:
            sizes = _gap_variances(every, f, slopes, probed).T
        first = every.of_first_prior()
        if slopes is not None and (matrix or normalised):
            first, slopes = first.scaled(slopes), None
        # The links take off a shift common to all classes, which is all that a log-softmax adds.
        covariance = first.first_matrix() if matrix else None
        variances = first.centred_variances(f.exp()) if normalised else first.variances()
        variances = variances[0] if slopes is None else variances[0] * slopes.square()
        return variances, sizes, covariance, sums


def features_of(rows: Tensor) -> Tensor:
    """(n, inputs) -> (n, inputs + 1) in float64, as a `ClosedForm` takes them."""
    return torch.constant_pad_nd(to_float64(rows), (0, 1), 1.0)


def classes_are_in_order(trace: Trace, layout: OutputLayout, units: int) -> bool:
    """For an example; this reads values."""
    places = layout.fold(trace.all_places())
    order = torch.arange(units, device=places.device)
    return layout.width == units and bool((places % units == order).all())


def _gap_variances(
    every: OutputCovariances, f: Tensor, slopes: Tensor | None, count: int
) -> Tensor:
    """(R, n): the mean variance of a gap between two of the `count` likeliest classes."""
    if every.centred_total is not None:
        return every.centred_total * (2 / (count - 1))
    if count < f.shape[1]:
        top = f.topk(count, dim=1).indices
        every, slopes = every.of_units(top), None if slopes is None else slopes.gather(1, top)
    every = every if slopes is None else every.scaled(slopes)
    return every.centred_variances().sum(dim=2) * (2 / (count - 1))


def _folded(
    trace: Trace, layout: OutputLayout, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Places and slopes, (batch, positions, width)."""
    places, slopes = trace.places, trace.slopes
    if places is None and layout.axis and layout.axis != len(layout.shape):
        places = trace.all_places()
    return (
        None if places is None else layout.fold(places).to(device),
        None if slopes is None else layout.fold(slopes),
    )
