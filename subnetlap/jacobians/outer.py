"""A whole layer's rows as a sum of outer products, Σₜ δₜ ⊗ aₜ, that is not multiplied out.

The sum runs over the layer's T positions, with its cotangents δ and its inputs a. A weight that is
used several times has a `Term` of that sum for each use. Kronecker factors are made from these.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import cpu
from ..cpu.pages import mostly_zeros
from ..support.devices import convert_like

# Of unfolded inputs at once. A CPU's stay in its cache.
_CPU_ELEMENTS = 2**20
_MOST_ELEMENTS = 2**24


@dataclass(frozen=True)
class MatrixForm:
    """A weight seen as matrices (groups, outputs, inputs). Inputs run over channels fastest."""

    shape: tuple[int, ...]
    inputs_first: bool = False  # stored as (inputs, outputs, ...), as in `x @ W` and embeddings
    groups: int = 1

    @property
    def outputs(self) -> int:
        """The height of one group's matrix."""
        return self.shape[1] if self.inputs_first else self.shape[0] // self.groups

    @property
    def inputs(self) -> int:
        """The width of one group's matrix."""
        return torch.Size(self.shape).numel() // self.groups // self.outputs

    def to_matrices(self, flat: Tensor) -> Tensor:
        """Rearrange (..., size), in the weight's order, as (..., groups, outputs, inputs)."""
        stored = flat.unflatten(-1, (self.groups, self.shape[0] // self.groups, self.shape[1], -1))
        return stored.movedim(-3 if self.inputs_first else -2, -1).flatten(-2)

    def to_flat(self, matrices: Tensor) -> Tensor:
        """Rearrange (..., groups, outputs, inputs) as (..., size), in the weight's order."""
        channels = self.shape[0] // self.groups if self.inputs_first else self.shape[1]
        split = matrices.unflatten(-1, (-1, channels))
        return split.movedim(-1, -3 if self.inputs_first else -2).flatten(-4)


@dataclass(frozen=True, eq=False)
class LayerUse:
    """One call of a layer, as a product at each of T positions."""

    form: MatrixForm
    positions: int
    # For some examples, (examples, groups, T, inputs), and with a value to append for the bias one
    # entry more. An embedding gives its tokens (examples, 1, T), which stand for one-hot inputs.
    inputs: Callable[[slice, float | None], Tensor]
    # Cotangents (K, *the call's output's shape) -> (K, examples, groups, T, outputs).
    by_position: Callable[[Tensor], Tensor]
    is_lookup: bool = False
    unit_axis: int = -1  # of the call's output


@dataclass(frozen=True, eq=False)
class Term:
    """One use's share of a layer's rows."""

    use: LayerUse
    cotangents: Tensor  # (K, examples, groups, T, outputs)
    has_bias: bool = False
    # The positions that are no padding, (examples, T), or all or none. Where an example's
    # directions come in several pieces, only the first counts any.
    counted: Tensor | bool = False

    def to(self, device: torch.device) -> "Term":
        """The same term on another device."""
        use = replace(self.use, inputs=lambda *which: self.use.inputs(*which).to(device))
        counted = self.counted.to(device) if isinstance(self.counted, Tensor) else self.counted
        return replace(self, use=use, cotangents=self.cotangents.to(device), counted=counted)

    def rows(self, examples: slice) -> Tensor:
        """The term multiplied out for some examples, (examples, K, size)."""
        deltas = self.cotangents[:, examples].transpose(0, 1)
        inputs = self.use.inputs(examples, None).unsqueeze(1)
        if not self.use.is_lookup:
            return self.use.form.to_flat(deltas.mT @ inputs.to(deltas.dtype))
        table = mostly_zeros((*deltas.shape[:3], *self.use.form.shape), deltas.dtype, deltas.device)
        return table.scatter_add_(3, inputs.unsqueeze(4).expand_as(deltas), deltas).flatten(2)

    def summed(self) -> "Term":
        """The sum over the examples, as one example with all their positions."""

        def inputs(_: slice, bias: float | None) -> Tensor:
            return self.use.inputs(slice(None), bias).transpose(0, 1).flatten(1, 2)[None]

        cotangents = self.cotangents.transpose(1, 2).flatten(2, 3)[:, None]
        use = replace(self.use, positions=cotangents.shape[3], inputs=inputs)
        return Term(use, cotangents, self.has_bias)


@dataclass(frozen=True, eq=False)
class Operands:
    """The two operands of one term, for some examples. Its rows are Σₜ left ⊗ right.

    One is the cotangents, (K, examples, groups, T, n), and the other the inputs, with 1 for K.
    Tokens have no last axis.
    """

    cotangents: Tensor
    read_inputs: Callable[[], Tensor]  # a convolution's are costly, and not always needed
    swapped: bool  # the inputs are on the left: a tied weight's other use
    counted: Tensor | bool  # as in `Term`

    @cached_property
    def inputs(self) -> Tensor:
        """The layer's inputs, (1, examples, groups, T, n)."""
        return self.read_inputs()[None]

    @property
    def left(self) -> Tensor:
        """The operand that runs over the matrix's outputs."""
        return self.inputs if self.swapped else self.cotangents

    @property
    def right(self) -> Tensor:
        """The operand that runs over the matrix's inputs, and any bias."""
        return self.cotangents if self.swapped else self.inputs


@dataclass(frozen=True, eq=False)
class OuterProducts:
    """The rows of a wholly selected weight, and of a bias that is used with it alone."""

    terms: Sequence[Term]
    bias: int | None = None  # its position in the model's parameters

    @property
    def form(self) -> MatrixForm:
        """How the weight is seen as matrices."""
        return leading_form([term.use for term in self.terms])

    @property
    def is_flat(self) -> bool:
        """Whether each row is a single outer product."""
        return len(self.terms) == 1 and self.terms[0].use.positions == 1

    def slices(self, most: int = 2**31, multiple: int = 1) -> Iterator[slice]:
        """Ranges of at most `most` examples, whose operands are small enough to be made at once.

        Above all, their lengths are a `multiple`.
        """
        cotangents = self.terms[0].cotangents
        form = self.form
        positions = sum(term.use.positions for term in self.terms)
        inputs = positions if all(term.use.is_lookup for term in self.terms) else form.inputs
        per_example = form.groups * positions * max(inputs, len(cotangents) * form.outputs // 4)
        elements = _CPU_ELEMENTS if cpu.tuning_applies(cotangents.device) else _MOST_ELEMENTS
        step = max(1, min(most, elements // per_example) // multiple) * multiple
        return (slice(start, start + step) for start in range(0, cotangents.shape[1], step))

    def operands(self, examples: slice, form: MatrixForm, with_bias: bool) -> Iterator[Operands]:
        """Each term's operands for some examples, with `left` over the outputs of `form`."""
        for term in self.terms:
            cotangents = term.cotangents[:, examples]
            counted = term.counted[examples] if isinstance(term.counted, Tensor) else term.counted
            swapped = term.use.form != form
            if swapped and with_bias:
                cotangents = F.pad(cotangents, (0, 1))
            bias = float(term.has_bias) if with_bias and not swapped else None
            yield Operands(cotangents, partial(term.use.inputs, examples, bias), swapped, counted)

    def dense(self) -> Tensor:
        """The weight's rows multiplied out, (examples, K, size)."""
        pieces = []
        for examples in self.slices():
            rows = [term.rows(examples) for term in self.terms]
            pieces.append(sum(rows[1:], rows[0]))
        return joined(pieces)

    def summed(self) -> "OuterProducts":
        """The sum over the examples, as one example with all their positions."""
        return replace(self, terms=[term.summed() for term in self.terms])

    def to(self, device: torch.device) -> "OuterProducts":
        """The same rows on another device."""
        return replace(self, terms=[term.to(device) for term in self.terms])

    def scaled(self, factors: Tensor) -> "OuterProducts":
        """Each example's rows times its entry of `factors` (examples,)."""
        factors = convert_like(factors, self.terms[0].cotangents)[:, None, None, None]
        terms = [replace(term, cotangents=term.cotangents * factors) for term in self.terms]
        return replace(self, terms=terms)


def leading_form(uses: Sequence[LayerUse]) -> MatrixForm:
    """The form to see a weight in: if it is used both ways round, a Linear's and not a lookup's."""
    return min(uses, key=lambda use: (use.form.inputs_first, use.is_lookup)).form


def joined(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate the pieces, without copying one that is alone."""
    return torch.cat(list(pieces), dim) if len(pieces) > 1 else pieces[0]
