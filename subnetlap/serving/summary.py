"""From what a forward pass showed, to the tensors of a prediction."""

from copy import deepcopy
from typing import NamedTuple

from torch import Tensor

from ..likelihoods.links.base import Fields
from ..likelihoods.served import ServedLink
from ..model.layout import OutputLayout
from ..novelty.combined import Novelty
from ..novelty.features import NoveltyFeatures, as_field, is_flat, share_of_prior
from ..prediction.closed_form.last_layer import LastLayerReader, Moments
from ..prediction.closed_form.tail import Trace
from ..structures.last_layer import log_sizes
from ..support.buffers import Constants
from ..support.devices import at_least_float32, convert, to_float64


class Seen(NamedTuple):
    trace: Trace  # of the outputs
    rows: Tensor | None = None  # the last layer's inputs
    lengths: Tensor | None = None  # (n, layers, 2), for `log_sizes`, where no backward pass is run


class Summary(Constants):
    """All but the mean. It is calibrated if it has a `novelty`."""

    def __init__(
        self,
        class_dim: int | None,
        link: ServedLink,
        novelty: Novelty | None,
        last_layer: LastLayerReader | None,
    ) -> None:
        super().__init__()
        self.class_dim, self.link, self.last_layer = class_dim, link, last_layer
        self.novelty = deepcopy(novelty)

    def layout_of(self, outputs: Tensor) -> OutputLayout:
        return self.link.likelihood.layout(tuple(outputs.shape[1:]), None, self.class_dim)

    def forward(self, seen: Seen) -> Fields:
        outputs = seen.trace.tensor
        f = (layout := self.layout_of(outputs)).fold(to_float64(outputs))
        found = (self._plain if self.novelty is None else self._calibrated)(seen, f, layout)
        dtype = at_least_float32(outputs.dtype)
        return {name: convert(value, outputs.device, dtype) for name, value in found.items()}

    def _plain(self, seen: Seen, f: Tensor, layout: OutputLayout) -> Fields:
        likelihood, last = self.link.likelihood, self.last_layer
        assert last is not None and seen.rows is not None
        one_row = is_flat(layout) and seen.rows.shape[0] == f.shape[0]
        score = last.head.has_score and one_row and layout.positions * layout.width == last.units
        wanted = {"sizes": not score, "covariance": likelihood.link.is_softmax, "score": score}
        moments: Moments = last(seen.rows, seen.trace, f, layout, likelihood, **wanted)
        if moments.score is not None:
            novelty = moments.score[:, 0, 0]
        else:
            assert moments.sizes is not None
            novelty = as_field(share_of_prior(moments.sizes[0], moments.sizes[1], layout), layout)
        variances = moments.variances[0]
        linked = self.link.plain(f, variances, moments.covariance, layout)
        return {"variance": layout.unfold(variances), **linked, "novelty": novelty}

    def _calibrated(self, seen: Seen, f: Tensor, layout: OutputLayout) -> Fields:
        likelihood, found = self.link.likelihood, {}
        if self.last_layer is None:
            moments = Moments.of_certain(f, 3)
        else:
            score = is_flat(layout) and seen.lengths is None
            moments = self.last_layer(seen.rows, seen.trace, f, layout, likelihood, score=score)
            found["variance"] = layout.unfold(moments.variances[0])
        assert self.novelty is not None and moments.sizes is not None
        scores = moments.score if seen.lengths is None else log_sizes(to_float64(seen.lengths))
        signs = NoveltyFeatures.of(likelihood, layout, f, moments.sizes[1:], scores)
        novelty = self.novelty(signs)
        by_position = novelty.reshape(f.shape[0], -1, 1).expand(-1, f.shape[1], -1)
        spread = moments.spreads(likelihood, slice(1))[0]
        linked = self.link.adjusted(f, spread, by_position, layout)
        return {**found, **linked, "novelty": as_field(novelty, layout)}
