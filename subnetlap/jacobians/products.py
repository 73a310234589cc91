"""Products of rows with rows and with vectors, which never expand a factored block if they can.

Other blocks are converted to float64 a slab at a time: a range of columns of bounded size.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..subnet import assemble
from ..support.devices import float64_device
from .outer import joined
from .rows import Block, Dense, Factored, Rows, materialise

# A diagonal matrix between the rows: for each part one number, or (count,).
Weights = Sequence[float | Tensor]

_SLAB_ELEMENTS = 2**23
_LEAST_COLUMNS = 256  # for an efficient product


def kernel(
    first: Rows, second: Rows, weights: Weights | None = None, dtype: torch.dtype = torch.float64
) -> Tensor:
    """first · diag(weights) · secondᵀ, shaped (len(first), len(second)), one tensor at a time."""
    device = float64_device(first.device) if dtype == torch.float64 else first.device
    total = torch.zeros(len(first), len(second), dtype=dtype, device=device)
    symmetric = first is second
    waiting: list[tuple[Tensor, Tensor]] = []  # narrow blocks share one product
    for index, (a, b) in enumerate(zip(first.blocks, second.blocks, strict=True)):
        weight = 1.0 if weights is None else weights[index]
        if isinstance(a, Factored) and isinstance(b, Factored) and isinstance(weight, float):
            _add_factored(total, _cast(a, total), _cast(b, total), weight)
            continue
        a = materialise(a)
        b = a if symmetric else materialise(b)
        for columns in _slabs(first.parts[index].count, max(total.shape)):
            left = _slab(a, columns, total)
            right = left if symmetric else _slab(b, columns, total)
            if isinstance(weight, Tensor) or weight != 1:
                left = left * _weights_of(weight, columns)
            waiting.append((left, right))
            if sum(slab.shape[1] for slab, _ in waiting) >= _LEAST_COLUMNS:
                _add_products(total, waiting, lower_only=symmetric)
                waiting.clear()
        del a, b
    if waiting:
        _add_products(total, waiting, lower_only=symmetric)
    return total.tril() + total.tril(-1).T if symmetric else total


def _add_factored(total: Tensor, a: Factored, b: Factored, weight: float) -> None:
    """(δ ⊗ a)·(δ' ⊗ a') = (δ·δ')(a·a')."""
    inputs = weight * a.inputs @ b.inputs.T
    deltas = a.cotangents.flatten(0, 1) @ b.cotangents.flatten(0, 1).T
    shape = (*a.cotangents.shape[:2], *b.cotangents.shape[:2])
    total.view(shape).addcmul_(deltas.view(shape), inputs[:, None, :, None])


def _add_products(total: Tensor, slabs: Sequence[tuple[Tensor, Tensor]], lower_only: bool) -> None:
    lefts, rights = zip(*slabs, strict=True)
    left = joined(lefts, dim=1)
    right = left if all(a is b for a, b in slabs) else joined(rights, dim=1)
    step = max(_LEAST_COLUMNS // 2, len(left) // 8) if lower_only else len(left)
    for start in range(0, len(left), step):
        stop = start + step if lower_only else len(right)
        total[start : start + step, :stop].addmm_(left[start : start + step], right[:stop].T)


def kernel_of_all(segments: Sequence[Rows], weights: Weights) -> Tensor:
    """The symmetric kernel of several sets of rows, with the blocks between them."""
    lower = [[kernel(a, b, weights) for b in segments[: i + 1]] for i, a in enumerate(segments)]
    strips = [[*row, *(later[i].T for later in lower[i + 1 :])] for i, row in enumerate(lower)]
    return joined([joined(strip, dim=1) for strip in strips])


def grouped_product(matrix: Tensor, group: int, scale: Tensor | float = 1.0) -> Tensor:
    """The diagonal blocks (n / group, group, group) of M · diag(scale) · Mᵀ, for M (n, r)."""
    blocks = matrix.unflatten(0, (-1, group))
    scaled = blocks if isinstance(scale, float) and scale == 1 else blocks * scale
    return (scaled * blocks).sum(dim=2, keepdim=True) if group == 1 else scaled @ blocks.mT


def self_product(rows: Rows, group: int, weights: Weights | None = None) -> Tensor:
    """The diagonal blocks (len(rows) / group, group, group) of the kernel, in float64."""
    device = float64_device(rows.device)
    total = torch.zeros(len(rows) // group, group, group, dtype=torch.float64, device=device)
    for index, (part, block) in enumerate(rows):
        weight = 1.0 if weights is None else weights[index]
        block = materialise(block)
        if isinstance(block, Factored) and group > rows.directions:
            total = total + _weighted_across_examples(block.double(), group, weight)
            continue
        if isinstance(block, Factored):
            exact = block.double()
            squares = exact.inputs.square()
            if isinstance(weight, Tensor):
                scale = squares @ weight.view(part.shape).T
            else:
                scale = weight * squares.sum(dim=1, keepdim=True)
            scale = scale.repeat_interleave(rows.directions // group, dim=0).unsqueeze(1)
            total = total + grouped_product(exact.cotangents.flatten(0, 1), group, scale)
            continue
        for columns in _slabs(part.count, len(rows)):
            slab = _slab(block, columns, total)
            total = total + grouped_product(slab, group, _weights_of(weight, columns))
    return total


def across_examples(block: Factored, group: int, weigh: Callable[[Tensor], Tensor]) -> Tensor:
    """The blocks (rows / group, group, group) of (δ ⊗ a) diag(w) (δ ⊗ a)ᵀ that span examples.

    `weigh` takes the entrywise products of n pairs of inputs, and sums them under each unit's w,
    to (n, units).
    """
    inputs = block.inputs.unflatten(0, (-1, group // block.cotangents.shape[1]))
    deltas = block.cotangents.unflatten(0, inputs.shape[:2])
    strips = []
    for example in range(inputs.shape[1]):  # one triangle, a strip at a time
        pairs = inputs[:, example : example + 1] * inputs[:, : example + 1]
        scale = weigh(pairs.flatten(0, 1)).unflatten(0, (-1, example + 1, 1))
        strip = deltas[:, example] @ (deltas[:, : example + 1] * scale).flatten(1, 2).mT
        strips.append(F.pad(strip, (0, group - strip.shape[2])))
    lower = torch.cat(strips, dim=1).tril()
    return lower + lower.tril(-1).mT


def _weighted_across_examples(block: Factored, group: int, weight: float | Tensor) -> Tensor:
    _, directions, units = block.cotangents.shape
    if isinstance(weight, Tensor):
        return across_examples(block, group, lambda pairs: pairs @ weight.view(units, -1).T)
    # With one weight for all entries, (δ ⊗ a)·(δ' ⊗ a') = (δ·δ')(a·a').
    inputs = weight * grouped_product(block.inputs, group // directions)
    inputs = inputs.repeat_interleave(directions, dim=1).repeat_interleave(directions, dim=2)
    return inputs * grouped_product(block.cotangents.flatten(0, 1), group)


def column_squares(block: Block) -> Tensor:
    """The diagonal of RᵀR for one tensor, (count,), in float64."""
    if isinstance(block, Factored):
        block = block.double()
        return (block.cotangents.square().sum(dim=1).T @ block.inputs.square()).flatten()
    block = Dense(block.dense())
    batch, directions, count = block.values.shape
    like = torch.empty(0, dtype=torch.float64, device=float64_device(block.values.device))
    slabs = _slabs(count, 32 * batch * directions)  # small ones, which stay in the cache
    return torch.cat([_slab(block, columns, like).square().sum(dim=0) for columns in slabs])


def times(rows: Rows, vectors: Tensor) -> Tensor:
    """`vectors` (n, S) · rowsᵀ, shaped (n, len(rows))."""
    total = vectors.new_zeros(len(vectors), len(rows))
    for part, block in rows:
        entries = vectors[:, part.columns]
        block = materialise(block)
        if isinstance(block, Factored):
            exact = block.double()
            for some in _few_vectors(len(vectors), exact):
                responses = entries[some].unflatten(1, part.shape) @ exact.inputs.T
                total[some] += torch.einsum("nob,bko->nbk", responses, exact.cotangents).flatten(1)
            continue
        for columns in _slabs(part.count, len(rows)):
            total.addmm_(entries[:, columns], _slab(block, columns, total).T)
    return total


def combinations(coefficients: Tensor, rows: Rows) -> Tensor:
    """`coefficients` (n, len(rows)) · rows, shaped (n, S)."""
    pieces = []
    for part, block in rows:
        if isinstance(block, Factored):
            exact = block.double()
            split = coefficients.unflatten(1, (rows.examples, rows.directions))
            matrices = [
                torch.einsum("nbk,bko->nob", split[some], exact.cotangents) @ exact.inputs
                for some in _few_vectors(len(split), exact)
            ]
            pieces.append(joined(matrices).flatten(1))
            continue
        block = materialise(block)
        slabs = _slabs(part.count, len(rows))
        products = [coefficients @ _slab(block, columns, coefficients) for columns in slabs]
        pieces.append(torch.cat(products, dim=1))
    return assemble(rows.parts, pieces)


def _few_vectors(count: int, block: Factored) -> Iterator[slice]:
    """Ranges of vectors, few enough to have a number for each of the block's examples and units."""
    examples, _, units = block.cotangents.shape
    step = max(1, _SLAB_ELEMENTS // max(1, examples * units))
    return (slice(start, start + step) for start in range(0, max(1, count), step))


def _slabs(count: int, height: int) -> Iterator[slice]:
    width = max(_LEAST_COLUMNS, _SLAB_ELEMENTS // height)
    return (slice(start, min(count, start + width)) for start in range(0, count, width))


def _slab(block: Dense | Factored, columns: slice, like: Tensor) -> Tensor:
    """Some columns of a block, as (rows, width), with the device and dtype of `like`."""
    if isinstance(block, Dense):
        values = block.values[..., columns].to(like.device)
        return values.to(like.dtype, memory_format=torch.contiguous_format).flatten(0, 1)
    features = block.inputs.shape[1]
    first_unit, skipped = divmod(columns.start, features)
    deltas = block.cotangents[..., first_unit : -(-columns.stop // features)]
    values = _cast(Factored(block.inputs, deltas), like).dense().flatten(0, 1)
    return values[:, skipped : skipped + columns.stop - columns.start]


def _cast(block: Factored, like: Tensor) -> Factored:
    return Factored(*(t.to(like.device).to(like.dtype) for t in (block.inputs, block.cotangents)))


def _weights_of(weight: float | Tensor, columns: slice) -> float | Tensor:
    return weight[columns] if isinstance(weight, Tensor) else weight
