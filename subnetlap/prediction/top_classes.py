"""`top_k`: the k likeliest classes, with the log-sum-exp of all the others as one more."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..decisions.scores import MARGIN, top_margin
from ..errors import SubnetlapError, UnsupportedModelError
from ..jacobians.directions import Directions
from ..likelihoods.links.base import Fields
from ..likelihoods.links.classes import biased
from ..likelihoods.links.quadrature import Quadrature, default_points, logit_root
from ..likelihoods.links.softmax import entropy_of
from ..model.layout import ABSENT, OutputLayout
from ..posterior.linearisation import LinearChunk, Linearisation, Outputs
from ..support.devices import to_float64
from ..support.pieces import slices
from .bases import Basis, Evaluated
from .drawn.correction import correction_factors, with_rest
from .predictor import CovarianceRoom, Predictor, Wanted

_SPARE_PASSES = 64  # backward passes for one example that cost less than a correction would


@dataclass(frozen=True, eq=False)
class TopClasses(Basis):
    """Directions for some of the likeliest classes and for the rest, or else for all classes."""

    k: int
    quadrature: Quadrature
    keeps_covariance: bool
    taken: int | None = None  # how many classes have a direction of their own; None: all, in order
    # (examples, positions, k + 1), on plain Laplace's probabilities and then its information
    correction: Tensor | None = None
    bias: Tensor | None = None  # the calibrated link's, which decides the classes' order

    @classmethod
    def of(
        cls,
        predictor: Predictor,
        group: Linearisation,
        wanted: Wanted,
        room: CovarianceRoom,
        quadrature: Quadrature,
    ) -> "TopClasses":
        """With the fewest directions that give `wanted.top_k` classes' fields."""
        k = wanted.top_k
        layout = group.layout
        link = group.likelihood.link
        if k is None or not link.is_softmax or k > layout.width:
            raise SubnetlapError(
                f'top_k={k} needs "classification" with at least that many classes.'
            )
        keeps = room.takes(len(group.batch), _blocks_of_top(layout, k))
        basis = cls(group, layout, k, quadrature, keeps)
        if predictor.calibration is not None and predictor.uses_calibrated_link(wanted):
            bias = predictor.calibration.adjustment.bias
            if bias is not None:  # the link's variance is still that of the network's own top
                return replace(basis, bias=bias)
        # The top directions depend on f, but an engine takes them as constants.
        if group.session.differentiable:
            return basis
        taken = k
        if predictor.calibration is not None:
            taken = max(k, link.contrast_count(layout.width) + 1)
        fewer = replace(basis, blocks=_blocks_of_top(layout, taken), taken=taken)
        if predictor.uses_calibrated_link(wanted):
            return fewer
        is_dear = layout.positions * (layout.width - k - 1) > _SPARE_PASSES
        if is_dear and layout.absent(group.batch) is None:  # the draws know of no padding
            with suppress(UnsupportedModelError):  # the model takes no draws
                correction = correction_factors(predictor.state, group, k, quadrature)
                return replace(fewer, correction=correction)
        return basis

    @property
    def cure(self) -> str:
        return "Lower top_k, or predict shorter inputs."

    def directions(self, outputs: Outputs) -> Directions:
        if self.taken is None:
            return super().directions(outputs)
        return Directions(_top_directions(outputs.f, self.taken), self.group.layout)

    def spreads(self, f: Tensor, covariances: Tensor) -> Tensor:
        if self.taken is not None:  # the directions are in order, and any rest comes last
            f = f.topk(self.blocks.width, dim=2).values
            ranks = torch.arange(self.blocks.width, dtype=f.dtype, device=f.device)
            f = f.where(f == ABSENT, -ranks)
        return self._along_contrasts(f, covariances)

    def fields(
        self, chunk: LinearChunk | Evaluated, covariance: Tensor, linked: Fields | None
    ) -> Fields:
        layout = self.group.layout
        ranked = chunk.f if self.bias is None else biased(chunk.f, self.bias, layout)
        classes = ranked.topk(self.k, dim=2).indices
        logits = chunk.f.gather(2, classes)
        top_covariance = self._narrowed(ranked, covariance)
        shape = (len(logits), *layout.position_shape)
        if linked is not None:
            probs = layout.fold(linked["probs"]).gather(2, classes)
            fields = dict(linked)
        else:
            if self.correction is None:
                probs, information = self._from_all_classes(chunk.f, covariance, classes)
            else:
                factors = self.correction[chunk.place]
                probs, information = self._corrected(chunk.f, top_covariance, classes, factors)
            everything = torch.cat([probs, 1 - probs.sum(dim=2, keepdim=True)], dim=2)
            entropy = entropy_of(everything.clamp(min=1e-300).log())
            fields = {"entropy": entropy.view(shape), "mutual_information": information.view(shape)}
        top_covariance = top_covariance[..., : self.k, : self.k]
        fields["mean"] = layout.unfold(logits).to(chunk.outputs.dtype)
        fields["variance"] = layout.unfold(top_covariance.diagonal(dim1=2, dim2=3))
        fields["probs"] = layout.unfold(probs)
        fields["classes"] = layout.unfold(classes)
        fields[MARGIN], _ = top_margin(chunk.f)
        if self.keeps_covariance:
            fields["covariance"] = top_covariance.reshape(*shape, self.k, self.k)
        return fields

    def _narrowed(self, f: Tensor, covariance: Tensor) -> Tensor:
        """The covariance of the k classes and the rest, from that along this basis."""
        if self.taken == self.k:
            return covariance
        weights = _top_directions(f, self.k)
        if self.taken is not None:
            classes = f.topk(self.taken, dim=2).indices.unsqueeze(2)
            classes = classes.expand(-1, -1, weights.shape[2], -1)
            on_rest = weights.scatter(3, classes, 0).sum(dim=3, keepdim=True)
            weights = torch.cat([weights.gather(3, classes), on_rest], dim=3)[
                ..., : self.blocks.width
            ]
        return weights @ covariance @ weights.mT

    def _from_all_classes(
        self, f: Tensor, covariance: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The top classes' probabilities and the information, from all classes' covariance."""
        probs = to_float64(self._linked(f, covariance, self.quadrature)["probs"])
        points = self.quadrature.points(f.shape[2], f.device).double()
        roots = logit_root(covariance.flatten(0, 1), self.quadrature.may_wait)
        logits = f.flatten(0, 1)
        pieces = []
        for rows in slices(len(logits), points.numel(), f.device):
            draws = (logits[rows, None] + (roots[rows] @ points).mT).transpose(0, 1)
            log_probs = with_rest(draws, classes.flatten(0, 1)[rows]).log_softmax(dim=2)
            mean = log_probs.clamp(min=-1e30).logsumexp(dim=0).log_softmax(dim=1)
            pieces.append((entropy_of(mean) - entropy_of(log_probs).mean(dim=0)).clamp(min=0))
        return probs.gather(2, classes), torch.cat(pieces)

    def _corrected(
        self, f: Tensor, covariance: Tensor, classes: Tensor, factors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The same with the rest linearised as one more logit, times the correction's `factors`."""
        quadrature = self.quadrature
        # Few `samples` are meant to save passes through the model, and these points take none.
        if (quadrature.samples or math.inf) < default_points(self.k + 1):
            quadrature = replace(quadrature, samples=None)
        linearised = self._linked(with_rest(f, classes), covariance, quadrature)
        probs = linearised["probs"][..., :-1] * factors[..., :-1]
        return probs, linearised["mutual_information"] * factors[..., -1]

    def _linked(self, f: Tensor, covariance: Tensor, quadrature: Quadrature) -> Fields:
        """Plain Laplace's fields, left folded."""
        layout = OutputLayout(tuple(f.shape[1:]), 2)
        return self.group.likelihood.link.predict(f, covariance, layout, quadrature)


def _blocks_of_top(layout: OutputLayout, count: int) -> OutputLayout:
    return OutputLayout((layout.positions, min(count + 1, layout.width)), 2)


def _top_directions(f: Tensor, count: int) -> Tensor:
    """The gradients of the `count` largest logits, and of the others' log-sum-exp."""
    classes = f.topk(count, dim=2).indices
    units = f.new_zeros(*classes.shape, f.shape[2]).scatter_(3, classes.unsqueeze(3), 1.0)
    if count == f.shape[2]:
        return units
    return torch.cat([units, f.scatter(2, classes, -torch.inf).softmax(dim=2).unsqueeze(2)], dim=2)
