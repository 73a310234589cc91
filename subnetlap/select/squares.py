"""Sums of squares down the columns of a block of rows, with several weightings of the examples."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import cpu
from ..cpu.products import linear
from ..jacobians.outer import OuterProducts
from ..jacobians.rows import Block, Factored, materialise
from ..support.devices import convert_like

_TILE_ELEMENTS = 2**18  # of rows at once for each CPU thread, squared and summed in its cache
_WIDE = 2**17  # weights, from which one example of a layer is work enough for a CPU


def add_squares(block: Block, weights: Tensor, totals: Tensor) -> None:
    """Add each example's squared rows to `totals` (n, count), under `weights` (n, examples)."""
    weights = convert_like(weights, totals)
    if isinstance(block, OuterProducts) and all(term.use.is_lookup for term in block.terms):
        return _add_lookups(block, weights, totals)
    if isinstance(block, OuterProducts) and not block.is_flat:
        return _add_layer(block, weights, totals)
    block = materialise(block)
    if isinstance(block, Factored):
        units = block.cotangents.to(totals.dtype).square().sum(dim=1)
        return _add_outer(units, block.inputs.to(totals.dtype).square(), weights, totals)
    examples, directions, _ = block.values.shape
    step = max(256, _tile_elements(totals) // (examples * directions))
    for values, tile in zip(block.values.split(step, 2), totals.split(step, 1), strict=True):
        tile.addmm_(weights, values.to(totals.dtype).square().sum(dim=1))
    return None


def _add_outer(left: Tensor, right: Tensor, weights: Tensor, totals: Tensor) -> None:
    """For examples whose squared rows are `left` ⊗ `right`."""
    for weighting, total in zip(weights, totals, strict=True):
        total.view(left.shape[1], -1).addmm_(left.T * weighting, right)


def _add_layer(products: OuterProducts, weights: Tensor, totals: Tensor) -> None:
    """For a whole layer, given as outer products. No example's whole gradient is ever formed."""
    form = products.form
    is_matrix = len(form.shape) == 2 and form.groups == 1
    if is_matrix:
        sums = totals.view(len(totals), 1, *form.shape)
    else:
        sums = totals.new_zeros(len(totals), form.groups, form.outputs, form.inputs)
    for examples in products.slices():
        terms = list(products.operands(examples, form, with_bias=False))
        left = _joined([_vectors(term.left, form.outputs, totals) for term in terms])
        right = _joined([_vectors(term.right, form.inputs, totals) for term in terms])
        if is_matrix and form.inputs_first:
            left, right = right, left
        directions = max(len(left), len(right))
        by_row = weights[:, examples].repeat(1, directions)
        if is_matrix and cpu.tuning_applies(totals.device) and totals.shape[1] >= _WIDE:
            left = left.expand(directions, *left.shape[1:]).flatten(0, 2)
            right = right.expand(directions, *right.shape[1:]).flatten(0, 2)
            _add_wide(left, right, by_row, sums[:, 0])
            continue
        row_count = by_row.shape[1]
        step = max(16, _tile_elements(totals) // (row_count * form.groups * right.shape[4]))
        for units, tile in zip(left.split(step, dim=4), sums.split(step, dim=2), strict=True):
            squares = (units.mT @ right).square_().view(row_count, -1)
            if form.groups == 1:
                tile[:, 0].flatten(1).addmm_(by_row, squares)
            else:
                tile += (by_row @ squares).view(tile.shape)
    if not is_matrix:
        totals += form.to_flat(sums)


def _add_wide(left: Tensor, right: Tensor, weights: Tensor, sums: Tensor) -> None:
    """For a large matrix on a CPU, with operands (rows, T, n). It skips positions with zeros."""
    busy = left.any(dim=(0, 2)) & right.any(dim=(0, 2))
    if not busy.all():
        left = left[:, busy]
        right = right[:, busy]
    if left.shape[1] <= 1:
        return _add_outer(left.sum(dim=1).square(), right.sum(dim=1).square(), weights, sums)
    spare = -left.shape[1] % 16  # so that the products have few shapes
    if spare:
        left, right = (F.pad(side, (0, 0, 0, spare)) for side in (left, right))
    step = 2 ** (max(32, _tile_elements(sums) // right.shape[2]).bit_length() - 1)
    factors = weights.T.tolist()
    for units, tiles in zip(left.mT.split(step, dim=1), sums.split(step, dim=1), strict=True):
        for deltas, inputs, row_factors in zip(units.contiguous(), right.mT, factors, strict=True):
            gradient = linear(deltas, inputs)
            for tile, factor in zip(tiles, row_factors, strict=True):
                tile.addcmul_(gradient, gradient, value=factor)
    return None


def _add_lookups(products: OuterProducts, weights: Tensor, totals: Tensor) -> None:
    """For an embedding. Only the rows of an example's own tokens are touched."""
    table = totals.view(len(totals), *products.form.shape)
    for examples in products.slices():
        terms = list(products.operands(examples, products.form, with_bias=False))
        tokens = torch.cat([term.inputs for term in terms], dim=3)[0, :, 0]
        cotangents = torch.cat([term.cotangents for term in terms], dim=3)[:, :, 0].to(totals.dtype)
        same = (tokens.unsqueeze(2) == tokens.unsqueeze(1)).to(totals.dtype)
        # Each of a token's places gets the whole row, and so a share of its square.
        squares = (same @ cotangents).square_().sum(dim=0) / same.sum(dim=2, keepdim=True)
        for weighting, total in zip(weights[:, examples, None, None], table, strict=True):
            total.index_add_(0, tokens.flatten(), (weighting * squares).flatten(0, 1))


def _vectors(side: Tensor, order: int, like: Tensor) -> Tensor:
    """Tokens stand for one-hot vectors."""
    if side.is_floating_point():
        return side.to(like.dtype)
    return like.new_zeros(*side.shape, order).scatter_(-1, side.unsqueeze(-1), 1.0)


def _joined(sides: list[Tensor]) -> Tensor:
    """Several uses of a weight, as more positions of one."""
    directions = max(map(len, sides))
    whole = [side.expand(directions, *side.shape[1:]) for side in sides]
    return torch.cat(whole, dim=3) if len(whole) > 1 else whole[0]


def _tile_elements(like: Tensor) -> int:
    return _TILE_ELEMENTS * (torch.get_num_threads() if like.is_cpu else 128)
