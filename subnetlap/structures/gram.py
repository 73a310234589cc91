"""The exact posterior in data space, by Woodbury's identity.

It keeps the rows R themselves, which are smaller than G = RᵀR while the weights outnumber them.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..jacobians import products
from ..jacobians.products import Weights, grouped_product, kernel_of_all, self_product
from ..jacobians.rows import Block, Dense, Factored, Rows
from ..subnet import TensorPart
from ..support.devices import CPU
from ..support.forecast import paced
from ..support.memory import require_memory
from ..support.ranks import Ranks
from ..support.saved import Saved
from . import factorise
from .base import Covariance, Structure
from .factorise import Spectrum, kernel_between, solve_whitened, whiten
from .full import Full
from .noise_groups import ByNoiseGroup, times_directions
from .per_weight import PerWeight

# Woodbury subtracts from the prior's variance. Where less than this fraction is left, too many
# digits have cancelled, and the result is computed again as a sum of squares.
_CANCELLED = 1e-6
_RESIDUAL_ELEMENTS = 2**23
_MOST_ROOTS = 2**24  # elements, where two sets of rows need not be written out together


class Gram(ByNoiseGroup):
    """The curvature as the rows R that it is the square of, in segments of like examples."""

    name = "gram"
    is_exact = True
    row_bytes = 0

    def __init__(
        self, parts: Sequence[TensorPart], device: torch.device, may_switch: bool = False
    ) -> None:
        super().__init__(parts, device)
        self.may_switch = may_switch  # to `Full`, once there are more rows than weights
        self.segments: list[Rows] = []
        self.labels: list[tuple[int, ...]] = []  # the noise groups of each segment's directions

    @classmethod
    def require_room(cls, size: int, device: torch.device, examples: int, stored: int = 0) -> None:
        """For `stored` bytes of rows, and the Gramian with its factor, at one row an example."""
        what = f"An exact posterior over {size:,} weights and {examples:,} rows of data"
        cure = (
            'Even "gram" is too large: fit with structure="kron", whose size does not grow with '
            'the data, or "diag", fewer examples or a smaller subnet.'
        )
        require_memory(stored + 32 * examples**2, device, what, cure)

    def for_rows(self, count: float) -> Structure:
        return self._to_full(self.noise_groups) if self.may_switch and count > self.size else self

    def reserve(self, rows: Rows, count: int) -> None:
        stored = sum(_stored_bytes(block, len(rows) * part.count) for part, block in rows)
        stored = stored * count // len(rows)
        self.require_room(self.size, self.device, self.kept_rows + count, stored)

    def add(self, rows: Rows) -> None:
        self.add_by_noise_group(rows, ())

    def add_by_noise_group(self, rows: Rows, groups: Sequence[int]) -> None:
        self.segments.append(rows.materialised())
        self.labels.append(tuple(groups))

    def keep_noise_groups(self, count: int) -> None:
        self.noise_groups = count
        self.labels = [()] * len(self.segments)

    def finish(self) -> None:
        """Join segments of one form, so that products are few and large."""
        alike: defaultdict[tuple[tuple[int, ...], Hashable], list[Rows]] = defaultdict(list)
        for rows, labels in self.labelled():
            alike[labels, (rows.directions, *map(type, rows.blocks))].append(rows)
        self.labels = [labels for labels, _ in alike]
        self.segments = []  # lets go of the pieces
        self.segments += map(_joined, alike.values())

    def empty(self) -> Self:
        return type(self)(self.parts, self.device, self.may_switch)

    def copy(self) -> Self:
        twin = self.empty()
        twin.segments = list(self.segments)
        twin.labels = list(self.labels)
        twin.noise_groups = self.noise_groups
        return twin

    def merge(self, ranks: Ranks) -> None:
        count = sum(ranks.gather(self.kept_rows))
        ranks.together(lambda: self.require_room(self.size, self.device, count))
        by_rank = ranks.gather([rows.to(CPU) for rows in self.segments])
        self.segments = [rows.to(ranks.device) for segments in by_rank for rows in segments]
        self.labels = [labels for of_rank in ranks.gather(self.labels) for labels in of_rank]
        ranks.together(self.finish)

    def reweighted(self, gains: Tensor) -> Self:
        twin = self.copy()
        twin.segments = [
            times_directions(rows, gains[list(labels)].sqrt()) for rows, labels in self.labelled()
        ]
        return twin

    def dense(self) -> Tensor:
        return self._to_full(noise_groups=0).dense()

    def covariance(self, scale: float, prior: PerWeight) -> "GramCovariance":
        return GramCovariance(self, scale, prior)

    def saved(self) -> Saved:
        tensors = {
            # Blocks may share memory, which safetensors refuses.
            f"rows.{segment}.{index}.{name}": tensor.to(CPU, copy=True)
            for segment, rows in enumerate(self.segments)
            for index, block in enumerate(rows.blocks)
            for name, tensor in vars(block).items()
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

    def saved_shares(self) -> Saved:
        return Saved({"segment_outputs": self.labels}, {})

    def restore_shares(self, saved: Saved, count: int, model_device: torch.device) -> None:
        self.noise_groups = count
        self.labels = list(map(tuple, saved.header["segment_outputs"]))
        for rows, labels in self.labelled():
            if len(labels) != rows.directions or not set(labels) <= set(range(count)):
                raise KeyError("segment_outputs")

    def _to_full(self, noise_groups: int) -> Full:
        full = Full(self.parts, self.device)
        full.keep_noise_groups(noise_groups)
        for rows, labels in self.labelled():
            if full.noise_groups:
                full.add_by_noise_group(rows, labels)
            else:
                full.add(rows)
        full.finish()
        return full

    @property
    def kept_rows(self) -> int:
        return sum(map(len, self.segments))

    def traces(self) -> Tensor:
        blocks = [block for rows in self.segments for block in rows.blocks]
        sums = torch.stack([products.column_squares(block).sum() for block in blocks])
        return sums.view(len(self.segments), -1).sum(dim=0).to(CPU)

    def labelled(self) -> list[tuple[Rows, tuple[int, ...]]]:
        """Each segment with its directions' noise groups, which are () where none are kept."""
        return list(zip(self.segments, self.labels, strict=True))

    def row_groups(self) -> Tensor:
        """The noise group of each stored row."""
        groups = [labels * rows.examples for rows, labels in self.labelled()]
        return torch.cat([torch.tensor(each, device=self.device) for each in groups])


class GramCovariance(Covariance):
    """Solves with the Gramian K = R W Rᵀ, as level · Ω⁻¹ = W − W Rᵀ (K + ridge)⁻¹ R W."""

    curvature: Gram
    scale_free = ("spectrum", "gramian")

    @cached_property
    def weights(self) -> Weights:
        """W, as the products of rows take it."""
        return self.relative_variances.on(self.device)

    @cached_property
    def gramian(self) -> Tensor:
        """K = R W Rᵀ."""
        return kernel_of_all(self.curvature.segments, self.weights)

    @cached_property
    def factor(self) -> Tensor:
        """The lower L with L Lᵀ = K + ridge · I."""
        return factorise.cholesky(self.gramian.clone, self.ridge)

    @cached_property
    def spectrum(self) -> Spectrum:
        """The eigendecomposition of K."""
        factorise.require_decomposable(self.curvature.kept_rows, self.device)
        return factorise.eigen(self.gramian)

    def _matmul(self, vectors: Tensor) -> Tensor:
        relative_variances = self.deviations.square()
        solved = torch.zeros_like(vectors)
        for _ in range(3):  # Woodbury cancels under a weak prior, so solve again for what is left
            left = vectors - self._precision_matmul(solved)
            coefficients = self._solve(self._rows_matmul(left * relative_variances))
            residual = left - self._combine(coefficients)
            solved = solved + residual * relative_variances / self.level
        return solved

    def _precision_matmul(self, vectors: Tensor) -> Tensor:
        of_data = self._combine(self._rows_matmul(vectors))
        return self.scale * of_data + self.level * vectors / self.deviations.square()

    def _root_matmul(self, vectors: Tensor) -> Tensor:
        # The symmetric root, I − Rᵀ g(K) R in whitened weights, with g written so as not to cancel.
        values, axes = self.spectrum
        root = (1 + values / self.ridge).sqrt()
        shrinkage = (values > 0) / (self.ridge * root * (1 + root))
        draws = vectors * self.deviations
        coefficients = ((self._rows_matmul(draws) @ axes) * shrinkage) @ axes.T
        removed = self._combine(coefficients) * self.deviations.square()
        return (draws - removed) / math.sqrt(self.level)

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        return self.spectrum.values, torch.ones_like(self.spectrum.values)

    def log_det_ratio(self) -> float:
        return 2 * float((self.factor.diagonal() / math.sqrt(self.ridge)).log().sum())

    def effective_parameters(self) -> Tensor:
        inverse = torch.cholesky_inverse(self.factor)
        traces = []
        for index, weight in enumerate(self.weights):
            segments = [rows.of_tensors(index) for rows in self.curvature.segments]
            traces.append((inverse * kernel_of_all(segments, [weight])).sum())
        return torch.stack(traces).to(CPU)

    @property
    def row_bytes(self) -> int:
        return 40 * self.curvature.kept_rows

    def between(self, rows: Sequence[Rows], other_rows: Sequence[Rows] | None = None) -> Tensor:
        segments = [*rows, *(other_rows or ())]
        count = sum(map(len, rows))
        pieces = [whiten(self.factor, self._cross(segment)) for segment in segments]
        whitened = torch.cat(pieces)
        prior = kernel_between(rows, other_rows, self.weights)
        if other_rows is None:
            right = slice(None)
            variances = prior.diagonal().view(-1, 1, 1)
        else:
            right = slice(count, None)
            variances = torch.cat([self_product(segment, 1, self.weights) for segment in segments])
        if not _has_cancelled(variances - grouped_product(whitened, 1), variances).any():
            return (prior - whitened[:count] @ whitened[right].T) / self.level
        if other_rows is not None and sum(map(len, segments)) * self.curvature.size > _MOST_ROOTS:
            return self._between_by_solving(rows, other_rows)
        root = torch.cat(list(map(self._root, segments, pieces)))
        return root[:count] @ root[right].T / self.level

    def diagonal_blocks(self, rows: Rows, size: int) -> Tensor:
        whitened = whiten(self.factor, self._cross(rows))
        prior = self_product(rows, size, self.weights)
        blocks = prior - grouped_product(whitened, size)
        # A set is the fewest examples that hold whole blocks.
        set_rows = max(size, rows.directions)
        suspects = _has_cancelled(blocks, prior).view(-1, set_rows).any(dim=1).nonzero()[:, 0]
        if len(suspects):
            members = torch.arange(rows.examples, device=self.device)
            members = members.view(-1, set_rows // rows.directions)
            blocks = blocks.view(len(members), -1, size, size).clone()
            whitened = whitened.unflatten(0, (rows.examples, -1))
            rows = rows.materialised()
            step = max(1, _RESIDUAL_ELEMENTS // (set_rows * self.curvature.size))
            for sets in suspects.split(step):
                examples = members[sets].flatten()
                selected = rows.select(examples.to(rows.device))
                root = self._root(selected, whitened[examples].flatten(0, 1))
                blocks[sets] = grouped_product(root, size).unflatten(0, (len(sets), -1))
        return blocks.view(-1, size, size) / self.level

    def sweep(self, rows: Rows, size: int, ridges: Tensor) -> Tensor:
        prior = self_product(rows, size, self.weights)
        values, axes = self.spectrum
        swept = prior - factorise.sweep_ridges(self._cross(rows) @ axes, values, size, ridges)
        return factorise.above_rounding(swept, prior) / ridges[:, None, None, None]

    def _between_by_solving(self, rows: Sequence[Rows], other_rows: Sequence[Rows]) -> Tensor:
        """`between` with the refined solves of `matmul`, and few of `rows` written out at once."""
        strips = []
        for segment in map(Rows.materialised, rows):
            step = max(1, _RESIDUAL_ELEMENTS // (4 * segment.directions * self.curvature.size))
            for start in paced(range(0, segment.examples, step)):
                vectors = segment.select(slice(start, start + step)).matrix64().flatten(0, 1)
                solved = self._matmul(vectors)
                strips.append(torch.cat([products.times(r, solved) for r in other_rows], dim=1))
        return torch.cat(strips)

    def _rows_matmul(self, vectors: Tensor) -> Tensor:
        """`vectors` (n, S) · Rᵀ."""
        return torch.cat([products.times(rows, vectors) for rows in self.curvature.segments], dim=1)

    def _combine(self, coefficients: Tensor) -> Tensor:
        """`coefficients` (n, stored rows) · R."""
        pieces = coefficients.split([len(rows) for rows in self.curvature.segments], dim=1)
        terms = map(products.combinations, pieces, self.curvature.segments)
        return sum(terms, coefficients.new_zeros(()))

    def _cross(self, rows: Rows) -> Tensor:
        return kernel_between([rows], self.curvature.segments, self.weights)

    def _solve(self, vectors: Tensor) -> Tensor:
        return solve_whitened(self.factor, whiten(self.factor, vectors))

    def _root(self, rows: Rows, whitened: Tensor) -> Tensor:
        """The residual of a ridge regression of `rows` on R; errors in it enter only squared."""
        coefficients = solve_whitened(self.factor, whitened)
        residual = rows.matrix64().flatten(0, 1) - self._combine(coefficients)
        # Where R has dependent rows, rounding in K divided by the ridge is left in the
        # coefficients. One step of refinement removes it, as the residual does not pass through K.
        slope = self._rows_matmul(residual * self.deviations.square()) - self.ridge * coefficients
        step = self._solve(slope)
        residual = (residual - self._combine(step)) * self.deviations
        return torch.cat([residual, math.sqrt(self.ridge) * (coefficients + step)], dim=1)


def _has_cancelled(blocks: Tensor, prior: Tensor) -> Tensor:
    return blocks.diagonal(dim1=1, dim2=2) < _CANCELLED * prior.diagonal(dim1=1, dim2=2)


def _saved_block(
    saved: Saved, stem: str, part: TensorPart, examples: int, directions: int
) -> Block:
    if stem + "values" in saved.tensors:
        return Dense(saved.shaped(stem + "values", examples, directions, part.count))
    inputs = saved.shaped(stem + "inputs", examples, part.shape[-1])
    return Factored(inputs, saved.shaped(stem + "cotangents", examples, directions, part.shape[0]))


def _stored_bytes(block: Block, elements: int) -> int:
    """What a block of so many `elements` takes once it is materialised."""
    if isinstance(block, Factored):
        return block.inputs.nbytes + block.cotangents.nbytes
    return elements * (block.values.element_size() if isinstance(block, Dense) else 4)


def _joined(segments: list[Rows]) -> Rows:
    """Empties `segments`, so that each tensor's pieces are freed as soon as they are joined."""
    if len(segments) == 1:
        return segments[0]
    template = segments[0].with_blocks([])
    examples = sum(rows.examples for rows in segments)
    by_tensor = list(zip(*(rows.blocks for rows in segments), strict=True))
    segments.clear()
    blocks: list[Block] = []
    while by_tensor:
        pieces = by_tensor.pop(0)
        by_field = zip(*(vars(piece).values() for piece in pieces), strict=True)
        blocks.append(type(pieces[0])(*map(torch.cat, by_field)))
    return Rows(template.parts, blocks, examples, template.directions, template.device)
