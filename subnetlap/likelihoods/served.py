"""Each likelihood's prediction as plain tensor code, which torch.export and ONNX can follow."""

from dataclasses import astuple

import torch
from torch import Tensor

from ..model.layout import OutputLayout
from ..support.buffers import Constants, Settings
from ..support.pieces import in_pieces
from .base import FoldedLikelihood
from .custom import CustomLikelihood
from .links import quadrature as links
from .links.adjustment import Adjustment
from .links.base import Fields
from .links.classes import ClassLink as Discrete
from .links.real import GaussianLink as Gaussian
from .links.real import HeteroscedasticLink as Heteroscedastic
from .preference import Reward

_MOST_UNROLLED = 64  # classes, up to which any exported program can be converted to ONNX


class ServedLink(Constants):
    """From folded outputs to `probs` or `total_variance`. This one, for any likelihood, to neither.

    Variances are shaped like f, and spreads and novelty as in `FoldedLikelihood._adjusted`.
    """

    def __init__(self, likelihood: FoldedLikelihood, by: Adjustment | None) -> None:
        super().__init__()
        self.likelihood, self.settings = likelihood, Settings(astuple(by) if by else ())

    def plain(
        self, f: Tensor, variances: Tensor, covariance: Tensor | None, layout: OutputLayout
    ) -> Fields:
        """`covariance` is (batch × positions, width, width), for a softmax."""
        return {}

    def adjusted(self, f: Tensor, spread: Tensor, novelty: Tensor, layout: OutputLayout) -> Fields:
        return {}

    @property
    def adjustment(self) -> Adjustment:
        return Adjustment(*self.settings.numbers)


class ClassLink(ServedLink):
    points: Tensor

    def plain(
        self, f: Tensor, variances: Tensor, covariance: Tensor | None, layout: OutputLayout
    ) -> Fields:
        logits, elements = f.flatten(0, 1), 2 * self.points.numel()
        if self.likelihood.link.is_softmax:
            probs = in_pieces(self._softmax, elements, logits, covariance)
        else:
            probs = in_pieces(self._sigmoid, elements, logits, variances.flatten(0, 1))
        return {"probs": layout.unfold(probs.view(f.shape))}

    def adjusted(self, f: Tensor, spread: Tensor, novelty: Tensor, layout: OutputLayout) -> Fields:
        link = self.likelihood.link
        assert isinstance(link, Discrete)
        log_probs = link.tempered(f, spread, novelty, self.adjustment)
        return {"probs": layout.unfold(log_probs[..., : f.shape[2]].exp())}

    def _softmax(self, logits: Tensor, covariance: Tensor) -> Tensor:
        dtype = self.points.dtype
        centre = (logits - logits.amax(dim=1, keepdim=True)).to(dtype).unsqueeze(2)
        return (_root(covariance).to(dtype) @ self.points + centre).softmax(dim=1).mean(dim=2)

    def _sigmoid(self, logits: Tensor, variances: Tensor) -> Tensor:
        draws = logits + variances.clamp(min=1e-30).sqrt() * self.points
        return (-draws).clamp(max=700).exp().add(1).reciprocal().mean(dim=1)


class GaussianLink(ServedLink):
    noises: Tensor

    def plain(
        self, f: Tensor, variances: Tensor, covariance: Tensor | None, layout: OutputLayout
    ) -> Fields:
        return {"total_variance": self._total(layout.unfold(variances), None)}

    def adjusted(self, f: Tensor, spread: Tensor, novelty: Tensor, layout: OutputLayout) -> Fields:
        return {"total_variance": self._total(layout.unfold(spread), layout.unfold(novelty))}

    def _total(self, variances: Tensor, novelty: Tensor | None) -> Tensor:
        noises = self.noises.expand_as(variances)
        if novelty is not None:
            variances = self.adjustment.widened(variances, noises, novelty)
        return variances + noises


class _HeteroscedasticLink(ServedLink):
    def plain(
        self, f: Tensor, variances: Tensor, covariance: Tensor | None, layout: OutputLayout
    ) -> Fields:
        fields = self.likelihood.link.from_moments(f, variances, {}, layout)
        return {"total_variance": fields["total_variance"]}

    def adjusted(self, f: Tensor, spread: Tensor, novelty: Tensor, layout: OutputLayout) -> Fields:
        fields = self.likelihood.link.calibrated(f, spread, novelty, self.adjustment, layout)
        return {"total_variance": fields["total_variance"]}


def served_link(
    likelihood: FoldedLikelihood,
    by: Adjustment | None,
    width: int,
    dtype: torch.dtype,
    device: torch.device,
) -> ServedLink | None:
    """Calibrated if there is an adjustment. None for a likelihood that has no such form."""
    link: ServedLink
    if isinstance(likelihood.link, Discrete):
        link = ClassLink(likelihood, by)
        link.keep(points=None if by else links.Quadrature(dtype).points(width, device))
    elif isinstance(likelihood.link, Gaussian):
        link = GaussianLink(likelihood, by)
        scale = by.scale if by and not likelihood.noise.is_free else 1.0  # one of several heads
        link.keep(noises=(scale * likelihood.noise.std).square().to(device))
    elif isinstance(likelihood.link, Heteroscedastic):
        link = _HeteroscedasticLink(likelihood, by)
    else:
        return (
            ServedLink(likelihood, by)
            if isinstance(likelihood, CustomLikelihood | Reward)
            else None
        )
    return link


def _root(covariance: Tensor) -> Tensor:
    """`links.logit_root`, which a traced program needs without a branch on any value."""
    if not torch.compiler.is_compiling():
        return links.logit_root(covariance, may_wait=False)
    for dim in 1, 2, 1, 2:
        covariance = covariance - covariance.mean(dim=dim, keepdim=True)
    width = covariance.shape[1]
    eye = torch.eye(width, dtype=covariance.dtype, device=covariance.device)
    floor = 1e-13 * (covariance * eye).sum(dim=(1, 2), keepdim=True) + 1e-30
    if torch.compiler.is_exporting() and (width <= _MOST_UNROLLED or _is_for_onnx()):
        return _unrolled_cholesky(covariance + floor * eye, floor) * eye.cumsum(dim=0)
    failed = torch.linalg.cholesky_ex(covariance + floor * eye)[1] != 0
    floor = torch.where(failed[:, None, None], 1e4 * floor, floor)
    root, status = torch.linalg.cholesky_ex(covariance + floor * eye)
    return root.masked_fill((status != 0)[:, None, None], torch.nan)


def _is_for_onnx() -> bool:
    return bool(torch.onnx.is_in_onnx_export())


def _unrolled_cholesky(matrix: Tensor, floor: Tensor) -> Tensor:
    """ONNX has no factorisations. A column whose pivot rounding has eaten is left out."""
    columns = []
    for index in range(matrix.shape[1]):
        column = matrix[:, :, index : index + 1]
        pivot = column[:, index : index + 1]
        column = column * (pivot > floor / 2) / pivot.maximum(floor / 2).sqrt()
        matrix = matrix - column * column.mT
        columns.append(column)
    return torch.cat(columns, dim=2)
