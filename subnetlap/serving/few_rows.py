"""The rest of a small prediction in NumPy, whose calls cost a third of torch's.

A link and a novelty take a hundred operations on a handful of numbers, which is several times what
a small model takes. This is `Summary`'s arithmetic once more, for a plain classifier or regressor.
It keeps nothing between calls, and `to_module` compares both with `predict`.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.links.base import Fields
from ..likelihoods.links.classes import MASKED_GAP, MOST_HEAT, MOST_UNIFORM, OUTLINE_FLOOR
from ..likelihoods.served import ClassLink, GaussianLink, ServedLink
from ..novelty.scores import TINY
from ..prediction.closed_form.last_layer import LastLayerReader, features_of
from ..structures.last_layer import SHORTEST, ClosedForm, OutputCovariances
from ..support.torch_internals import (
    function_modes,
    in_forward_mode,
    in_function_transform,
    own_buffers,
)
from .novelty import ServedNovelty

Array = np.ndarray
_MOST_ROWS, _MOST_ELEMENTS = 16, 2**15  # beyond which torch's kernels and threads are quicker
_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
_total, _largest = np.add.reduce, np.maximum.reduce


def fits(link: ServedLink, last: LastLayerReader) -> bool:
    """Whether a module's small requests can ever be taken here."""
    if last.head.needs_plain_logits:
        return False
    if isinstance(link, ClassLink) and link.likelihood.link.is_softmax:
        return last.in_order and link.likelihood.link.contrast_count(last.units) + 1 == last.units
    return isinstance(link, GaussianLink)


def predicted(
    outputs: Tensor,
    rows: Tensor,
    head: ClosedForm,
    link: ServedLink,
    novelty: ServedNovelty | None,
) -> Fields | None:
    """`outputs` are the layer's results for `rows`, in order. None leaves the request to torch."""
    shape = outputs.shape
    few = 0 < shape[0] <= min(_MOST_ROWS, _MOST_ELEMENTS // head.row_elements)
    if not (few and len(shape) <= 2 and rows.shape[0] == shape[0] and _is_plain(outputs, rows)):
        return None
    f = outputs.numpy().astype(np.float64).reshape(shape[0], -1)
    every = head.forward(features_of(rows))
    with np.errstate(all="ignore"):
        if not math.isfinite(_total(f, None)):
            return None
        sums = None if every.sums is None else np.log(every.sums.numpy() + SHORTEST)
        if isinstance(link, ClassLink):
            found = _of_classes(f, every, sums, link, novelty)
        else:
            found = _of_values(every, sums, link, novelty, shape)
    if found is None:
        return None
    dtype = _DTYPES[outputs.dtype]
    return {name: torch.from_numpy(values.astype(dtype)) for name, values in found.items()}


def _is_plain(outputs: Tensor, rows: Tensor) -> bool:
    """Whether nothing follows torch's operations, which NumPy's would escape."""
    if type(outputs) is not Tensor or outputs.requires_grad or rows.requires_grad:
        return False
    if not (outputs.is_cpu and rows.is_cpu and outputs.dtype in _DTYPES):
        return False
    return not (
        function_modes() or in_function_transform() or in_forward_mode() or torch.jit.is_tracing()
    )


def _of_classes(
    f: Array,
    every: OutputCovariances,
    sums: Array | None,
    link: ClassLink,
    novelty: ServedNovelty | None,
) -> dict[str, Array] | None:
    count, matrices = f.shape[1], _matrices(every)
    variances = matrices.diagonal(0, 2, 3)
    gaps = _total(variances, 2) - _total(matrices, (2, 3)) / count
    spreads = np.maximum(gaps * (2 / (count - 1)), TINY)
    f = f - _largest(f, 1, keepdims=True)
    if novelty is None:
        if (probs := _mean_softmax(f, matrices[0], own_buffers(link)["points"].numpy())) is None:
            return None
        return {"variance": variances[0], "probs": probs, "novelty": _share(spreads, sums)}
    centred = f - _total(f, 1, keepdims=True) / count
    outline = np.log(_total(centred * centred, 1) / (count - 1) + OUTLINE_FLOOR) / 2
    own = _novelty(novelty, spreads, sums, [outline], f.argmax(1))
    probs = _tempered(f, spreads[0], own, *link.settings.numbers)
    return {"variance": variances[0], "probs": probs, "novelty": own}


def _of_values(
    every: OutputCovariances,
    sums: Array | None,
    link: ServedLink,
    novelty: ServedNovelty | None,
    shape: torch.Size,
) -> dict[str, Array]:
    variances = every.variances().numpy()
    spreads = np.maximum(_total(variances, 2) / variances.shape[2], TINY)
    variance = variances[0].reshape(shape)
    total = variance + own_buffers(link)["noises"].numpy()
    if novelty is None:
        return {"variance": variance, "total_variance": total, "novelty": _share(spreads, sums)}
    own = _novelty(novelty, spreads, sums, [], np.zeros(shape[0], np.int64))
    factor = link.adjustment.widening(torch.from_numpy(own)).numpy()
    return {"variance": variance, "total_variance": (total.T * factor**2).T, "novelty": own}


def _matrices(every: OutputCovariances) -> Array:
    """(priors, n, C, C)."""
    if every.basis is None or every.gains is None:
        return every.variances().diag_embed().numpy()
    basis = every.basis.numpy()
    matrices = (basis * every.gains.numpy()[:, :, None]) @ basis.swapaxes(-1, -2)
    return matrices if every.diagonal is None else matrices + every.diagonal.diag_embed().numpy()


def _share(spreads: Array, sums: Array | None) -> Array:
    """The novelty before calibration."""
    return np.log(spreads[0]) - np.log(spreads[1]) if sums is None else sums[:, 0] - sums[:, 1]


def _novelty(
    novelty: ServedNovelty, spreads: Array, sums: Array | None, outline: list[Array], classes: Array
) -> Array:
    """The signs are as in `NoveltyFeatures`; the mean over the layers is the one layer's."""
    _, weak, reference = np.log(spreads)
    if sums is None:
        signs = [weak - reference, weak, reference]
    else:
        signs = [weak - reference, *[sums[:, 0] - sums[:, 1]] * 3, sums[:, 1]]
    own = own_buffers(novelty)
    found = np.array(signs + outline).T @ own["matrix"].numpy()
    found += own["offsets"].numpy().take(classes, 0, mode="clip")
    residuals = found[:, :-1]
    return found[:, -1] + np.log1p(_total(residuals * residuals, 1)) * own["gain"].item()


def _mean_softmax(f: Array, covariance: Array, points: Array) -> Array | None:
    """As `links.logit_root` and the Sobol link. None where the root needs mending."""
    centring = _centring(count := f.shape[1])
    covariance = centring @ (centring @ covariance @ centring) @ centring
    diagonal = covariance.reshape(-1, count * count)[:, :: count + 1]
    diagonal += 1e-13 * _total(diagonal, 1, keepdims=True) + 1e-200
    try:
        root = np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        return None
    draws = root.astype(points.dtype) @ points
    draws += f.astype(points.dtype)[:, :, None]
    draws -= _largest(draws, 1, keepdims=True)
    weights = 1 / _total(np.exp(draws, out=draws), 1)
    return (draws @ weights[:, :, None])[:, :, 0] / points.shape[1]


@cache
def _centring(count: int) -> Array:
    return np.eye(count) - 1 / count


def _tempered(
    f: Array, spread: Array, novelty: Array, scale: float, onset: float, strength: float
) -> Array:
    """As `Discrete._tempered`, for logits whose largest is 0."""
    alarm = strength / (1 + np.exp(2 * (onset - novelty)))
    heat = np.minimum(np.sqrt(1 + math.pi / 8 * scale**2 * spread) * (1 + alarm), MOST_HEAT)
    own, possible = np.exp(f.T * (scale / heat)), f.T > -MASKED_GAP
    uniform = np.minimum(alarm / 4, MOST_UNIFORM)
    probs = own * ((1 - uniform) / _total(own)) + possible * (uniform / _total(possible))
    return np.ascontiguousarray(probs.T)
