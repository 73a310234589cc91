"""The outputs' joint Gaussian within each of many small sets of examples, and not between them.

An example's outputs are flattened, and the examples of a block follow each other.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..jacobians.planning.sizes import RowRequest
from ..jacobians.rows import Rows
from ..posterior.linearisation import Linearisation
from ..structures.base import Covariance
from ..support.forecast import pacing
from ..support.memory import require_memory

_MOST_EXAMPLES = 1024  # in a span of several blocks
_FEW_ROWS = 128  # as in an optimiser's step, where a second pass costs more than all their pairs


class Gaussian(NamedTuple):
    """In float64. The leading axes of its two tensors broadcast."""

    mean: Tensor  # (..., n)
    covariance: Tensor  # (..., n, n)


class JointBlocks(NamedTuple):
    """Each block's Gaussian, and its covariance with some examples that all blocks share."""

    blocks: Gaussian  # with one leading axis
    shared: Gaussian  # with none
    cross: Tensor  # (blocks, a block's outputs, the shared outputs)


def joint_blocks(
    covariance: Covariance, group: Linearisation, size: int, shared: int = 0
) -> JointBlocks:
    """The group's first `shared` examples, and the others in blocks of `size`.

    Each of the group's outputs must be a position of its own, as in regression.
    """
    outputs = math.prod(group.layout.shape)
    width = size * outputs
    examples = len(group.batch)
    what = f"The covariances of {(examples - shared) // size:,} sets of {width:,} outputs"
    needed = 32 * examples * outputs * (width + shared * outputs)
    require_memory(needed, covariance.device, what, "Ask for fewer points at once.")
    row_bytes = 2 * covariance.row_bytes + 32 * (width + shared * outputs)
    request = RowRequest(outputs, outputs, row_bytes, keeps_outer_products=not shared)
    if shared and examples * outputs <= _FEW_ROWS:
        return _cut_from_joint(covariance, group, request, width, shared * outputs)
    affordable = min(_MOST_EXAMPLES, group.session.chunk_examples(group.batch, request))
    step = max(1, affordable // size) * size

    none = torch.zeros(0, dtype=torch.float64, device=covariance.device)
    of_shared = Gaussian(none, none.view(0, 0))
    if shared:
        shared_mean, shared_rows = _mean_and_rows(group[:shared], request)
        of_shared = Gaussian(shared_mean, covariance.between(shared_rows))

    means = []
    blocks = []
    crosses = []
    with pacing(examples, "examples") as loop:
        for start in range(shared, examples, step):
            loop.at(start, step)
            mean, rows = _mean_and_rows(group[start : start + step], request)
            means.append(mean.view(-1, width))
            blocks.append(_blocks(covariance, rows, width))
            cross = covariance.between(rows, shared_rows) if shared else none.view(len(mean), 0)
            crosses.append(cross.unflatten(0, (-1, width)))
            del rows  # before the next span's are made
    return JointBlocks(Gaussian(torch.cat(means), torch.cat(blocks)), of_shared, torch.cat(crosses))


def _cut_from_joint(
    covariance: Covariance, group: Linearisation, request: RowRequest, width: int, shared: int
) -> JointBlocks:
    """`joint_blocks` from one pass over all the examples. `width` and `shared` count outputs."""
    mean, rows = _mean_and_rows(group, request)
    joint = covariance.between(rows)
    blocks = Gaussian(mean[shared:].view(-1, width), _on_diagonal(joint[shared:, shared:], width))
    cross = joint[shared:, :shared].unflatten(0, (-1, width))
    return JointBlocks(blocks, Gaussian(mean[:shared], joint[:shared, :shared]), cross)


def _mean_and_rows(span: Linearisation, request: RowRequest) -> tuple[Tensor, list[Rows]]:
    """The flat outputs, and their rows of the Jacobian in a segment for each chunk."""
    means = []
    rows = []
    for chunk in span.chunks(request, span.each_output):
        means.append(chunk.f.flatten())
        rows.append(chunk.first.for_keeping())  # the request allows no other piece
        del chunk
    return torch.cat(means), rows


def _blocks(covariance: Covariance, rows: list[Rows], width: int) -> Tensor:
    """(blocks, width, width). The rows come in several segments only where chunks are small."""
    if len(rows) == 1 and len(rows[0]) > width:
        return covariance.diagonal_blocks(rows[0], width)
    return _on_diagonal(covariance.between(rows), width)


def _on_diagonal(joint: Tensor, width: int) -> Tensor:
    count = len(joint) // width
    return joint.reshape(count, width, count, width).diagonal(dim1=0, dim2=2).movedim(2, 0)
