"""Gathering chunks' rows, in their smallest form, so that many are multiplied at once."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .outer import OuterProducts
from .rows import Block, Factored, Rows, materialise

_COPIES = 4  # of held rows, while they are rotated or converted to float64
_PAIR_BYTES = 32  # while the product of one pair of rows is summed


class Held(NamedTuple):
    """Consecutive rows, as `Covariance.between` takes them."""

    segments: list[Rows]
    is_last: bool


def held(pieces: Iterable[Rows], room: int, row_bytes: int, itemsize: int) -> Iterator[Held]:
    """Gather the pieces until they, or their products with as many others, fill `room` bytes.

    Their reader needs `row_bytes` for each row, and their numbers take `itemsize` each.
    """
    product_bytes = math.isqrt(room * _PAIR_BYTES)  # for each row, once there are the most
    segments: list[Rows] = []
    used = 0
    for rows in pieces:
        numbers = sum(_smallest_size(block, part.count) for part, block in rows)
        needed = len(rows) * max(row_bytes + _COPIES * itemsize * numbers, product_bytes)
        if segments and used + needed > room:
            yield Held(segments, is_last=False)
            segments = []
            used = 0
        segments.append(rows.with_blocks([_smallest(block, part.count) for part, block in rows]))
        used += needed
        del rows
    yield Held(segments, is_last=True)


def _smallest(block: Block, count: int) -> Block:
    """A block of `count` weights in the form to hold it in: a long sequence's is multiplied out."""
    if isinstance(block, OuterProducts) and _smallest_size(block, count) < count:
        return block
    return materialise(block)


def _smallest_size(block: Block, count: int) -> int:
    """How many numbers one row of that form has."""
    if isinstance(block, Factored):
        return block.inputs.shape[1] + block.cotangents.shape[2]
    if not isinstance(block, OuterProducts):
        return count
    form = block.form
    positions = sum(term.use.positions for term in block.terms)
    return min(count, form.groups * positions * (form.inputs + form.outputs))
