"""The exact posterior in data space, by Woodbury's identity.

It keeps the rows R themselves, which are smaller than G = RᵀR while the weights outnumber them.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..jacobians.products import (
    Weights,
    column_squares,
    combinations,
    grouped_product,
    kernel,
    kernel_of_all,
    self_product,
    times,
)
from ..jacobians.rows import Block, Dense, Factored, Rows
from ..subnet import TensorPart
from ..support.devices import CPU
from ..support.memory import require_memory
from ..support.ranks import Ranks
from ..support.saved import Saved
from .base import Covariance, LogDet, Structure
from .factorise import Spectrum, cholesky, eigen, require_decomposable, solve_rows, sweep_ridges
from .full import Full
from .gram_response import GramResponse
from .outputs import times_directions
from .per_weight import PerWeight
from .response import Response, SearchSpace

# Woodbury subtracts from the prior's variance. Where less than this share is left, too many digits
# have cancelled, and the result is computed again as a sum of squares.
_CANCELLED = 1e-6
_RESIDUAL_ELEMENTS = 2**23
_KERNELS_BYTES = 2**28  # up to which the evidence's search keeps a kernel for each group


class Gram(Structure):
    name = "gram"

    def __init__(
        self, parts: Sequence[TensorPart], device: torch.device, may_switch: bool = False
    ) -> None:
        super().__init__(parts, device)
        self.may_switch = may_switch  # to `Full`, once there are more rows than weights
        self.segments: list[Rows] = []
        self.labels: list[tuple[int, ...]] = []  # each segment's directions' outputs, if kept

    @classmethod
    def require_room(cls, size: int, device: torch.device, examples: int, stored: int = 0) -> None:
        """For `stored` bytes of rows, and the Gramian with its factor, at one row an example."""
        what = f"An exact posterior over {size:,} weights and {examples:,} rows of data"
        cure = (
            'Even "gram" is too large: fit with structure="kron", whose size does not grow with '
            'the data, or "diag", fewer examples or a smaller subnet.'
        )
        require_memory(stored + 32 * examples**2, device, what, cure)

    @property
    def kept_rows(self) -> int:
        return sum(map(len, self.segments))

    def for_rows(self, count: float) -> Structure:
        return self._to_full(self.outputs) if self.may_switch and count > self.size else self

    def reserve(self, rows: Rows, count: int) -> None:
        stored = _stored_bytes(rows) * count // len(rows)
        self.require_room(self.size, self.device, self.kept_rows + count, stored)

    def add(self, rows: Rows) -> None:
        self.add_by_output(rows, ())

    def finish(self) -> None:
        """Join segments of one form, so that products are few and large."""
        alike: defaultdict[Any, list[Rows]] = defaultdict(list)
        for rows, labels in zip(self.segments, self.labels, strict=True):
            alike[labels, rows.directions, tuple(map(type, rows.blocks))].append(rows)
        self.segments, self.labels = [], [key[0] for key in alike]
        while alike:
            self.segments.append(_joined(alike.pop(next(iter(alike)))))

    def empty(self) -> Self:
        return type(self)(self.parts, self.device, self.may_switch)

    def copy(self) -> Self:
        twin = self.empty()
        twin.segments, twin.labels = list(self.segments), list(self.labels)
        twin.outputs = self.outputs
        return twin

    def merge(self, ranks: Ranks) -> None:
        count = sum(ranks.gather(self.kept_rows))
        ranks.together(lambda: self.require_room(self.size, self.device, count))
        shares = ranks.gather([rows.to(CPU) for rows in self.segments])
        self.segments = [rows.to(ranks.device) for share in shares for rows in share]
        self.labels = [labels for share in ranks.gather(self.labels) for labels in share]
        ranks.together(self.finish)

    def keep_outputs(self, count: int) -> None:
        self.outputs, self.labels = count, [()] * len(self.segments)

    def add_by_output(self, rows: Rows, outputs: Sequence[int]) -> None:
        self.segments.append(rows.materialised())
        self.labels.append(tuple(outputs))

    def row_outputs(self) -> Tensor:
        """The output of each stored row."""
        pairs = zip(self.segments, self.labels, strict=True)
        return torch.cat([torch.tensor(own * r.examples, device=self.device) for r, own in pairs])

    def reweighted(self, gains: Tensor) -> Self:
        twin, pairs = self.copy(), zip(self.segments, self.labels, strict=True)
        twin.segments = [times_directions(rows, gains[list(own)].sqrt()) for rows, own in pairs]
        return twin

    def saved_outputs(self) -> Saved:
        return Saved({"segment_outputs": self.labels}, {})

    def restore_outputs(self, saved: Saved, count: int, model_device: torch.device) -> None:
        self.outputs, self.labels = count, list(map(tuple, saved.header["segment_outputs"]))
        for rows, own in zip(self.segments, self.labels, strict=True):
            if len(own) != rows.directions or not set(own) <= set(range(count)):
                raise KeyError("segment_outputs")

    def dense(self) -> Tensor:
        return self._to_full(0).dense()

    def traces(self) -> Tensor:
        sums = [[column_squares(block).sum() for block in rows.blocks] for rows in self.segments]
        return torch.stack([torch.stack(each) for each in sums]).sum(dim=0).to(CPU)

    def covariance(self, scale: float, prior: PerWeight) -> "GramCovariance":
        return GramCovariance(self, scale, prior)

    def saved(self) -> Saved:
        tensors = {
            # Blocks may share memory, which safetensors refuses.
            f"rows.{segment}.{index}.{field.name}": getattr(block, field.name).to(CPU, copy=True)
            for segment, rows in enumerate(self.segments)
            for index, block in enumerate(rows.blocks)
            for field in fields(block)
        }
        sizes = [[rows.examples, rows.directions] for rows in self.segments]
        return Saved({"may_switch": self.may_switch, "segments": sizes}, tensors)

    def restore(self, saved: Saved, model_device: torch.device) -> None:
        self.may_switch = saved.header["may_switch"]
        count = len(saved.header["segments"])
        if not count or any(name.startswith(f"rows.{count}.") for name in saved.tensors):
            raise KeyError("segments")
        for segment, (examples, directions) in enumerate(saved.header["segments"]):
            blocks = [
                _saved_block(saved, f"rows.{segment}.{index}.", part, examples, directions)
                for index, part in enumerate(self.parts)
            ]
            self.add(Rows(self.parts, blocks, examples, directions, CPU).to(model_device))

    def _to_full(self, outputs: int) -> Full:
        full = Full(self.parts, self.device)
        full.keep_outputs(outputs)
        for rows, labels in zip(self.segments, self.labels, strict=True):
            if full.outputs:
                full.add_by_output(rows, labels)
            else:
                full.add(rows)
        full.finish()
        return full


class GramCovariance(Covariance[Gram]):
    scale_free = ("spectrum", "gramian")

    @cached_property
    def weights(self) -> Weights:
        return self.relative_variances.on(self.device)

    @cached_property
    def gramian(self) -> Tensor:
        """K = R W Rᵀ."""
        return kernel_of_all(self.curvature.segments, self.weights)

    @cached_property
    def factor(self) -> Tensor:
        """L with L Lᵀ = K + ridge · I."""
        return cholesky(self.gramian.clone, self.ridge)

    @cached_property
    def spectrum(self) -> Spectrum:
        require_decomposable(int(self.curvature.kept_rows), self.device)
        return eigen(self.gramian)

    def log_det_ratio(self) -> float:
        return 2 * float((self.factor.diagonal() / math.sqrt(self.ridge)).log().sum())

    def effective_parameters(self) -> Tensor:
        inverse, segments = torch.cholesky_inverse(self.factor), self.curvature.segments
        shares = [
            (inverse * kernel_of_all([rows.of_tensor(index) for rows in segments], [weight])).sum()
            for index, weight in enumerate(self.weights)
        ]
        return torch.stack(shares).to(CPU)

    def effective_parameters_by_output(self) -> Tensor:
        leverages = 1 - self.ridge * torch.cholesky_inverse(self.factor).diagonal()
        sums = leverages.new_zeros(self.curvature.outputs)
        return sums.index_add_(0, self.curvature.row_outputs(), leverages).to(CPU)

    def log_det_near(self, freedom: SearchSpace) -> LogDet:
        if 8 * freedom.count * self.curvature.kept_rows**2 > _KERNELS_BYTES:
            return super().log_det_near(freedom)
        return GramResponse(self, freedom).log_det_ratio

    def response(self, freedom: SearchSpace, width: int, room: int) -> Response:
        return GramResponse(self, freedom)

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        return self.spectrum.values, torch.ones_like(self.spectrum.values)

    @property
    def row_bytes(self) -> int:
        return 40 * self.curvature.kept_rows

    def diagonal_blocks(self, rows: Rows, group: int) -> Tensor:
        whitened, prior = self._whiten(rows), self_product(rows, group, self.weights)
        covariance = prior - grouped_product(whitened, group)
        suspects = _cancelled(covariance, prior).view(rows.examples, -1).any(dim=1).nonzero()[:, 0]
        if len(suspects):
            covariance = covariance.view(rows.examples, -1, group, group).clone()
            whitened, rows = whitened.unflatten(0, (rows.examples, -1)), rows.materialised()
            step = max(1, _RESIDUAL_ELEMENTS // (rows.directions * self.curvature.size))
            for some in suspects.split(step):
                root = self._root(rows.select(some.to(rows.device)), whitened[some].flatten(0, 1))
                covariance[some] = grouped_product(root, group).unflatten(0, (len(some), -1))
        return covariance.view(-1, group, group) / self.level

    def precision_matmul(self, vector: Tensor) -> Tensor:
        prior = self.level * vector / self.deviations.square()
        return self.scale * self._combine(self._respond(vector[None]))[0] + prior

    def matmul(self, vector: Tensor) -> Tensor:
        spread, solved = self.deviations.square(), torch.zeros_like(vector)
        for _ in range(3):  # Woodbury cancels under a weak prior, so solve again for what is left
            left = (vector - self.precision_matmul(solved))[None]
            alpha = self._unwhiten(solve_rows(self.factor, self._respond(left * spread)))
            solved = solved + (left - self._combine(alpha))[0] * spread / self.level
        return solved

    def between(self, segments: Sequence[Rows]) -> Tensor:
        pieces = [self._whiten(rows) for rows in segments]
        prior, whitened = kernel_of_all(segments, self.weights), torch.cat(pieces)
        covariance = prior - whitened @ whitened.T
        if _cancelled(covariance, prior).any():
            root = torch.cat([self._root(*pair) for pair in zip(segments, pieces, strict=True)])
            covariance = root @ root.T
        return covariance / self.level

    def root_matmul(self, noise: Tensor) -> Tensor:
        # The symmetric root, I + Rᵀ g(K) R in whitened weights, with g written so as not to cancel.
        values, vectors = self.spectrum
        root = (1 + values / self.ridge).sqrt()
        gains = (values > 0) / (self.ridge * root * (1 + root))
        draws = noise * self.deviations
        pulled = self._combine(((self._respond(draws) @ vectors) * gains) @ vectors.T)
        return (draws - pulled * self.deviations.square()) / math.sqrt(self.level)

    def sweep(self, rows: Rows, group: int, ridges: Tensor) -> Tensor:
        prior = self_product(rows, group, self.weights)
        values, vectors = self.spectrum
        swept = prior - sweep_ridges(self._cross(rows) @ vectors, values, group, ridges)
        # What cancellation leaves is noise of this size, so claim no smaller variance.
        floor = 1e-13 * prior.diagonal(dim1=1, dim2=2)
        diagonal = swept.diagonal(dim1=2, dim2=3)
        swept = swept + (floor - diagonal).clamp(min=0).diag_embed()
        return swept / ridges[:, None, None, None]

    def _cross(self, rows: Rows) -> Tensor:
        return torch.cat(
            [kernel(rows, each, self.weights) for each in self.curvature.segments], dim=1
        )

    def _whiten(self, rows: Rows) -> Tensor:
        return solve_rows(self.factor, self._cross(rows))

    def _unwhiten(self, whitened: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor, whitened, upper=False, left=False)

    def _respond(self, vectors: Tensor) -> Tensor:
        """`vectors` (n, S) · Rᵀ."""
        return torch.cat([times(rows, vectors) for rows in self.curvature.segments], dim=1)

    def _combine(self, coefficients: Tensor) -> Tensor:
        """`coefficients` (n, rows) · R."""
        segments = self.curvature.segments
        shares = coefficients.split([len(rows) for rows in segments], dim=1)
        pieces = (combinations(share, rows) for share, rows in zip(shares, segments, strict=True))
        return sum(pieces, coefficients.new_zeros(()))

    def _root(self, rows: Rows, whitened: Tensor) -> Tensor:
        """The residual of a ridge regression of `rows` on R; errors in it enter only squared."""
        alpha = self._unwhiten(whitened)
        residual = rows.matrix64().flatten(0, 1) - self._combine(alpha)
        # Where R has dependent rows, rounding in K divided by the ridge is left in alpha. One step
        # of refinement removes it, as the residual is small and does not pass through K.
        slope = self._respond(residual * self.deviations.square()) - self.ridge * alpha
        step = self._unwhiten(solve_rows(self.factor, slope))
        residual = (residual - self._combine(step)) * self.deviations
        return torch.cat([residual, math.sqrt(self.ridge) * (alpha + step)], dim=1)


def _cancelled(covariance: Tensor, prior: Tensor) -> Tensor:
    return covariance.diagonal(dim1=-2, dim2=-1) < _CANCELLED * prior.diagonal(dim1=-2, dim2=-1)


def _saved_block(
    saved: Saved, stem: str, part: TensorPart, examples: int, directions: int
) -> Block:
    if stem + "values" in saved.tensors:
        return Dense(saved.shaped(stem + "values", examples, directions, part.count))
    inputs = saved.shaped(stem + "inputs", examples, part.shape[-1])
    return Factored(inputs, saved.shaped(stem + "cotangents", examples, directions, part.shape[0]))


def _stored_bytes(rows: Rows) -> int:
    """What `rows` take once settled."""
    return sum(
        block.inputs.nbytes + block.cotangents.nbytes
        if isinstance(block, Factored)
        else len(rows)
        * part.count
        * (block.values.element_size() if isinstance(block, Dense) else 4)
        for part, block in rows
    )


def _joined(segments: list[Rows]) -> Rows:
    """Empties `segments`, so that each tensor's pieces are freed as soon as they are joined."""
    if len(segments) == 1:
        return segments[0]
    template, examples = segments[0].with_blocks([]), sum(rows.examples for rows in segments)
    columns: list[Any] = list(zip(*(rows.blocks for rows in segments), strict=True))
    segments.clear()
    blocks: list[Block] = []
    while columns:
        pieces = columns.pop(0)
        if isinstance(pieces[0], Factored):
            inputs = torch.cat([piece.inputs for piece in pieces])
            blocks.append(Factored(inputs, torch.cat([piece.cotangents for piece in pieces])))
        else:
            blocks.append(Dense(torch.cat([piece.values for piece in pieces])))
    return Rows(template.parts, blocks, examples, template.directions, template.device)
