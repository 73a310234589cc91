"""Along which directions the exact predictor takes the covariance, and what it makes of that."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..jacobians.directions import Directions
from ..jacobians.planning.sizes import RowRequest
from ..likelihoods.links.base import Fields
from ..likelihoods.links.quadrature import Quadrature
from ..model.layout import TOGETHER, OutputLayout
from ..posterior.linearisation import LinearChunk, Linearisation, Outputs
from .predictor import CovarianceRoom

_FEWER = 'Pass top_k, or link="sampled", whose cost does not grow with the number of classes.'
_NO_COVARIANCE = 'Pass link="sampled" and covariance=False, whose cost grows only with the outputs.'


class Evaluated(NamedTuple):
    """What a basis reads of a chunk, where no rows were made."""

    outputs: Tensor
    f: Tensor  # those outputs, folded and in float64
    place: slice  # of the examples in their group


@dataclass(frozen=True, eq=False)
class Basis(ABC):
    """Directions in output space for a group's examples, in blocks that share a covariance.

    Covariances along them are shaped (examples, blocks, width, width).
    """

    group: Linearisation
    # An example's directions: a position for each block, and a width for each direction.
    blocks: OutputLayout

    def directions(self, outputs: Outputs) -> Directions:
        """The directions for examples with these outputs. By default, one for each output."""
        return Directions.identity(outputs.f, self.blocks)

    @abstractmethod
    def spreads(self, f: Tensor, covariances: Tensor) -> Tensor:
        """The link's spreads (priors, examples, positions, ...), from several covariances."""

    @abstractmethod
    def fields(self, chunk: LinearChunk, covariance: Tensor, linked: Fields | None) -> Fields:
        """A prediction's fields but novelty. `linked` has the calibrated link's, if it is used."""

    def request(self, row_bytes: int, priors: int) -> RowRequest:
        """What the rows take, with their covariances under so many priors; or else a refusal."""
        return self.group.covariance_request(
            row_bytes, cure=self.cure, copies=priors + 1, block=self.blocks
        )

    @property
    def cure(self) -> str:
        """What takes less memory than these covariances."""
        return _FEWER if self.group.likelihood.link.is_softmax else _NO_COVARIANCE

    def _along_contrasts(self, f: Tensor, covariances: Tensor) -> Tensor:
        contrasts = self.group.likelihood.link.contrasts(f.detach())
        if contrasts is None:
            return self._as_read(covariances)
        return (contrasts @ covariances * contrasts).sum(dim=(3, 4), keepdim=True)

    def _as_read(self, covariances: Tensor) -> Tensor:
        """What the link reads of covariances, and no more, as calibration keeps many of them."""
        if self.group.likelihood.link.ignores_correlations:
            return covariances.diagonal(dim1=3, dim2=4).unsqueeze(4).contiguous()
        return covariances


@dataclass(frozen=True, eq=False)
class AllOutputs(Basis):
    """A direction for each output, which gives every field. Blocks may exceed the link's needs."""

    quadrature: Quadrature
    keeps_covariance: bool

    @classmethod
    def of(cls, group: Linearisation, room: CovarianceRoom, quadrature: Quadrature) -> "AllOutputs":
        """With a covariance along the class axis, or between flat outputs, if there is room."""
        needed = group.likelihood.link.covariance_layout(group.layout)
        reported = OutputLayout(needed.shape, needed.axis or TOGETHER)
        has_covariance = len(needed.shape) <= 1 or bool(needed.axis)
        keeps = has_covariance and room.takes(len(group.batch), reported)
        return cls(group, reported if keeps else needed, quadrature, keeps)

    def spreads(self, f: Tensor, covariances: Tensor) -> Tensor:
        if self.blocks == self.group.layout:
            return self._along_contrasts(f, covariances)
        # Links that read no covariance between these blocks need only its trace.
        variances = self.blocks.unfold(covariances.diagonal(dim1=3, dim2=4).flatten(0, 1))
        traces = self.group.layout.fold(variances).sum(dim=2)
        return traces.view(len(covariances), len(f), -1, 1, 1)

    def fields(self, chunk: LinearChunk, covariance: Tensor, linked: Fields | None) -> Fields:
        layout = self.group.layout
        variance = self.blocks.unfold(covariance.diagonal(dim1=2, dim2=3))
        if linked is None:
            by_position = layout.fold(variance).unsqueeze(3) if layout.axis is None else covariance
            linked = self.group.likelihood.link.predict(
                chunk.f, by_position, layout, self.quadrature
            )
        fields = {"mean": chunk.outputs, "variance": variance, **linked}
        if self.keeps_covariance:
            shape = (len(covariance), *self.blocks.position_shape, *covariance.shape[2:])
            fields["covariance"] = covariance.reshape(shape)
        return fields


class SpreadsAlone(Basis):
    """No more than the calibrated link and novelty read: any contrasts, each on its own."""

    @classmethod
    def of(cls, group: Linearisation) -> "SpreadsAlone":
        """With a block for each contrast, or for each position if the link has no contrasts."""
        layout = group.layout
        count = layout.positions * group.likelihood.link.contrast_count(layout.width)
        return cls(group, OutputLayout((count,), None) if count else layout)

    def request(self, row_bytes: int, priors: int) -> RowRequest:
        count = math.prod(self.blocks.shape)
        example_bytes = 32 * count * (priors * self.blocks.width + self.group.layout.width)
        return RowRequest(
            count, self.blocks.width, row_bytes, example_bytes, keeps_outer_products=True
        )

    def directions(self, outputs: Outputs) -> Directions:
        contrasts = self.group.likelihood.link.contrasts(outputs.f)
        if contrasts is None:
            return super().directions(outputs)
        return Directions(contrasts, self.group.layout)

    def spreads(self, f: Tensor, covariances: Tensor) -> Tensor:
        by_position = covariances.unflatten(2, (self.group.layout.positions, -1)).sum(dim=3)
        return self._as_read(by_position)

    def fields(self, chunk: LinearChunk, covariance: Tensor, linked: Fields | None) -> Fields:
        assert linked is not None
        return {"mean": chunk.outputs, **linked}
