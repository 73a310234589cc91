"""The variance that a last layer's weights give the model's outputs."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...likelihoods.links.base import Link
from ...model.layout import OutputLayout
from ...novelty.features import is_flat
from ...structures.kron.inputs import log_sizes
from ...structures.last_layer.base import ClosedForm, LastLayer, OutputCovariances, Reads
from ...support.buffers import Constants
from ...support.devices import float64_device, to_float64
from ...support.pieces import in_pieces
from .steps import Trace
from .tail import LastLayerPass, NotLastLayer


class Moments(NamedTuple):
    """The second moments of folded outputs under R priors, in float64 but for a `covariance`."""

    variances: Tensor  # (R, batch, positions, width); for a softmax, under the first prior alone
    traces: Tensor  # (R, batch, positions, 1, 1), of the link's spreads
    covariance: Tensor | None = None  # (batch, positions, width, width), under the first prior
    lengths: Tensor | None = None  # (n, 2), of the features that the outputs came from

    @staticmethod
    def of_certain(f: Tensor, priors: int) -> "Moments":
        """The moments of outputs whose last layer is not in the posterior."""
        zeros = torch.zeros_like(f).expand(priors, -1, -1, -1)
        return Moments(zeros, zeros[..., :1, None])

    def spreads(self, link: Link, priors: int | None = None) -> Tensor:
        """The link's spreads under the first few priors."""
        if link.is_softmax or self.variances.shape[3] == 1:
            return self.traces[:priors]
        return self.variances[:priors].unsqueeze(4)

    def layer_scores(self, layout: OutputLayout) -> Tensor | None:
        """The layer's scores (batch, 1, 2) for flat outputs' novelty, if its inputs are known."""
        if self.lengths is None or not is_flat(layout):
            return None
        return log_sizes(self.lengths.reshape(self.variances.shape[1], 1, -1, 2).mean(dim=2))


class LastLayerReader(Constants):
    """Carries a closed form's covariances through the steps that follow the layer.

    `in_order` says that the classes at a position are all the layer's units, as they come.
    """

    def __init__(self, form: ClosedForm, layer: LastLayer, in_order: bool) -> None:
        super().__init__()
        self.form = form
        self.units, features = layer.shape
        self.row_bytes = 8 * form.row_elements + 32 * features  # with their copies on the way
        self.in_order = in_order

    def forward(
        self,
        shown: LastLayerPass,
        layout: OutputLayout,
        link: Link,
        *,
        matrix: torch.dtype | None = None,
    ) -> Moments:
        """The outputs' moments. A softmax's include the covariance, if `matrix` is a precision."""
        trace = shown.trace
        require_log_softmax_over_classes(trace, layout, link)
        if self.form.reads is Reads.GAPS and not are_plain_logits(trace, layout):
            raise NotLastLayer(
                "Other steps follow the last layer for this input than for the module's example. "
                "Pass an input like this one as to_module(example=), or use predict."
            )
        if link.is_softmax:
            return self.by_position(shown, layout, link.contrast_count(layout.width), matrix)
        places, slopes = _folded(trace, layout)
        variances, lengths = in_pieces(self._variances, self.form.row_elements, trace.features)
        variances = variances.transpose(0, 1).flatten(1)
        if places is not None:
            variances = variances[:, places.flatten()]
            lengths = None if lengths is None else lengths[places.flatten() // self.units]
        variances = variances.reshape(-1, trace.tensor.shape[0], layout.positions, layout.width)
        if slopes is not None:
            variances = variances * slopes.square()
        return Moments(variances, variances.sum(dim=3)[..., None, None], lengths=lengths)

    def by_position(
        self, shown: LastLayerPass, layout: OutputLayout, contrasts: int, matrix: torch.dtype | None
    ) -> Moments:
        """The moments where each position's outputs come from one row, and NaN where they do not.

        The traces are along so many `contrasts` between the largest outputs.
        """
        f = layout.fold(to_float64(shown.trace.tensor))
        features, units, slopes = self._by_position(shown.trace, layout)
        is_normalised = shown.trace.log_softmax_axis is not None
        elements = self.form.row_elements
        if matrix is not None or is_normalised:
            elements += 2 * layout.width * self.units
        read = partial(self._of_rows, contrasts=contrasts, matrix=matrix, normalised=is_normalised)
        variances, traces, covariance, lengths = in_pieces(
            read, elements, features, f.flatten(0, 1), units, slopes
        )
        if covariance is not None:
            covariance = covariance.reshape(*f.shape, layout.width)
        traces = traces.T.reshape(-1, f.shape[0], f.shape[1], 1, 1)
        return Moments(variances.reshape(1, *f.shape), traces, covariance, lengths)

    def along(
        self, shown: LastLayerPass, layout: OutputLayout, directions: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The covariances (R, batch, positions, m, m) along m `directions` at each position.

        Those are shaped (batch, positions, m, width). Also returns the lengths of `Moments`.
        """
        trace = shown.trace
        if trace.log_softmax_axis is not None:  # which takes off the probabilities' mean
            shares = layout.fold(to_float64(trace.tensor)).exp().unsqueeze(2)
            directions = directions - directions.sum(dim=3, keepdim=True) * shares
        features, units, slopes = self._by_position(trace, layout)
        vectors = directions.flatten(0, 1)
        if slopes is not None:
            vectors = vectors * slopes.unsqueeze(1)
        elements = self.form.row_elements + 4 * vectors[0].numel()
        covariances, lengths = in_pieces(self._along, elements, features, units, vectors)
        return covariances.transpose(0, 1).unflatten(1, directions.shape[:2]), lengths

    def _along(
        self, features: Tensor, units: Tensor | None, vectors: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        covariances: OutputCovariances = self.form(to_float64(features))
        if units is not None:
            zeros = vectors.new_zeros(*vectors.shape[:2], self.units)
            vectors = zeros.scatter(2, units.unsqueeze(1).expand_as(vectors), vectors)
        return covariances.along(vectors).transpose(0, 1), covariances.lengths

    def _by_position(
        self, trace: Trace, layout: OutputLayout
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """For each of n positions its features, and any units and slopes (n, width)."""
        places, slopes = _folded(trace, layout)
        if slopes is not None:
            slopes = slopes.flatten(0, 1)
        if places is None and layout.width == self.units:
            return trace.features, None, slopes
        features = to_float64(trace.features)
        if places is None:
            places = torch.arange(trace.tensor.numel(), device=features.device)
        return *self._picked(features, places.reshape(-1, layout.width)), slopes

    def _variances(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        covariances = self.form(to_float64(features))
        return covariances.variances().transpose(0, 1), covariances.lengths

    def _picked(self, features: Tensor, places: Tensor) -> tuple[Tensor, Tensor | None]:
        """The row of each position, and its units. A traced program cannot raise, and gives NaN."""
        if self.in_order and places.shape[1] != self.units:
            raise NotLastLayer(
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

    def _of_rows(
        self,
        features: Tensor,
        f: Tensor,
        units: Tensor | None,
        slopes: Tensor | None,
        contrasts: int,
        matrix: torch.dtype | None,
        normalised: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The fields of `Moments`, with the rows on axis 0."""
        are_plain = units is None and slopes is None and contrasts + 1 == self.units
        read = self.form.for_gaps if are_plain else self.form
        covariances: OutputCovariances = read(to_float64(features))
        lengths = covariances.lengths
        if units is not None:
            covariances = covariances.of_units(units)
        traces = _gap_variances(covariances, f, slopes, contrasts).T
        first = covariances.of_first_prior()
        variances = first.variances()[0]
        if slopes is not None:
            variances = variances * slopes.square()
        covariance = None
        if matrix is not None:
            covariance = first.scaled(slopes).first_matrix(torch.float64 if normalised else matrix)
        if normalised:  # a log-softmax takes off the mean that its probabilities weight
            shares = f.exp()
            variances = first.scaled(slopes).centred_variances(shares)[0]
            if covariance is not None:
                covariance = covariance - shares.unsqueeze(1) @ covariance
                covariance = covariance - covariance @ shares.unsqueeze(2)
        return variances, traces, covariance, lengths


def moments_suffice(link: Link, layout: OutputLayout) -> bool:
    """Whether `Moments` hold all that the link reads, if a position of `layout` is one block."""
    return layout.width == 1 or link.is_softmax or link.ignores_correlations


def are_plain_logits(trace: Trace, layout: OutputLayout) -> bool:
    """Whether the classes at each position are the layer's results, but for anything added."""
    is_untouched = trace.slopes is None and trace.log_softmax_axis is None
    return is_untouched and layout.axis is not None and trace.has_units_on(layout.axis)


def require_log_softmax_over_classes(trace: Trace, layout: OutputLayout, link: Link) -> None:
    """Raise NotLastLayer for a log-softmax that couples outputs which the link takes apart."""
    axis = trace.log_softmax_axis
    if axis is not None and not (link.is_softmax and axis == layout.axis):
        raise NotLastLayer("log_softmax comes after it")


def _gap_variances(
    covariances: OutputCovariances, f: Tensor, slopes: Tensor | None, contrasts: int
) -> Tensor:
    """(R, n): the mean variance of a gap between two of the `contrasts` + 1 likeliest classes."""
    if covariances.centred_total is not None:
        return covariances.centred_total * (2 / contrasts)
    if contrasts + 1 < f.shape[1]:
        top = f.topk(contrasts + 1, dim=1).indices
        covariances = covariances.of_units(top)
        slopes = None if slopes is None else slopes.gather(1, top)
    return covariances.scaled(slopes).centred_variances().sum(dim=2) * (2 / contrasts)


def _folded(trace: Trace, layout: OutputLayout) -> tuple[Tensor | None, Tensor | None]:
    """The trace's places and slopes, folded. The places are None if they count up."""
    device = float64_device(trace.features.device)
    counts_up = trace.places is None and trace.unit_axis is None
    if layout.axis:
        counts_up = (counts_up and layout.axis == len(layout.shape)) or trace.has_units_on(
            layout.axis
        )
    places = None if counts_up else layout.fold(trace.all_places()).to(device)
    slopes = None if trace.slopes is None else layout.fold(trace.slopes).to(device)
    return places, slopes
