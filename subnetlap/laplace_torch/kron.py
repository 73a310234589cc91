"""Kronecker factors as laplace-torch's `Kron` holds them: one entry for each trainable tensor.

Its conventions differ from those of `structure="kron"`. A bias is a block of its own, and a
position counts if it lines up with a target that is not ignored.
"""

from collections.abc import Sequence

import torch
from laplace.utils import Kron
from torch import Tensor

from ..errors import UnsupportedModelError
from ..jacobians.outer import MatrixForm, OuterProducts
from ..jacobians.rows import Rows
from ..structures.kron.factors import WholeFactor
from ..structures.kron.layer import vectors_of
from ..subnet import TensorPart
from ..support.devices import to_float64


class KronSums:
    """Sums one batch's factors. `observed` (examples, positions) marks the targets that count."""

    def __init__(self, parts: Sequence[TensorPart], device: torch.device, observed: Tensor) -> None:
        self.parts = parts
        self.device = device
        self.observed = observed
        self.forms: dict[int, MatrixForm] = {}
        self.owners: dict[int, int] = {}  # by a bias's position, its weight's
        self.positions = dict.fromkeys((part.position for part in parts), 0)
        # For a weight, the factors of its first axis and of the others; for a vector, its block.
        self.factors = {
            part.position: [WholeFactor(1, order, order, device) for order in _orders(part)]
            for part in parts
        }

    def add(self, rows: Rows, place: slice, count_inputs: bool) -> None:
        """Add the rows of the examples at `place`. Their inputs count for one piece only."""
        for part, block in rows:
            if isinstance(block, OuterProducts) and block.bias is not None:
                self.owners[block.bias] = part.position
        for part, block in rows:
            if part.position in rows.unreached or part.position in self.owners:
                continue
            if len(part.shape) == 1:
                self.factors[part.position][0].add(to_float64(block.dense())[None])
            elif isinstance(block, OuterProducts) and _fits_contract(block):
                self._add_layer(part, block, self.observed[place], count_inputs)
            else:
                raise UnsupportedModelError(
                    f"laplace-torch's two factors cannot describe {part.name}, which is grouped, "
                    "transposed, tied, or no layer's weight. Freeze it, or use "
                    'subnetlap.fit(..., structure="kron").'
                )

    def result(self, examples: int, like: Tensor) -> Kron:
        """The factors. Those of inputs are means, times the batch's targets over all `examples`."""
        share = int(self.observed.sum()) / examples
        entries = []
        for part in self.parts:
            owner = self.owners.get(part.position, part.position)
            matrices = [_symmetric(factor.values[0]) for factor in self.factors[owner]]
            form = self.forms.get(owner)
            if form is not None and owner != part.position:
                matrices = [matrices[form.inputs_first]]
            elif form is not None:
                numbers = torch.arange(part.size, device=self.device)
                order = form.to_matrices(numbers)[0, 0].argsort()  # ours run over channels fastest
                inputs = matrices[not form.inputs_first][order][:, order]
                matrices[not form.inputs_first] = inputs * share / max(1, self.positions[owner])
            entries.append([matrix.to(like.dtype).to(like.device) for matrix in matrices])
        return Kron(entries)

    def _add_layer(
        self, part: TensorPart, products: OuterProducts, observed: Tensor, count_inputs: bool
    ) -> None:
        form = self.forms[part.position] = products.form
        of_cotangents = self.factors[part.position][form.inputs_first]
        of_inputs = self.factors[part.position][not form.inputs_first]
        for examples in products.slices():
            for operands in products.operands(examples, form, with_bias=False):
                of_cotangents.add(vectors_of(operands.left, counted=True))
                if count_inputs:
                    counted = observed[examples]
                    positions = operands.left.shape[3]
                    if counted.shape[1] != positions:
                        counted = counted.any(dim=1, keepdim=True).expand(-1, positions)
                    mask = True if counted.all() else counted.to(operands.right.device)
                    inputs = vectors_of(operands.right, mask)
                    of_inputs.add(inputs)
                    self.positions[part.position] += inputs.shape[1] * inputs.shape[2]


def _orders(part: TensorPart) -> tuple[int, ...]:
    return (part.size,) if len(part.shape) < 2 else (part.shape[0], part.size // part.shape[0])


def _fits_contract(products: OuterProducts) -> bool:
    form = products.form
    plain = form.groups == 1 and (len(form.shape) == 2 or not form.inputs_first)
    return plain and all(term.use.form == form for term in products.terms)


def _symmetric(lower: Tensor) -> Tensor:
    return lower.tril() + lower.tril(-1).T
