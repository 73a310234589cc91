"""The exact posterior in weight space. Only the lower triangle of G = RᵀR is computed."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from .. import cpu
from ..jacobians.products import grouped_product
from ..jacobians.rows import Block, Factored, Rows
from ..subnet import TensorPart
from ..support.devices import CPU, convert_like, send
from ..support.forecast import paced
from ..support.memory import available_bytes, require_memory
from ..support.saved import Saved
from . import factorise
from .base import Covariance, sums_by_tensor
from .factorise import Spectrum, solve_whitened, whiten
from .per_weight import PerWeight
from .summed import Summed

_SLAB_ELEMENTS = 2**20  # of float64 rows at once, which the allocator can reuse
# Up to here samples use the symmetric root, as `gram` does, so a seed gives the same draws in both.
# Above, an eigendecomposition takes too long.
_SYMMETRIC_ROOT_SIZE = 2048


class Full(Summed):
    """The whole curvature, as horizontal panels G[start:stop, :stop] in one flat buffer."""

    name = "full"
    is_exact = True

    def __init__(self, parts: Sequence[TensorPart], device: torch.device) -> None:
        super().__init__(parts, device)
        size = self.size
        self.require_room(size, device, examples=0)
        height = max(100, size // 20)
        self._bounds = [(start, min(size, start + height)) for start in range(0, size, height)]
        length = sum((stop - start) * stop for start, stop in self._bounds)
        self.values = torch.zeros(length, dtype=torch.float64, device=device)

    @classmethod
    def require_room(cls, size: int, device: torch.device, examples: int) -> None:
        cure = (
            'Fit a smaller subnet, or with structure="kron", "diag" or, for few examples, "gram".'
        )
        # For the triangle, and for the square factor that predictions need.
        require_memory(13 * size**2, device, f"A full posterior over {size:,} weights", cure)

    def add(self, rows: Rows) -> None:
        # In float64, as a float32 product has eigenvalues that are more negative than a weak prior.
        for slab in _slabs(rows.materialised(), max(_SLAB_ELEMENTS // self.size, 1024)):
            self._add_slab(slab)

    def _add_slab(self, rows: Rows) -> None:
        wide_layers = [
            (part.columns, block)
            for part, block in rows
            if isinstance(block, Factored) and isinstance(part.columns, slice)
            if part.shape[1] >= 32 and rows.directions > 2
        ]
        matrix = rows.matrix64(by_column=not wide_layers)
        if not wide_layers and self._add_sparse(matrix.flatten(0, 1)):
            return
        done = 0
        for columns, block in wide_layers:
            self._add_range(done, columns.start, matrix.flatten(0, 1))
            self._add_factored(columns.start, block.double(), matrix)
            done = columns.stop
        self._add_range(done, self.size, matrix.flatten(0, 1))

    def _add_sparse(self, matrix: Tensor) -> bool:
        """Add only if most columns are zeros (dead units, absent tokens), and say if it did."""
        if not cpu.tuning_applies(matrix.device) or len(matrix) < 256:  # a GPU would wait to count
            return False
        if 2 * int(matrix[:32].any(dim=0).sum()) > self.size:  # a cheap look at a few rows
            return False
        live = ((matrix.amax(dim=0) != 0) | (matrix.amin(dim=0) != 0)).nonzero()[:, 0]
        if 3 * len(live) > 2 * self.size:
            return False
        matrix = matrix.T.index_select(0, live).T
        for start, stop, panel in self._panels():
            low, high = torch.searchsorted(live, live.new_tensor([start, stop])).tolist()
            product = matrix[:, low:high].T @ matrix[:, :high]
            panel.index_put_((live[low:high, None] - start, live[:high]), product, accumulate=True)
        return True

    def _add_range(self, low: int, high: int, matrix: Tensor) -> None:
        for start, stop, panel in self._panels(low, high):
            panel.addmm_(matrix[:, start:stop].T, matrix[:, :stop])

    def _add_factored(self, first: int, block: Factored, matrix: Tensor) -> None:
        """The closed form for δ ⊗ a: summing over directions first makes it K times cheaper."""
        features = block.inputs.shape[1]
        for unit, cotangents in enumerate(block.cotangents.unbind(dim=2)):
            low = first + unit * features
            summed = (cotangents.unsqueeze(1) @ matrix[..., : low + features]).squeeze(1)
            for start, stop, panel in self._panels(low, low + features):
                panel.addmm_(block.inputs[:, start - low : stop - low].T, summed[:, :stop])

    def _panels(self, low: int = 0, high: int | None = None) -> Iterator[tuple[int, int, Tensor]]:
        """The views G[start:stop, :stop] that cover G's rows from `low` to `high`."""
        high = self.size if high is None else high
        offset = 0
        for top, bottom in self._bounds:
            panel = self.values[offset : offset + (bottom - top) * bottom].view(-1, bottom)
            offset += panel.numel()
            start = max(top, low)
            stop = min(bottom, high)
            if start < stop:
                yield start, stop, panel[start - top : stop - top, :stop]

    def dense(self) -> Tensor:
        matrix = self.values.new_empty(self.size, self.size)
        for start, stop, panel in self._panels():
            corner = panel[:, start:]
            matrix[start:stop, :start] = panel[:, :start]
            matrix[:start, start:stop] = panel[:, :start].T
            matrix[start:stop, start:stop] = corner.tril() + corner.tril(-1).T
        return matrix

    def traces(self) -> Tensor:
        diagonal = torch.cat([panel.diagonal(start) for start, _, panel in self._panels()])
        return sums_by_tensor(self.parts, diagonal)

    def covariance(self, scale: float, prior: PerWeight) -> "FullCovariance":
        return FullCovariance(self, scale, prior)

    def saved(self) -> Saved:
        packed = self.values.new_empty(self.size * (self.size + 1) // 2, device=CPU)
        for start, _, panel in self._panels():
            for stored, place in _triangle_rows(panel.to(CPU), start):
                packed[place] = stored
        return Saved({}, {"curvature": packed})

    def restore(self, saved: Saved, model_device: torch.device) -> None:
        packed = saved.shaped("curvature", self.size * (self.size + 1) // 2)
        for start, _, panel in self._panels():
            # Row by row on the host, and then to a device in one copy.
            staged = panel if panel.is_cpu else torch.zeros_like(panel, device=CPU)
            for stored, place in _triangle_rows(staged, start):
                stored.copy_(packed[place])
            panel.copy_(send(staged, self.device))


class FullCovariance(Covariance):
    """Solves with a dense Cholesky factor. It reads only `dense`, so it can serve any structure."""

    scale_free = ("spectrum",)

    @cached_property
    def factor(self) -> Tensor:
        """The lower L with L Lᵀ = Ω / scale."""
        ridges = self.ridge / self.relative_variances.tensor()
        return factorise.cholesky(self.curvature.dense, ridges.to(self.device))

    @cached_property
    def spectrum(self) -> Spectrum:
        """The eigendecomposition of W^½ G W^½."""
        factorise.require_decomposable(self.curvature.size, self.device)
        matrix = self.curvature.dense()
        return factorise.eigen(matrix.mul_(self.deviations).mul_(self.deviations.reshape(-1, 1)))

    def _matmul(self, vectors: Tensor) -> Tensor:
        return solve_whitened(self.factor, whiten(self.factor, vectors)) / self.scale

    def _precision_matmul(self, vectors: Tensor) -> Tensor:
        return self.scale * (vectors @ self.factor @ self.factor.T)

    def _root_matmul(self, vectors: Tensor) -> Tensor:
        if self.curvature.size > _SYMMETRIC_ROOT_SIZE:
            return solve_whitened(self.factor, vectors) / math.sqrt(self.scale)
        values, axes = self.spectrum
        roots = (self.scale * values + self.level).rsqrt()
        return ((vectors @ axes) * roots) @ axes.T * self.deviations

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        return self.spectrum.values, torch.ones_like(self.spectrum.values)

    def dense(self) -> Tensor:
        return torch.cholesky_inverse(self.factor).div_(self.scale)

    def log_det_ratio(self) -> float:
        relative = self.factor.diagonal() * self.deviations / math.sqrt(self.ridge)
        return 2 * float(relative.log().sum())

    @property
    def row_bytes(self) -> int:
        return 20 * self.curvature.size

    def between(self, rows: Sequence[Rows], other_rows: Sequence[Rows] | None = None) -> Tensor:
        left = right = torch.cat([self._whiten(segment) for segment in rows])
        if other_rows is not None:
            right = torch.cat([self._whiten(segment) for segment in other_rows])
        return left @ right.T / self.scale

    def diagonal_blocks(self, rows: Rows, size: int) -> Tensor:
        at_once = len(rows)
        if cpu.tuning_applies(rows.device):  # reuse memory, but repay reading the factor
            at_once = max(_SLAB_ELEMENTS // self.curvature.size, self.curvature.size // 2)
        slabs = _slabs(rows.materialised(), at_once, size)
        return torch.cat([grouped_product(self._whiten(slab), size) for slab in slabs]) / self.scale

    def sweep(self, rows: Rows, size: int, ridges: Tensor) -> Tensor:
        matrix = rows.matrix64().flatten(0, 1) * self.deviations
        vectors = self.spectrum.vectors
        if rows.unreached:  # as are the other heads' weights
            terms = (matrix[:, part.columns] @ vectors[part.columns] for part, _ in _reached(rows))
            coordinates = sum(terms, torch.zeros_like(matrix))
        else:
            coordinates = matrix @ vectors
        return factorise.sweep_ridges(coordinates, self.spectrum.values, size, ridges)

    def _whiten(self, rows: Rows) -> Tensor:
        """R L⁻ᵀ, (len(rows), S)."""
        if not self._whitener_pays(rows):
            matrix = rows.matrix64().flatten(0, 1).T
            out = None if matrix.requires_grad else matrix
            return torch.linalg.solve_triangular(self.factor, matrix, upper=False, out=out).T
        total = self.factor.new_zeros(rows.examples, rows.directions, self.curvature.size)
        for part, block in _reached(rows):
            whitener = self._whitener[part.columns]
            if not isinstance(block, Factored):
                values = convert_like(block.dense().flatten(0, 1), whitener)
                total.view(len(rows), -1).addmm_(values, whitener)
                continue
            # Whiten each unit's copy of the input once, not once for each direction.
            exact = block.double()
            by_unit = whitener.unflatten(0, part.shape)
            for start in range(0, part.shape[0], rows.directions):
                units = slice(start, start + rows.directions)
                whitened = torch.stack([exact.inputs @ unit for unit in by_unit[units]], dim=1)
                total.baddbmm_(exact.cotangents[..., units], whitened)
        return total.flatten(0, 1)

    def _whitener_pays(self, rows: Rows) -> bool:
        """Whether the closed form for δ ⊗ a takes under a quarter of the work, and has room."""
        size = self.curvature.size
        factored = [part for part, block in _reached(rows) if isinstance(block, Factored)]
        units = sum(part.shape[0] for part in factored)
        reached = sum(part.count for part, _ in _reached(rows))
        other_weights = reached - sum(part.count for part in factored)
        work = reached + rows.directions * (4 * units + other_weights)
        if size < 256 or 4 * work >= rows.directions * size:
            return False
        return "_whitener" in vars(self) or 16 * size**2 < available_bytes(self.device)

    @cached_property
    def _whitener(self) -> Tensor:
        """L⁻ᵀ."""
        eye = torch.eye(self.curvature.size, dtype=torch.float64, device=self.device).T
        return torch.linalg.solve_triangular(self.factor, eye, upper=False, out=eye).T


def _reached(rows: Rows) -> list[tuple[TensorPart, Block]]:
    """The parts with their blocks, but for those that are known to be zeros."""
    return [(part, block) for part, block in rows if part.position not in rows.unreached]


def _slabs(rows: Rows, at_once: int, block: int = 1) -> Iterator[Rows]:
    """Whole examples and blocks of rows, with at most `at_once` rows where one has no more."""
    least = max(block, rows.directions)
    step = max(1, at_once // least) * least // rows.directions
    for start in paced(range(0, rows.examples, step)):
        yield rows.select(slice(start, start + step))


def _triangle_rows(panel: Tensor, start: int) -> Iterator[tuple[Tensor, slice]]:
    """Each row of a panel up to the diagonal, with its place in the packed triangle."""
    for row in range(start, start + len(panel)):
        offset = row * (row + 1) // 2
        yield panel[row - start, : row + 1], slice(offset, offset + row + 1)
