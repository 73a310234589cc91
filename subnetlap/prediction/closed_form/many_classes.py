"""Plain Laplace's probabilities over thousands of classes, with no matrix between them."""

from dataclasses import replace

import torch
from torch import Tensor

from ...likelihoods.links.base import Fields, Link
from ...likelihoods.links.quadrature import Quadrature
from ...model.layout import OutputLayout
from ...structures.last_layer.kron import KronForm
from ...support.devices import convert_like, to_float64
from ...support.forecast import paced
from .last_layer import LastLayerReader
from .tail import LastLayerPass, NotLastLayer

_MOST_FACTORISED = 4096  # classes, whose covariance takes a second to factorise for each example
_POINTS = 256
_DRAWN_AT_ONCE = 2**17  # logits, which then stay in a CPU's cache


def needs_no_matrix(
    reader: LastLayerReader, layout: OutputLayout, link: Link, quadrature: Quadrature
) -> bool:
    """Whether `averaged` is to give the link's fields, for classes too many to factorise."""
    takes_points = quadrature.name in ("sobol", "mc") and quadrature.kept_points is None
    has_many_classes = link.is_softmax and layout.width > _MOST_FACTORISED
    has_factors = isinstance(reader.form, KronForm)
    return quadrature.may_skip_root and takes_points and has_many_classes and has_factors


def averaged(
    reader: LastLayerReader,
    shown: LastLayerPass,
    layout: OutputLayout,
    link: Link,
    quadrature: Quadrature,
) -> Fields:
    """The link's fields, from points that the Kronecker factors place directly."""
    trace = shown.trace
    assert isinstance(reader.form, KronForm) and layout.axis is not None
    if not trace.has_units_on(layout.axis):
        raise NotLastLayer("the classes are not its units, in their order")
    f = layout.fold(to_float64(trace.tensor))
    logits = (f - f.amax(dim=2, keepdim=True)).flatten(0, 1).to(quadrature.dtype)
    fewer = replace(quadrature, samples=quadrature.samples or _POINTS)
    points = fewer.points(layout.width, f.device)
    points = points[:, : points.shape[1] // 2].T.contiguous()  # the link mirrors them
    changes = reader.form.root_matmul(to_float64(trace.features), points)
    if trace.slopes is not None:
        slopes = convert_like(layout.fold(trace.slopes).flatten(0, 1), points)
        changes = map(torch.mul, changes, slopes)

    means = [_mean_statistics(link, row, next(changes)) for row in paced(logits.unbind())]
    statistics = {
        name: torch.stack([mean[name] for mean in means]).unflatten(0, f.shape[:2])
        for name in means[0]
    }
    return link.from_moments(f, torch.zeros_like(f), statistics, layout)


def _mean_statistics(link: Link, logits: Tensor, changes: Tensor) -> Fields:
    """Average the link's `draw_statistics` for logits (C,) over changes (draws, C), mirrored."""
    at_once = max(1, _DRAWN_AT_ONCE // len(logits)) if logits.is_cpu else len(changes)
    sums: Fields = {}
    for block in changes[:, None, None].split(at_once):
        for name, terms in link.draw_statistics(logits, block, mirror=True).items():
            sums[name] = sums.get(name, 0) + terms.sum(dim=0)[0, 0].double()
    return {name: total / (2 * len(changes)) for name, total in sums.items()}
