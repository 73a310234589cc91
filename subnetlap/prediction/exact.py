"""The linearised predictive: outputs N(f, J Ω⁻¹ Jᵀ), passed through a link."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError, UnsupportedModelError
from ..jacobians.chunk import Chunk
from ..jacobians.differentiator import Session
from ..jacobians.directions import Directions
from ..jacobians.planning.sizes import RowRequest
from ..jacobians.rows import Rows
from ..likelihoods.links.base import Fields
from ..likelihoods.links.quadrature import Quadrature, default_points
from ..model.layout import TOGETHER, OutputLayout
from ..novelty.scores import NoveltyFeatures, as_field, is_flat, share_of_prior
from ..posterior.state import FitState
from ..structures.base import Covariance
from ..support.devices import CPU, float64_device, send, to_float64
from ..support.memory import require_memory
from .calibration import Calibration
from .collect import Collector
from .drawn.estimate import Estimator
from .drawn.passes import look_ahead
from .top_classes import Correction, from_all_classes, takes_all_classes

_FEWER = 'Pass top_k, or link="sampled", whose cost does not grow with the number of classes.'
_NO_COVARIANCE = 'Pass link="sampled" and covariance=False, whose cost grows only with the outputs.'


@dataclass(eq=False)
class Linearised:
    session: Session
    state: FitState
    link: Quadrature
    collector: Collector
    top_k: int | None
    joint: bool
    calibration: Calibration | None = None
    adjusts: bool = False  # whether the calibration's link stands in for `link`
    summary_alone: bool = False  # with `top_k`, give that link's fields for all classes instead
    _kept: list[Rows] = field(default_factory=list)
    _order: list[Tensor] = field(default_factory=list)  # of the kept rows among the outputs

    def predict(self, groups: Iterable[Batch]) -> Fields:
        is_estimated, groups = look_ahead(self.state, self.session, groups)
        if is_estimated and self.adjusts and self._may_estimate():
            return self._estimate(groups)
        for group in groups:
            self._read(group)
        fields = self.collector.joined()
        if self.joint:
            order, like = torch.cat(self._order).argsort(), fields["variance"]
            if len(order) != like.numel():
                raise SubnetlapError("joint=True needs outputs of one shape; pad the inputs alike.")
            cure = "Predict fewer examples at once."
            require_memory(24 * len(order) ** 2, like.device, "The joint covariance", cure)
            joint = self.state.covariance.between(self._kept).to(like.dtype).to(like.device)
            fields["joint_covariance"] = joint[order][:, order].reshape(*like.shape, *like.shape)
        return fields

    def _may_estimate(self) -> bool:
        whole = self.collector.choice is True and not self.top_k
        if self.joint or self.session.differentiable or whole:
            if self.calibration:
                raise SubnetlapError(
                    "Over a vocabulary this large, the calibrated link has no gradient, and no "
                    'joint or whole covariance. Pass link="sobol" for exact plain Laplace.'
                )
            return False
        return bool(self.calibration or not self.top_k or self.state.likelihood.labels.are_shifted)

    def _estimate(self, groups: Iterable[Batch]) -> Fields:
        how = self.link.samples, self.link.seed, self.top_k
        for _, fields in Estimator(self.session, self.state, self.calibration, *how).read(groups):
            if (kept := fields.pop("covariance", None)) is not None:
                wanted = self.collector.wants_covariance(len(kept), kept[0].numel())
                fields |= {"covariance": kept} if wanted else {}
            self.collector.add(fields)
            del fields
        return self.collector.joined()

    def _correction(self, group: Batch, layout: OutputLayout) -> Correction | None:
        """For `top_k` in plain Laplace; None if it is to take all the classes' covariance."""
        assert self.top_k is not None
        if not takes_all_classes(layout, self.top_k):
            with suppress(UnsupportedModelError):  # the model takes no draws
                return Correction.of(self.session, self.state, group, self.top_k, self.link)
        return None

    def _read(self, group: Batch) -> None:
        spec, layout = self.state.spec.for_outputs(self.session.output_shape(group))
        flat = len(layout.shape) <= 1
        # `blocks` says which outputs share a covariance, which may be more than the link needs.
        blocks = spec.likelihood.link.covariance_layout(layout)
        width = layout.width if self.top_k is None else self._top_width(layout)
        elements = (
            math.prod(layout.shape) ** 2
            if flat and not blocks.axis
            else layout.positions * width**2
        )
        keep = (flat or bool(blocks.axis)) and self.collector.wants_covariance(len(group), elements)
        if keep and not blocks.axis:
            blocks = OutputLayout(layout.shape, TOGETHER)
        # The top directions depend on f, but an engine takes them as constants. So a gradient needs
        # the covariance of all the classes, with the directions applied afterwards.
        engine_k = None if self.session.differentiable else self.top_k
        correction = None
        if engine_k and not (self.calibration and self.adjusts):
            correction = self._correction(group, layout)
            engine_k = engine_k if correction else None
        if engine_k and self.calibration:
            engine_k = max(engine_k, spec.likelihood.link.contrast_count(layout.width) + 1)
        width = min(engine_k + 1, layout.width) if engine_k else blocks.width
        cure = _FEWER if spec.likelihood.link.is_softmax else _NO_COVARIANCE
        request = covariance_request(self.state.covariance, blocks, width, self.session, 4, cure)
        request = replace(request, counts_positions=bool(self.calibration) and flat)

        def choose_directions(outputs: Tensor, _: slice) -> Directions:
            if engine_k is None:
                return Directions.identity(outputs, blocks)
            return Directions(_top_directions(layout.fold(to_float64(outputs)), engine_k), layout)

        for chunk in self.session.chunks(group, request, choose_directions):
            f = layout.fold(to_float64(chunk.outputs))
            head = None
            # A graph's last layer may see one node for this example and several for the next.
            if flat and not self.calibration and not group.is_whole:
                head = self.state.covariance.last_layer_score(chunk.first, math.prod(layout.shape))
            covariances = self._covariances(chunk, blocks, width, with_prior=head is None)
            covariance, summary, top = covariances[0], None, None
            if head is None:
                spreads = self._spreads(f, covariances, layout, blocks, engine_k)
                novelty = self._novelty(chunk.first, f, spreads, layout)
                if self.calibration and self.adjusts:
                    summary = self.calibration.fields(
                        spec.likelihood, layout, f, spreads[0], novelty
                    )
            if self.summary_alone and summary:
                fields = {"mean": chunk.outputs, **summary}
            elif self.top_k is None:
                fields = self._all_outputs(chunk.outputs, f, covariance, layout, blocks, summary)
            else:
                if summary is None and engine_k is None:
                    classes = f.topk(self.top_k, dim=2).indices
                    top = from_all_classes(spec.likelihood, f, covariance, classes, self.link)
                if engine_k != self.top_k:
                    directions = _along_top(_top_directions(f, self.top_k), f, engine_k)
                    covariance = directions @ covariance @ directions.mT
                if correction:
                    top = correction.applied(self._as_one(f, covariance), chunk.place)
                fields = self._top_outputs(chunk.outputs, f, covariance, layout, summary, top)
            if keep:
                kept = covariance[..., : self.top_k, : self.top_k]
                fields["covariance"] = kept.reshape(len(f), *blocks.position_shape, *kept.shape[2:])
            self.collector.add({**fields, "novelty": novelty if head is None else head})
            del chunk

    def _top_width(self, layout: OutputLayout) -> int:
        assert self.top_k is not None
        if not self.state.likelihood.link.is_softmax or self.top_k > layout.width:
            raise SubnetlapError(
                f'top_k={self.top_k} needs "classification" with at least that many classes.'
            )
        return min(self.top_k + 1, layout.width)

    def _covariances(
        self, chunk: Chunk, blocks: OutputLayout, width: int, with_prior: bool
    ) -> Tensor:
        """(n, batch, positions, width, width): the posterior's, then any that novelty needs."""
        pieces, start, solve = [], 0, self._solver(with_prior)
        examples, offset = len(chunk.outputs), sum(map(len, self._order))
        for rows in chunk.pieces():
            if self.joint:
                rows = rows.for_keeping()
                numbers = torch.arange(chunk.outputs.numel(), device=rows.device) + offset
                numbers = blocks.fold(numbers.view(chunk.outputs.shape)).flatten(1)
                self._order.append(numbers[:, start : start + rows.directions].flatten())
                self._kept.append(rows)
                start += rows.directions
            pieces.append(solve(rows, width).unflatten(1, (examples, -1)))
        return torch.cat(pieces, dim=2)

    def _solver(self, with_prior: bool) -> Callable[[Rows, int], Tensor]:
        covariance = self.state.covariance
        if self.calibration:
            values = [(covariance.ridge, *self.calibration.ridges), (covariance.scale, 1.0, 1.0)]
            table = torch.tensor(values, dtype=torch.float64, device=CPU)
            ridges, scales = send(table, covariance.device)
            return lambda rows, width: (
                covariance.sweep(rows, width, ridges) / scales.view(3, 1, 1, 1)
            )
        if with_prior:
            return covariance.with_prior
        return lambda rows, width: covariance.diagonal_blocks(rows, width)[None]

    def _spreads(
        self,
        f: Tensor,
        covariances: Tensor,
        layout: OutputLayout,
        blocks: OutputLayout,
        engine_k: int | None,
    ) -> Tensor:
        """(n, batch, positions, g, g), as the likelihood defines them; or else their traces."""
        if blocks != layout:
            variances = blocks.unfold(covariances.diagonal(dim1=3, dim2=4).flatten(0, 1))
            return layout.fold(variances).sum(dim=2).view(len(covariances), len(f), -1, 1, 1)
        if engine_k:  # the directions are in order, and any rest comes last
            f = -torch.arange(covariances.shape[3], dtype=f.dtype, device=f.device)[None, None]
        if (probes := self.state.likelihood.link.contrasts(f.detach())) is None:
            return covariances
        return (probes @ covariances * probes).sum(dim=(3, 4), keepdim=True)

    def _novelty(self, rows: Rows, f: Tensor, spreads: Tensor, layout: OutputLayout) -> Tensor:
        if not self.calibration:
            return as_field(share_of_prior(spreads[0], spreads[1], layout), layout)
        layers = self.state.covariance.input_scores(rows) if is_flat(layout) else None
        signs = NoveltyFeatures.of(self.state.likelihood, layout, f, spreads[1:], layers)
        return self.calibration.novelty_of(signs, layout)

    def _all_outputs(
        self,
        outputs: Tensor,
        f: Tensor,
        covariance: Tensor,
        layout: OutputLayout,
        blocks: OutputLayout,
        summary: Fields | None,
    ) -> Fields:
        variance = blocks.unfold(covariance.diagonal(dim1=2, dim2=3))
        if summary is None:
            if layout.axis is None:
                covariance = layout.fold(variance).unsqueeze(3)
            summary = self.state.likelihood.link.predict(f, covariance, layout, self.link)
        return {"mean": outputs, "variance": variance, **summary}

    def _as_one(self, f: Tensor, covariance: Tensor) -> Fields:
        """Folded, with the other classes' log-sum-exp linearised as one more logit."""
        assert self.top_k is not None
        logits, classes = f.topk(self.top_k, dim=2)
        rest = f.scatter(2, classes, -torch.inf).logsumexp(dim=2, keepdim=True)
        logits, folded = torch.cat([logits, rest], dim=2), OutputLayout(tuple(f.shape[1:]), 2)
        # Few `samples` are meant to save passes through the model, and these points take none.
        is_few = (self.link.samples or math.inf) < default_points(self.top_k + 1)
        link = replace(self.link, samples=None) if is_few else self.link
        return self.state.likelihood.link.predict(logits, covariance, folded, link)

    def _top_outputs(
        self,
        outputs: Tensor,
        f: Tensor,
        covariance: Tensor,
        layout: OutputLayout,
        summary: Fields | None,
        top: Fields | None,
    ) -> Fields:
        """From a `summary` that speaks of all classes, or else folded fields for the `top` ones."""
        assert self.top_k is not None
        logits, classes = f.topk(self.top_k, dim=2)
        if summary is None:
            assert top is not None
            probs, shape = top.pop("probs"), (len(f), *layout.position_shape)
            summary = {name: values.reshape(shape) for name, values in top.items()}
        else:
            probs = layout.fold(summary["probs"]).gather(2, classes)
        return summary | {
            "mean": layout.unfold(logits).to(outputs.dtype),
            "variance": layout.unfold(covariance.diagonal(dim1=2, dim2=3)[..., : self.top_k]),
            "probs": layout.unfold(probs),
            "classes": layout.unfold(classes),
        }


def covariance_request(
    covariance: Covariance[Any],
    layout: OutputLayout,
    width: int,
    session: Session,
    copies: int,
    cure: str,
) -> RowRequest:
    """For `copies` of the (width, width) covariance at each position. `cure` is for a refusal."""
    example_bytes = 8 * layout.positions * width * ((5 + copies) * width + 2 * layout.width)
    what = f"The covariance of {width:,} classes at {layout.positions:,} positions"
    require_memory(example_bytes, float64_device(session.sandbox.device), what, cure)
    return RowRequest(
        layout.positions * width, width, covariance.row_bytes, example_bytes, keeps_sides=True
    )


def _top_directions(f: Tensor, k: int) -> Tensor:
    """The k largest logits, and the log-sum-exp of the others, which stands for them all."""
    classes = f.topk(k, dim=2).indices
    units = f.new_zeros(*classes.shape, f.shape[2]).scatter_(3, classes.unsqueeze(3), 1.0)
    if k == f.shape[2]:
        return units
    return torch.cat([units, f.scatter(2, classes, -torch.inf).softmax(dim=2).unsqueeze(2)], dim=2)


def _along_top(vectors: Tensor, f: Tensor, k: int | None) -> Tensor:
    """Vectors over all classes, as weights on `_top_directions`. None stands for all classes."""
    if k is None:
        return vectors
    classes = f.topk(k, dim=2).indices.unsqueeze(2).expand(-1, -1, vectors.shape[2], -1)
    top, rest = vectors.gather(3, classes), vectors.scatter(3, classes, 0).sum(3, keepdim=True)
    return top if k == f.shape[2] else torch.cat([top, rest], dim=3)
