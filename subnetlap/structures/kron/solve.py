"""One layer under its prior. In the factors' eigenbases its precision is diagonal."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...jacobians.outer import OuterProducts, Sides
from ...jacobians.products import grouped_product
from ...jacobians.rows import Rows
from ...support.devices import convert_like, to_float64
from .factors import one_hot
from .layer import NARROW, Layer
from .merging import MergedGains, MergedGrid, merged

_TILE_ELEMENTS = 2**20  # of rotated rows at once on a CPU, to stay in the cache
_FEW_RIDGES = 3  # as a prediction asks for, which are taken one by one and exactly
_SMALL = 2**12  # weights up to which covariances are always summed in float64
_LARGE = 2**16  # weights above which tuning takes nearly equal eigenvalues as equal


class _Tile(NamedTuple):
    """Rows in the eigenbases, for a range of the left coordinates."""

    rows: Tensor  # (examples, K, groups, left, right)
    left: Tensor  # eigenvalues, (groups, left)
    right: Tensor  # (1 or examples, groups, right)
    place: slice  # of the left coordinates

    def products(self) -> Tensor:
        return (self.left.unsqueeze(2) * self.right.unsqueeze(2)).flatten(1)

    def precisions(self, ridges: Tensor) -> Tensor:
        """(ridges, 1 or examples, coordinates), in the rows' precision, as no term is negative."""
        ridges, left, right = (convert_like(v, self.rows) for v in (ridges, self.left, self.right))
        ridges = ridges.clamp(min=torch.finfo(ridges.dtype).tiny).view(-1, 1, 1, 1, 1)
        return torch.addcmul(ridges, left.unsqueeze(2), right.unsqueeze(2)).flatten(2)


class LayerCovariance:
    """The precision G + ridge / W, for W = spread · scales² with scales along the right factor."""

    def __init__(self, layer: Layer, spreads: Sequence[Tensor]) -> None:
        """`spreads` has W for each tensor. With a Kronecker form, each is one number."""
        self.layer, self.relative_variances = layer, float(spreads[0].max())
        scales = None
        if any(bool((each != self.relative_variances).any()) for each in spreads):
            sizes = [part.count for part in layer.parts]
            sizes = sizes if layer.shape.form is None else [layer.shape.form.inputs, 1]
            relative = [
                (w / self.relative_variances).expand(n) for w, n in zip(spreads, sizes, strict=True)
            ]
            scales = torch.cat(relative).sqrt().to(layer.device)
        self.left, self.right = layer.bases(scales)
        self.size = layer.size

    def log_det_ratio(self, ridge: float) -> Tensor:
        terms = ((ratio.log1p() @ self.right.counts) @ n for ratio, n in self._ratios(ridge))
        return torch.stack(list(terms)).sum()

    def effective_parameters(self, ridge: float) -> list[Tensor]:
        shares = [counts @ (ratio / (1 + ratio)) for ratio, counts in self._ratios(ridge)]
        return self.layer.by_tensor(self.right.diagonal(torch.stack(shares).sum(dim=0)))

    def eigenvalues(self) -> tuple[Tensor, Tensor]:
        sides = [(basis.values, basis.counts[None]) for basis in (self.left, self.right)]
        if self.size > _LARGE and self.layer.shape.groups == 1:
            fewer = (merged(values[0], counts[0]) for values, counts in sides)
            sides = [(values[None], counts[None]) for values, counts in fewer]
        (left, left_counts), (right, right_counts) = sides
        values = self.relative_variances * left.unsqueeze(2) * right.unsqueeze(1)
        counts = (left_counts.unsqueeze(2) * right_counts.unsqueeze(1)).expand_as(values)
        flat = values.flatten(), counts.flatten()
        return merged(*flat) if self.size > _LARGE else flat

    def root_matmul(self, noise: Sequence[Tensor], ridge: float) -> Sequence[Tensor]:
        """Standard normal (n, count) for each tensor -> draws, by the symmetric root."""
        left, right = self.left, self.right
        rotated = left.coordinates(right.coordinates(self.layer.matrices(noise)).mT)
        values = left.by_coordinate(left.values), right.by_coordinate(right.values)
        products = values[1].unsqueeze(2) * values[0].unsqueeze(1)
        rotated = rotated * products.add_(ridge / self.relative_variances).rsqrt_().to(
            rotated.dtype
        )
        return self.layer.unfolded(right.scaled(right.vector(left.vector(rotated).mT)))

    def covariances(self, rows: Rows, group: int, ridges: Tensor) -> Tensor:
        """R (G + ridge / W)⁻¹ Rᵀ in diagonal blocks: (ridges, len(rows) / group, group, group)."""
        products, ridges = self.layer.products_in(rows), ridges / self.relative_variances
        if products is not None and products.is_flat and not products.terms[0].use.is_lookup:
            (sides,) = self._sides(products, slice(None))
            if not sides.swapped:
                return self._flat(sides, group, ridges)
        pieces, many = [], len(ridges) > _FEW_RIDGES
        gains = MergedGains(self._grid, ridges) if many and self._grid else None
        # Whole examples make the best tiles, where one fits.
        most = self._step(rows.directions, rows) // self.left.coordinate_count or rows.examples
        for examples in [slice(None)] if products is None else products.slices(most):
            count = len(range(rows.examples)[examples]) * rows.directions
            tiles = self._tiles(rows, products, examples, self._step(count, rows))
            terms = [self._contract(tile, group, ridges, gains) for tile in tiles]
            pieces.append(sum(terms[1:], terms[0]))
        return torch.cat(pieces, dim=1)

    def between(self, segments: Sequence[Rows], ridge: float) -> Tensor:
        step = self._step(sum(map(len, segments)) // 16, segments[0])
        products = [self.layer.products_in(rows) for rows in segments]
        lookups = [term.use for each in products if each for term in each.terms]
        tokens = None
        if self.right.vectors is None and all(products) and all(use.is_lookup for use in lookups):
            tokens = torch.cat(
                [use.inputs(slice(None), None).flatten() for use in lookups]
            ).unique()
        pairs = zip(segments, products, strict=True)
        streams = [self._tiles(rows, each, slice(None), step, True, tokens) for rows, each in pairs]
        total = self.left.values.new_zeros(())
        for tiles in zip(*streams, strict=True):
            flat = torch.cat([to_float64(tile.rows).flatten(2).flatten(0, 1) for tile in tiles])
            total = total + flat / (tiles[0].products() + ridge / self.relative_variances) @ flat.T
        return total

    @cached_property
    def _grid(self) -> MergedGrid | None:
        """None where nothing is merged. A table's rows have each example's own tokens."""
        if self.size <= _LARGE or self.layer.shape.groups > 1 or self.right.vectors is None:
            return None
        return MergedGrid(*(each.by_coordinate(each.values)[0] for each in (self.left, self.right)))

    def _ratios(self, ridge: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Eigenvalues over the ridge (groups, some left, right), and the left ones' counts."""
        step = max(1, 4 * _TILE_ELEMENTS // self.right.values.numel())
        right = self.right.values.unsqueeze(1) * (self.relative_variances / ridge)
        pairs = zip(self.left.values.split(step, 1), self.left.counts.split(step), strict=True)
        return ((values.unsqueeze(2) * right, counts) for values, counts in pairs)

    def _flat(self, sides: Sides, group: int, ridges: Tensor) -> Tensor:
        """At one position, no row is ever formed."""
        exact = self.left.order <= NARROW or self.left.order == group
        deltas = self.left.coordinates(to_float64(sides.left) if exact else sides.left)
        deltas = deltas.transpose(0, 1).flatten(2)
        inputs = self.right.coordinates(self.right.scaled(to_float64(sides.right[0])))
        squares = self.right.by_value(inputs.square())[:, :, 0].transpose(0, 1)
        products = self.right.values.unsqueeze(2) * self.left.values.unsqueeze(1)
        results = []
        for ridge in ridges:
            gains = self.left.by_coordinate(squares @ (products + ridge).reciprocal_())
            gains = gains.transpose(0, 1).flatten(1).repeat_interleave(deltas.shape[1] // group, 0)
            gains = gains.to(deltas.dtype).to(deltas.device).unsqueeze(1)
            results.append(to_float64(grouped_product(deltas.flatten(0, 1), group, gains)))
        return torch.stack(results)

    def _sides(self, products: OuterProducts, examples: slice) -> list[Sides]:
        assert self.layer.shape.form is not None
        return list(products.sides(examples, self.layer.shape.form, self.layer.has_bias))

    def _step(self, count: int, rows: Rows) -> int:
        """How many left coordinates make a tile of `count` rows."""
        elements = _TILE_ELEMENTS * (1 if rows.device.type == "cpu" else 16)
        width = self.right.order if self.right.vectors is not None else min(self.right.order, 512)
        return max(1, elements // max(1, count * self.layer.shape.groups * width))

    def _tiles(
        self,
        rows: Rows,
        products: OuterProducts | None,
        examples: slice,
        step: int,
        comparable: bool = False,
        tokens: Tensor | None = None,
    ) -> Iterator[_Tile]:
        """An embedding's coordinates are each example's own tokens, unless examples must be
        `comparable`. They are then the sorted `tokens`, or else the whole vocabulary.
        """
        left, right = self.left, self.right
        left_values = left.by_coordinate(left.values)
        right_values = right.by_coordinate(right.values)[None]
        ranges = [slice(start, start + step) for start in range(0, left_values.shape[1], step)]
        if products is None:
            matrices = self.layer.matrices_in(rows)
            matrices = to_float64(matrices) if self.size <= _LARGE else matrices
            rotated = left.coordinates(right.coordinates(right.scaled(matrices)).mT).mT
            yield from (
                _Tile(rotated[..., r, :], left_values[:, r], right_values, r) for r in ranges
            )
            return
        terms = self._sides(products, examples)
        dtype = products.terms[0].cotangents.dtype
        lefts = [_dense(term.left, left.order, dtype) for term in terms]
        are_tokens = right.vectors is None and not any(t.right.is_floating_point() for t in terms)
        if tokens is not None:
            places = (torch.searchsorted(tokens, term.right.contiguous()) for term in terms)
            rights = [one_hot(each, len(tokens), dtype) for each in places]
            right_values = right_values[..., tokens.to(right_values.device)]
        elif are_tokens and not comparable:
            rights, right_values = _own_tokens([t.right for t in terms], right.values[0], dtype)
        else:
            rights = [right.scaled(_dense(term.right, right.order, dtype)) for term in terms]
        # Rotating a side costs in proportion to its vectors, and rotating the rows to theirs.
        directions = len(products.terms[0].cotangents)
        left_last = len(ranges) == 1 and directions * right.order < _vector_count(lefts)
        right_last = directions * left_values.shape[1] < _vector_count(rights)
        lefts = lefts if left_last else [left.coordinates(each) for each in lefts]
        rights = rights if right_last else [right.coordinates(each) for each in rights]
        for some in ranges:
            pairs = zip(lefts, rights, strict=True)
            parts = [_multiplied(a if left_last else a[..., some], b) for a, b in pairs]
            rotated = sum(parts[1:], parts[0])
            rotated = left.coordinates(rotated.mT).mT if left_last else rotated
            rotated = right.coordinates(rotated) if right_last else rotated
            yield _Tile(rotated, left_values[:, some], right_values, some)

    def _contract(
        self, tile: _Tile, group: int, ridges: Tensor, coarse: MergedGains | None
    ) -> Tensor:
        """(ridges, examples × K / group, group, group) in float64."""
        rows, examples = tile.rows, len(tile.rows)
        # A head's variance is mostly a shift common to all classes, which must cancel later.
        if self.size <= _SMALL or self.left.order == group:
            rows = to_float64(rows)
            tile = tile._replace(rows=rows)
        if len(ridges) <= _FEW_RIDGES:
            flat, roots = rows.flatten(2), tile.precisions(ridges).rsqrt_().unsqueeze(2)
            in_place = len(ridges) == 1 and not flat.requires_grad
            whitened = (flat.mul_(root) if in_place else flat * root for root in roots)
            return to_float64(
                torch.stack([grouped_product(w.flatten(0, 1), group) for w in whitened])
            )
        blocks = rows.unflatten(1, (-1, group))
        if coarse is None:
            gains = tile.precisions(ridges).reciprocal_().movedim(0, 2)
        by_row = []
        for row in range(group):  # one triangle, a row at a time, to bound the memory
            pairs = blocks[:, :, row : row + 1] * blocks[:, :, : row + 1]
            if coarse is not None:
                swept = coarse.weigh(pairs, tile.place)
            else:
                swept = pairs.flatten(3).flatten(1, 2) @ (gains[0] if len(gains) == 1 else gains)
            by_row.append(swept.view(examples * blocks.shape[1], row + 1, -1))
        triangle = to_float64(torch.cat(by_row, dim=1)).movedim(2, 0)
        result = triangle.new_empty(*triangle.shape[:2], group, group)
        first, second = torch.tril_indices(group, group, device=result.device)
        result[:, :, first, second] = result[:, :, second, first] = triangle
        return result


def _dense(side: Tensor, order: int, dtype: torch.dtype) -> Tensor:
    return side.to(dtype) if side.is_floating_point() else one_hot(side, order, dtype)


def _vector_count(sides: Sequence[Tensor]) -> int:
    return sum(len(side) * side.shape[3] for side in sides)


def _multiplied(left: Tensor, right: Tensor) -> Tensor:
    """Σₜ left ⊗ right, (examples, K, groups, left, right), for sides of which one has 1 for K."""
    if len(right) > 1:
        return _multiplied(right, left).mT
    stacked = left.permute(1, 2, 0, 4, 3).flatten(2, 3)
    return (stacked @ right[0]).unflatten(2, (len(left), -1)).transpose(1, 2)


def _own_tokens(
    tokens: Sequence[Tensor], values: Tensor, dtype: torch.dtype
) -> tuple[list[Tensor], Tensor]:
    """One-hot inputs over each example's positions, each token at its first occurrence."""
    joined = torch.cat(list(tokens), dim=3)
    first = (joined.unsqueeze(4) == joined.unsqueeze(3)).to(torch.uint8).argmax(dim=4)
    vectors = one_hot(first, joined.shape[3], dtype).split([t.shape[3] for t in tokens], dim=3)
    return list(vectors), values[joined[0].to(values.device)]
