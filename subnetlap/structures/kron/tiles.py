"""One layer's term of R Ω⁻¹ Rᵀ. Rows are rotated into the eigenbases a tile at a time."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ... import cpu
from ...jacobians.outer import Operands
from ...jacobians.products import across_examples, grouped_product
from ...jacobians.rows import Factored, Rows
from ...support.devices import at_least_float32, convert_like, to_float64
from .layer import NARROW, Layer
from .merging import MergedVariances
from .separable import separated
from .solve import LayerCovariance

_TILE_ELEMENTS = 2**20  # of rotated rows at once on a CPU, to stay in the cache
_FEW_RIDGES = 3  # as a prediction asks for, which are taken one by one and exactly
_SMALL = 2**12  # weights up to which covariances are always summed in float64


class _Tile(NamedTuple):
    """Rows in the eigenbases, for a range of the left coordinates."""

    rows: Tensor  # (examples, K, groups, left, right)
    left: Tensor  # eigenvalues, (groups, left)
    right: Tensor  # (1 or examples, groups, right)
    place: slice  # of the left coordinates

    def precisions(self, ridges: Tensor) -> Tensor:
        """(ridges, 1 or examples, coordinates), in the rows' precision, as no term is negative."""
        ridges, left, right = (convert_like(v, self.rows) for v in (ridges, self.left, self.right))
        ridges = ridges.clamp(min=torch.finfo(ridges.dtype).tiny).view(-1, 1, 1, 1, 1)
        return torch.addcmul(ridges, left.unsqueeze(2), right.unsqueeze(2)).flatten(2)


def layer_sweep(covariance: LayerCovariance, rows: Rows, size: int, ridges: Tensor) -> Tensor:
    """The layer's term of `Covariance.sweep`, (ridges, len(rows) / size, size, size)."""
    layer = covariance.layer
    if not layer.is_reached_by(rows):
        return ridges.new_zeros(len(ridges), len(rows) // size, size, size)
    ridges = ridges / covariance.relative_variances
    sides = _flat_sides(layer, rows)
    if sides is not None:
        return _sweep_flat(covariance, sides, size, ridges)
    products = layer.products_in(rows)
    merged = None
    if len(ridges) > _FEW_RIDGES and covariance.grid is not None:
        merged = MergedVariances(covariance.grid, ridges)
    # Whole examples make the best tiles, where one fits.
    most = _step(covariance, rows.directions, rows.device) // covariance.left.coordinate_count
    in_block = max(1, size // rows.directions)  # examples
    spans = [slice(None)] if products is None else products.slices(most or rows.examples, in_block)
    pieces = []
    for examples in spans:
        count = len(range(rows.examples)[examples]) * rows.directions
        step = _step(covariance, count, rows.device)
        tiles = _tiles(covariance, rows, examples, step, comparable=in_block > 1)
        terms = [_sweep_tile(covariance, tile, size, ridges, merged) for tile in tiles]
        pieces.append(sum(terms[1:], terms[0]))
    return torch.cat(pieces, dim=1)


def layer_between(
    covariance: LayerCovariance,
    rows: Sequence[Rows],
    other_rows: Sequence[Rows] | None,
    ridge: float,
) -> Tensor:
    """The layer's term of `Covariance.between`, at scale 1."""
    segments = [*rows, *(other_rows or ())]
    count = sum(map(len, rows))
    right = slice(None) if other_rows is None else slice(count, None)
    flat = _between_flat(covariance, segments, slice(count), right, ridge)
    if flat is not None:
        return flat
    step = _step(covariance, sum(map(len, segments)) // 16, rows[0].device)
    tokens = _tokens_used(covariance, segments)
    streams = [
        _tiles(covariance, segment, slice(None), step, comparable=True, tokens=tokens)
        for segment in segments
    ]
    total = covariance.left.values.new_zeros(())
    for tiles in zip(*streams, strict=True):
        flat = torch.cat([to_float64(tile.rows).flatten(2).flatten(0, 1) for tile in tiles])
        values = (tiles[0].left.unsqueeze(2) * tiles[0].right.unsqueeze(2)).flatten(1)
        precisions = values + ridge / covariance.relative_variances
        total = total + flat[:count] / precisions @ flat[right].T
    return total


def _flat_sides(layer: Layer, rows: Rows) -> Operands | None:
    """The cotangents and the inputs, if each of the layer's rows is one outer product of them."""
    products = layer.products_in(rows)
    if products is None or not products.is_flat or products.terms[0].use.is_lookup:
        return None
    (sides,) = layer.sides(products, slice(None))
    return None if sides.swapped else sides


def _between_flat(
    covariance: LayerCovariance, segments: Sequence[Rows], first: slice, second: slice, ridge: float
) -> Tensor | None:
    """`layer_between` for two ranges of the rows, with no row formed; None where it cannot be."""
    layer = covariance.layer
    left = covariance.left
    right = covariance.right
    if layer.size <= _SMALL or layer.shape.groups > 1:
        return None
    sides = [each for each in (_flat_sides(layer, rows) for rows in segments) if each is not None]
    if len(sides) < len(segments):
        return None
    tolerance = torch.finfo(at_least_float32(sides[0].cotangents.dtype)).eps
    ridge = ridge / covariance.relative_variances
    terms = separated(left.coordinate_values[0], right.coordinate_values[0], ridge, tolerance)
    if terms is None:
        return None

    cotangents = torch.cat([to_float64(each.left).transpose(0, 1).flatten(0, 1) for each in sides])
    cotangents = left.coordinates(cotangents).flatten(1)
    rotated = [right.coordinates(right.scaled(to_float64(each.right[0]))) for each in sides]
    pairs = zip(rotated, segments, strict=True)
    inputs = torch.cat([a.flatten(1).repeat_interleave(rows.directions, 0) for a, rows in pairs])
    total = inputs.new_zeros(len(inputs[first]), len(inputs[second]))
    for left_term, right_term in zip(*terms, strict=True):
        of_cotangents = (cotangents[first] * left_term) @ cotangents[second].T
        total.addcmul_(of_cotangents, (inputs[first] * right_term) @ inputs[second].T)
    return total


def _tokens_used(covariance: LayerCovariance, segments: Sequence[Rows]) -> Tensor | None:
    """The sorted tokens of all the rows, if the layer is only ever an embedding."""
    tokens = []
    for rows in segments:
        products = covariance.layer.products_in(rows)
        if covariance.right.vectors is not None or products is None:
            return None
        if not all(term.use.is_lookup for term in products.terms):
            return None
        tokens += [term.use.inputs(slice(None), None).flatten() for term in products.terms]
    return torch.cat(tokens).unique()


def _sweep_flat(covariance: LayerCovariance, sides: Operands, size: int, ridges: Tensor) -> Tensor:
    """At one position, no row is ever formed."""
    left = covariance.left
    right = covariance.right
    in_float64 = left.order <= NARROW or left.order == size
    cotangents = left.coordinates(to_float64(sides.left) if in_float64 else sides.left)
    cotangents = cotangents.transpose(0, 1).flatten(2)
    inputs = right.coordinates(right.scaled(to_float64(sides.right[0])))
    if size > cotangents.shape[1]:
        rotated = Factored(inputs[:, :, 0], cotangents)
        return torch.stack([_flat_across_examples(covariance, rotated, size, r) for r in ridges])
    squares = right.by_value(inputs.square())[:, :, 0].transpose(0, 1)
    values = right.values.unsqueeze(2) * left.values.unsqueeze(1)
    results = []
    for ridge in ridges:
        variances = left.by_coordinate(squares @ (values + ridge).reciprocal_())
        variances = variances.transpose(0, 1).flatten(1)
        variances = variances.repeat_interleave(cotangents.shape[1] // size, dim=0)
        variances = variances.to(cotangents.dtype).to(cotangents.device).unsqueeze(1)
        results.append(to_float64(grouped_product(cotangents.flatten(0, 1), size, variances)))
    return torch.stack(results)


def _flat_across_examples(
    covariance: LayerCovariance, rotated: Factored, size: int, ridge: Tensor
) -> Tensor:
    """Blocks of several examples each, from inputs (examples, groups, n) in the eigenbases."""
    left = covariance.left
    right = covariance.right
    variances = (right.values.unsqueeze(2) * left.values.unsqueeze(1) + ridge).reciprocal_()

    def weigh(pairs: Tensor) -> Tensor:
        sums = left.by_coordinate(right.by_value(pairs).transpose(0, 1) @ variances)
        return sums.transpose(0, 1).flatten(1)

    return across_examples(rotated.double(), size, weigh)


def _sweep_tile(
    covariance: LayerCovariance,
    tile: _Tile,
    size: int,
    ridges: Tensor,
    merged: MergedVariances | None,
) -> Tensor:
    """(ridges, examples × K / size, size, size) in float64."""
    # A last layer's variance is mostly a shift common to all classes, which must cancel later.
    if covariance.layer.size <= _SMALL or covariance.left.order == size:
        tile = tile._replace(rows=to_float64(tile.rows))
    if len(ridges) <= _FEW_RIDGES:
        flat = tile.rows.flatten(2)
        multiply = Tensor.mul_ if len(ridges) == 1 and not flat.requires_grad else Tensor.mul
        roots = tile.precisions(ridges).rsqrt_().unsqueeze(2)
        results = [grouped_product(multiply(flat, root).flatten(0, 1), size) for root in roots]
        return to_float64(torch.stack(results))
    blocks = tile.rows.unflatten(1, (-1, size))
    if merged is None:
        variances = tile.precisions(ridges).reciprocal_().movedim(0, 2).squeeze(0)
    by_row = []
    for row in range(size):  # one triangle, a row at a time, to bound the memory
        pairs = blocks[:, :, row : row + 1] * blocks[:, :, : row + 1]
        if merged is None:
            swept = pairs.flatten(3).flatten(1, 2) @ variances
        else:
            swept = merged.weigh(pairs, tile.place)
        by_row.append(swept.view(-1, row + 1, len(ridges)))
    triangle = to_float64(torch.cat(by_row, dim=1)).movedim(2, 0)
    result = triangle.new_empty(*triangle.shape[:2], size, size)
    first, second = torch.tril_indices(size, size, device=result.device)
    result[:, :, first, second] = result[:, :, second, first] = triangle
    return result


def _step(covariance: LayerCovariance, count: int, device: torch.device) -> int:
    """How many left coordinates make a tile of `count` rows."""
    elements = _TILE_ELEMENTS if cpu.tuning_applies(device) else 16 * _TILE_ELEMENTS
    right = covariance.right
    width = right.order if right.vectors is not None else min(right.order, 512)
    return max(1, elements // max(1, count * covariance.layer.shape.groups * width))


def _tiles(
    covariance: LayerCovariance,
    rows: Rows,
    examples: slice,
    step: int,
    comparable: bool = False,
    tokens: Tensor | None = None,
) -> Iterator[_Tile]:
    """Some examples' rows, for `step` left coordinates at a time.

    An embedding's right coordinates are each example's own tokens, unless examples must be
    `comparable`. They are then the sorted `tokens`, or else the whole vocabulary.
    """
    left = covariance.left
    right = covariance.right
    left_values = left.coordinate_values
    right_values = right.coordinate_values[None]
    places = [slice(start, start + step) for start in range(0, left.coordinate_count, step)]
    products = covariance.layer.products_in(rows)
    if products is None:
        matrices = covariance.layer.matrices_in(rows)
        matrices = matrices if covariance.is_large else to_float64(matrices)
        rotated = left.coordinates(right.coordinates(right.scaled(matrices)).mT).mT
        for place in places:
            yield _Tile(rotated[..., place, :], left_values[:, place], right_values, place)
        return
    terms = list(covariance.layer.sides(products, examples))
    directions = len(products.terms[0].cotangents)
    dtype = products.terms[0].cotangents.dtype
    lefts = [_vectors(term.left, left.order, dtype) for term in terms]
    are_tokens = right.vectors is None and not any(t.right.is_floating_point() for t in terms)
    if tokens is not None:
        indices = (torch.searchsorted(tokens, term.right.contiguous()) for term in terms)
        rights = [_vectors(index, len(tokens), dtype) for index in indices]
        right_values = right_values[..., tokens.to(right_values.device)]
    elif are_tokens and not comparable:
        rights, right_values = _own_tokens([t.right for t in terms], right.values[0], dtype)
    else:
        rights = [right.scaled(_vectors(term.right, right.order, dtype)) for term in terms]
    # Rotating a side costs in proportion to its vectors, and rotating the rows to theirs.
    left_last = len(places) == 1 and directions * right.order < _vector_count(lefts)
    right_last = directions * left.coordinate_count < _vector_count(rights)
    if not left_last:
        lefts = [left.coordinates(side) for side in lefts]
    if not right_last:
        rights = [right.coordinates(side) for side in rights]
    for place in places:
        some_lefts = lefts if left_last else [side[..., place] for side in lefts]
        rotated = reduce(torch.add, map(_multiplied, some_lefts, rights))
        if left_last:
            rotated = left.coordinates(rotated.mT).mT
        if right_last:
            rotated = right.coordinates(rotated)
        yield _Tile(rotated, left_values[:, place], right_values, place)


def _vectors(side: Tensor, order: int, dtype: torch.dtype) -> Tensor:
    """A side as vectors, which are one-hot where it holds tokens."""
    if side.is_floating_point():
        return side.to(dtype)
    vectors = torch.zeros(*side.shape, order, dtype=dtype, device=side.device)
    return vectors.scatter_(-1, side.unsqueeze(-1), 1.0)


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
    vectors = _vectors(first, joined.shape[3], dtype).split([t.shape[3] for t in tokens], dim=3)
    return list(vectors), values[joined[0].to(values.device)]
