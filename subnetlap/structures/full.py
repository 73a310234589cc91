"""The exact posterior in weight space. Only the lower triangle of G = RᵀR is computed."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..jacobians.products import grouped_product
from ..jacobians.rows import Factored, Rows
from ..subnet import TensorPart
from ..support.devices import CPU, convert_like, send
from ..support.memory import available_bytes, require_memory
from ..support.saved import Saved
from .base import Covariance, sums_by_tensor
from .factorise import Spectrum, cholesky, eigen, require_decomposable, solve_rows, sweep_ridges
from .per_weight import PerWeight
from .summed import Summed

_ROW_BLOCK_BYTES = 2**23  # of float64 rows at once, which the allocator can reuse
# Up to here samples use the symmetric root, as `gram` does, so a seed gives the same draws in both.
# Above, an eigendecomposition takes too long.
_SYMMETRIC_ROOT_SIZE = 2048


class Full(Summed):
    """Horizontal panels G[start:stop, :stop] in one flat float64 buffer."""

    name = "full"

    def __init__(self, parts: Sequence[TensorPart], device: torch.device) -> None:
        super().__init__(parts, device)
        size = self.size
        self.require_room(size, device, 0)
        height = max(100, size // 20)
        self._bounds = [(start, min(size, start + height)) for start in range(0, size, height)]
        length = sum((stop - start) * stop for start, stop in self._bounds)
        self.values = torch.zeros(length, dtype=torch.float64, device=device)

    @classmethod
    def require_room(cls, size: int, device: torch.device, examples: int) -> None:
        """For the triangle, and for the square factor that predictions need."""
        cure = (
            'Fit a smaller subnet, or with structure="kron", "diag" or, for few examples, "gram".'
        )
        require_memory(13 * size**2, device, f"A full posterior over {size:,} weights", cure)

    @property
    def row_bytes(self) -> int:
        return 8 * self.size

    def add(self, rows: Rows) -> None:
        # A float32 product has eigenvalues that are negative by more than a weak prior.
        rows = rows.materialised()
        step = max(1, max(_ROW_BLOCK_BYTES // (8 * self.size), 1024) // rows.directions)
        for start in range(0, rows.examples, step):
            self._add(rows.select(slice(start, start + step)))

    def _add(self, rows: Rows) -> None:
        wide = [
            (part.columns, block)
            for part, block in rows
            if isinstance(block, Factored) and isinstance(part.columns, slice)
            if part.shape[1] >= 32 and rows.directions > 2
        ]
        matrix, done = rows.matrix64(by_column=not wide), 0
        if not wide and self._add_sparse(matrix.flatten(0, 1)):
            return
        for columns, block in wide:
            self._add_rows(done, columns.start, matrix.flatten(0, 1))
            self._add_factored(columns.start, block.double(), matrix)
            done = columns.stop
        self._add_rows(done, self.size, matrix.flatten(0, 1))

    def _add_sparse(self, matrix: Tensor) -> bool:
        """Leave out columns of zeros (dead units, absent tokens, padded taps) if most are such."""
        if not matrix.is_cpu or len(matrix) < 256:  # counting them would wait for a GPU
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

    def _add_rows(self, low: int, high: int, matrix: Tensor) -> None:
        for start, stop, panel in self._panels(low, high):
            panel.addmm_(matrix[:, start:stop].T, matrix[:, :stop])

    def _add_factored(self, first: int, block: Factored, matrix: Tensor) -> None:
        """The closed form for δ ⊗ a: summing over directions first makes it K times cheaper."""
        features = block.inputs.shape[1]
        for unit, deltas in enumerate(block.cotangents.unbind(dim=2)):
            low, high = first + unit * features, first + (unit + 1) * features
            summed = (deltas.unsqueeze(1) @ matrix[..., :high]).squeeze(1)
            for start, stop, panel in self._panels(low, high):
                panel.addmm_(block.inputs[:, start - low : stop - low].T, summed[:, :stop])

    def _panels(self, low: int = 0, high: int | None = None) -> Iterator[tuple[int, int, Tensor]]:
        """Views G[start:stop, :stop] that cover the rows from `low` to `high`."""
        offset = 0
        for top, bottom in self._bounds:
            panel = self.values[offset : offset + (bottom - top) * bottom].view(-1, bottom)
            offset += panel.numel()
            start, stop = max(top, low), bottom if high is None else min(bottom, high)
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


def _triangle_rows(panel: Tensor, start: int) -> Iterator[tuple[Tensor, slice]]:
    """Each row of a panel up to the diagonal, with its place in the packed triangle."""
    for row in range(start, start + len(panel)):
        offset = row * (row + 1) // 2
        yield panel[row - start, : row + 1], slice(offset, offset + row + 1)


class FullCovariance(Covariance[Full]):
    scale_free = ("spectrum",)

    @cached_property
    def factor(self) -> Tensor:
        """L with L Lᵀ = Ω / scale."""
        return cholesky(
            self.curvature.dense, (self.ridge / self.relative_variances.tensor()).to(self.device)
        )

    @cached_property
    def spectrum(self) -> Spectrum:
        require_decomposable(self.curvature.size, self.device)
        matrix = self.curvature.dense()
        return eigen(matrix.mul_(self.deviations).mul_(self.deviations.reshape(-1, 1)))

    def log_det_ratio(self) -> float:
        relative = self.factor.diagonal() * self.deviations / math.sqrt(self.ridge)
        return 2 * float(relative.log().sum())

    def effective_parameters(self) -> Tensor:
        variances = torch.cholesky_inverse(self.factor).diagonal()
        left = variances * self.ridge / self.deviations.square()
        return sums_by_tensor(self.curvature.parts, 1 - left)

    def effective_parameters_by_output(self) -> Tensor:
        inverse = torch.cholesky_inverse(self.factor)
        traces = [(inverse * share.dense()).sum() for share in self.curvature.shares]
        return torch.stack(traces).to(CPU)

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        return self.spectrum.values, torch.ones_like(self.spectrum.values)

    @property
    def row_bytes(self) -> int:
        return 20 * self.curvature.size

    def diagonal_blocks(self, rows: Rows, group: int) -> Tensor:
        rows, size = rows.materialised(), self.curvature.size
        # Blocks that the allocator can reuse, but enough rows to repay reading the factor.
        step = (
            max(1, max(2**20 // size, size // 2) // rows.directions)
            if rows.device.type == "cpu"
            else rows.examples
        )
        blocks = (
            rows.select(slice(start, start + step)) for start in range(0, rows.examples, step)
        )
        return (
            torch.cat([grouped_product(self._whiten(each), group) for each in blocks]) / self.scale
        )

    def precision_matmul(self, vector: Tensor) -> Tensor:
        return self.scale * (self.factor @ (vector @ self.factor))

    def matmul(self, vector: Tensor) -> Tensor:
        whitened = solve_rows(self.factor, vector[None])
        solved = torch.linalg.solve_triangular(self.factor, whitened, upper=False, left=False)
        return solved[0] / self.scale

    def between(self, segments: Sequence[Rows]) -> Tensor:
        whitened = torch.cat([self._whiten(rows) for rows in segments])
        return whitened @ whitened.T / self.scale

    def root_matmul(self, noise: Tensor) -> Tensor:
        if self.curvature.size > _SYMMETRIC_ROOT_SIZE:
            solved = torch.linalg.solve_triangular(self.factor, noise, upper=False, left=False)
            return solved / math.sqrt(self.scale)
        values, vectors = self.spectrum
        gains = (self.scale * values + self.level).rsqrt()
        return ((noise @ vectors) * gains) @ vectors.T * self.deviations

    def with_prior(self, rows: Rows, group: int) -> Tensor:
        return super().with_prior(rows.materialised(), group)

    def sweep(self, rows: Rows, group: int, ridges: Tensor) -> Tensor:
        coordinates = (rows.matrix64().flatten(0, 1) * self.deviations) @ self.spectrum.vectors
        return sweep_ridges(coordinates, self.spectrum.values, group, ridges)

    def _whiten(self, rows: Rows) -> Tensor:
        """R L⁻ᵀ, (len(rows), S)."""
        size = self.curvature.size
        factored = [(part, block) for part, block in rows if isinstance(block, Factored)]
        units = sum(part.shape[0] for part, _ in factored)
        rest = size - sum(part.count for part, _ in factored)
        cheaper = 4 * (size + rows.directions * (4 * units + rest)) < rows.directions * size
        room = "_whitener" in vars(self) or cheaper and 16 * size**2 < available_bytes(self.device)
        if not (cheaper and room and size >= 256):
            matrix = rows.matrix64().flatten(0, 1).T
            out = None if matrix.requires_grad else matrix
            return torch.linalg.solve_triangular(self.factor, matrix, upper=False, out=out).T
        total = self.factor.new_zeros(rows.examples, rows.directions, size)
        for part, block in rows:
            own = self._whitener[part.columns]
            if not isinstance(block, Factored):
                total.view(-1, size).addmm_(convert_like(block.dense().flatten(0, 1), own), own)
                continue
            # Whiten each unit's copy of the input once, not once per direction.
            exact, per_unit = block.double(), own.unflatten(0, part.shape)
            for start in range(0, part.shape[0], rows.directions):
                some = slice(start, start + rows.directions)
                responses = torch.stack([exact.inputs @ unit for unit in per_unit[some]], dim=1)
                total.baddbmm_(exact.cotangents[..., some], responses)
        return total.flatten(0, 1)

    @cached_property
    def _whitener(self) -> Tensor:
        """L⁻ᵀ, for the closed form of a last layer."""
        eye = torch.eye(self.curvature.size, dtype=torch.float64, device=self.device).T
        return torch.linalg.solve_triangular(self.factor, eye, upper=False, out=eye).T
