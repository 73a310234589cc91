"""One block of the curvature, G = left ⊗ right, and its sums.

A tied weight may also be used transposed, with the inputs on the left. Such a use is `swapped`.

Its two products become one with the same trace, each side averaged by it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...jacobians.outer import MatrixForm, Operands, OuterProducts
from ...jacobians.rows import Rows
from ...subnet import TensorPart
from ...support.devices import to_float64
from ..noise_groups import DirectionIndex, directions_by_group
from .basis import Basis
from .factors import FACTORS, Factor
from .sizes import FactorSize, block_size, side_sizes

NARROW = 128  # up to this order, a flat layer's cotangents are multiplied in float64 too
_CHUNKS_FOR_EACH_LOOK = 32  # at the scale of a layer's inputs, where that waits for a device


@dataclass(frozen=True)
class LayerShape:
    """All that is known of a layer before its first sum."""

    positions: tuple[int, ...]  # of its tensors in the model: a weight and any bias, or any others
    form: MatrixForm | None  # None for weights with no Kronecker form, whose left factor is 1
    left: FactorSize
    right: FactorSize

    @classmethod
    def of_products(
        cls, weight: int, products: OuterProducts, bias: int | None, largest_whole: int
    ) -> "LayerShape":
        """The shape for a whole weight, and any bias, whose rows came as two sides."""
        positions = (weight,) if bias is None else (weight, bias)
        inputs = products.form.inputs + (bias is not None)
        left, right = side_sizes(products.form.outputs, inputs, largest_whole)
        if all(term.use.is_lookup for term in products.terms):
            right = FactorSize("diagonal", inputs, 1)
        return cls(positions, products.form, left, right)

    @classmethod
    def of_others(cls, parts: Sequence[TensorPart], largest_whole: int) -> "LayerShape":
        """The shape of one exact or diagonal block, for weights with no Kronecker form."""
        positions = tuple(part.position for part in parts)
        right = block_size(sum(part.count for part in parts), largest_whole)
        return cls(positions, form=None, left=FactorSize("whole", 1, 1), right=right)

    @property
    def groups(self) -> int:
        """How many independent pairs of factors it has, as in a grouped convolution."""
        return 1 if self.form is None else self.form.groups


@dataclass(eq=False)
class Sums:
    """G ≈ left ⊗ right / count, over the uses that have the inputs on the same side."""

    left: Factor
    right: Factor
    count: Tensor  # of the input vectors
    of_cotangents: Factor  # the one of the two that a noise changes
    shares: list[Factor] = field(default_factory=list)  # of that one, if they are kept

    @property
    def tensors(self) -> list[Tensor]:
        """All that a copy or a merge has to take."""
        return [self.left.values, self.right.values, self.count, *(s.values for s in self.shares)]

    def keep_noise_groups(self, count: int) -> None:
        """Start `count` empty shares in place of any others."""
        self.finish()
        whole = self.of_cotangents
        self.shares = [whole.with_values(torch.zeros_like(whole.values)) for _ in range(count)]

    def targets(self, groups: Sequence[int]) -> list[tuple[Factor, DirectionIndex]]:
        """Which factor sums which directions' cotangents, given the noise group of each."""
        if not self.shares:
            return [(self.of_cotangents, slice(None))]
        return [(self.shares[group], index) for group, index in directions_by_group(groups).items()]

    def finish(self) -> None:
        """Make the cotangents' factor the sum of its shares, if it has any."""
        if self.shares:
            self.of_cotangents.values.zero_()
        for share in self.shares:
            self.of_cotangents.values += share.values


class Layer:
    """The sums of one block, and the way between its tensors' entries and its matrices."""

    def __init__(self, shape: LayerShape, parts: list[TensorPart], device: torch.device) -> None:
        self.shape = shape
        self.parts = parts
        self.device = device
        self.size = sum(part.count for part in parts)
        self.has_bias = shape.form is not None and len(parts) == 2
        self.noise_groups = 0
        self.sums: dict[bool, Sums] = {}  # by whether the use is swapped
        self.sums_for(swapped=False)
        self._bases: tuple[Basis, Basis] | None = None
        self._chunks_seen = 0
        self._was_badly_scaled = False  # at any look on a device

    def sums_for(self, swapped: bool) -> Sums:
        """The sums of one kind of use, which are made when they are first asked for."""
        if swapped not in self.sums:
            left, right = (
                FACTORS[size.kind](self.shape.groups, size.order, size.columns, self.device)
                for size in (self.shape.left, self.shape.right)
            )
            of_cotangents = right if swapped or self.shape.form is None else left
            self.sums[swapped] = Sums(left, right, left.values.new_zeros(()), of_cotangents)
            self.sums[swapped].keep_noise_groups(self.noise_groups)
        return self.sums[swapped]

    # The layer's rows

    def is_reached_by(self, rows: Rows) -> bool:
        """Whether these rows' outputs depend on the layer."""
        return not rows.unreached.issuperset(self.shape.positions)

    def products_in(self, rows: Rows) -> OuterProducts | None:
        """The layer's rows as two sides, if they came so, and with the fit's form and bias."""
        form = self.shape.form
        weight, *bias = self.shape.positions
        products = rows.by_position[weight]
        if form is None or not isinstance(products, OuterProducts):
            return None
        if bias and products.bias != bias[0] and bias[0] not in rows.unreached:
            return None
        for term in products.terms:
            if term.use.form != form and len(form.shape) > 2:
                return None
            if term.use.is_lookup and term.use.form == form and bias:
                return None
        return products

    def sides(self, products: OuterProducts, examples: slice) -> Iterator[Operands]:
        """The sides of each use in `products_in`, for some of the examples."""
        assert self.shape.form is not None
        return products.operands(examples, self.shape.form, self.has_bias)

    def matrices_in(self, rows: Rows) -> Tensor:
        """The layer's rows multiplied out, (examples, K, groups, left order, right order)."""
        return self.matrices([rows.by_position[p].dense() for p in self.shape.positions])

    def matrices(self, values: Sequence[Tensor]) -> Tensor:
        """Fold (..., count) for each tensor to (..., groups, left order, right order)."""
        form = self.shape.form
        if form is None:
            return torch.cat(list(values), dim=-1)[..., None, None, :]
        weight = form.to_matrices(values[0])
        if not self.has_bias:
            return weight
        return torch.cat([weight, values[1].unflatten(-1, (form.groups, -1, 1)).to(weight)], dim=-1)

    def unfolded(self, matrices: Tensor) -> Sequence[Tensor]:
        """The reverse of `matrices`."""
        form = self.shape.form
        if form is None:
            return matrices[..., 0, 0, :].split([part.count for part in self.parts], dim=-1)
        if not self.has_bias:
            return [form.to_flat(matrices)]
        return [form.to_flat(matrices[..., :-1]), matrices[..., -1].flatten(-2)]

    def by_tensor(self, columns: Tensor) -> list[Tensor]:
        """Add up (groups, right order) within each of the layer's tensors."""
        if self.shape.form is None:
            return [each.sum() for each in columns.split([p.count for p in self.parts], dim=1)]
        return [columns[:, :-1].sum(), columns[:, -1].sum()] if self.has_bias else [columns.sum()]

    # Summing

    def keep_noise_groups(self, count: int) -> None:
        """Keep so many shares of the cotangents' factor."""
        self.noise_groups = count
        for sums in self.sums.values():
            sums.keep_noise_groups(count)

    def add(self, rows: Rows, groups: Sequence[int]) -> None:
        """Add the layer's rows. `groups` has each direction's noise group, if shares are kept."""
        self._bases = None
        products = self.products_in(rows)
        if self.shape.form is None:
            self._add_block(self.matrices_in(rows), groups)
        elif products is None:
            self._add_multiplied_out(to_float64(self.matrices_in(rows)), groups)
        else:
            reads_inputs = any(term.counted is not False for term in products.terms)
            for examples in products.slices() if reads_inputs else [slice(None)]:
                for sides in self.sides(products, examples):
                    self._add_sides(sides, groups)

    def _add_block(self, matrices: Tensor, groups: Sequence[int]) -> None:
        sums = self.sums[False]
        for factor, directions in sums.targets(groups):
            vectors = matrices[:, directions].reshape(1, 1, -1, self.size)
            factor.add(to_float64(vectors) if self.shape.right.kind == "whole" else vectors)
        sums.left.values += 1
        sums.count += 1

    def _add_multiplied_out(self, matrices: Tensor, groups: Sequence[int]) -> None:
        """For a layer that has left the layer-wise engine. G's trace grows by exactly the rows'.

        Each example counts as one position, with an input of the mean length so far.
        """
        sums = self.sums[False]
        length = sums.right.diagonal().sum(dim=1) / sums.count.clamp(min=1)
        length = torch.where(length > 0, length, 1.0).sqrt()[:, None, None]
        for factor, directions in sums.targets(groups):
            factor.add((matrices[:, directions] / length).flatten(0, 1).transpose(0, 1).mT)
        sizes = matrices.square().sum(dim=(1, 3, 4), keepdim=True).sqrt()
        inputs = (matrices * length / sizes.clamp(min=1e-300)).flatten(0, 1).transpose(0, 1)
        sums.right.add(inputs)
        sums.count += (sizes > 0).flatten(1).any(dim=1).sum()

    def _add_sides(self, sides: Operands, groups: Sequence[int]) -> None:
        sums = self.sums_for(sides.swapped)
        is_flat = sides.cotangents.shape[3] == 1
        for factor, directions in sums.targets(groups):
            cotangents = sides.cotangents[directions]
            # float32 would cost a weak prior its digits, and at one position float64 costs little.
            if is_flat and cotangents.shape[4] <= NARROW:
                cotangents = to_float64(cotangents)
            factor.add(vectors_of(cotangents, sides.counted))
        if sides.counted is False:
            return
        inputs = vectors_of(sides.inputs, sides.counted)
        if inputs.is_floating_point() and (is_flat or self._needs_float64(inputs)):
            inputs = to_float64(inputs)
        of_inputs = sums.left if sides.swapped else sums.right
        of_inputs.add(inputs)
        sums.count += inputs.shape[1] * inputs.shape[2]

    def _needs_float64(self, inputs: Tensor) -> bool:
        """Whether these inputs (groups, sets, vectors, order) are too badly scaled for float32."""
        if inputs.is_cpu:
            return _is_badly_scaled(inputs)
        if not self._was_badly_scaled and self._chunks_seen % _CHUNKS_FOR_EACH_LOOK == 0:
            self._was_badly_scaled = _is_badly_scaled(inputs)
        self._chunks_seen += 1
        return self._was_badly_scaled

    # Reading

    def factors(self) -> tuple[Factor, Factor]:
        """The two factors of G. A tied weight's two products become one of the same trace."""
        plain = self.sums[False]
        if len(self.sums) == 1:
            mean = plain.right.values / plain.count.clamp(min=1)
            return plain.left, plain.right.with_values(mean)
        left = right = trace = plain.count.new_zeros(())
        for sums in self.sums.values():
            count = sums.count.clamp(min=1)
            left_trace = sums.left.diagonal().sum()
            right_trace = sums.right.diagonal().sum()
            left = left + sums.left.values * (right_trace / count)
            right = right + sums.right.values * (left_trace / count)
            trace = trace + left_trace * right_trace / count
        right = right / trace.clamp(min=1e-300)
        return plain.left.with_values(left), plain.right.with_values(right)

    def bases(self, deviations: Tensor | None) -> tuple[Basis, Basis]:
        """Both factors' eigenbases, the right one's under `deviations`. The latest are kept."""
        if self._bases is None or not _same(self._bases[1].deviations, deviations):
            left, right = self.factors()
            count = torch.stack([sums.count for sums in self.sums.values()]).sum()
            left_basis = self._bases[0] if self._bases else left.basis(count)
            self._bases = (left_basis, right.basis(count, deviations))
        return self._bases

    def traces(self) -> list[Tensor]:
        """The sum of G's diagonal within each of the layer's tensors."""
        left, right = self.factors()
        return self.by_tensor(left.diagonal().sum(dim=1, keepdim=True) * right.diagonal())

    def dense(self) -> Tensor:
        """The block, with the tensors' entries in their own order, one tensor after the other."""
        left, right = (basis.matrix().contiguous() for basis in self.bases(deviations=None))
        block = torch.block_diag(*map(torch.kron, left, right))
        numbers = torch.arange(len(block), device=self.device).view(*left.shape[:2], -1)
        order = torch.cat(list(self.unfolded(numbers)))
        return block[order][:, order]

    def describe(self) -> str:
        """The block's form, for a printed posterior."""
        if self.shape.form is None:
            kind = "exact" if self.shape.right.kind == "whole" else "diagonal"
            return f"{kind} block of {self.shape.right.order:,}"
        sums = self.sums[False]
        in_groups = f" in each of {self.shape.groups:,} groups" if self.shape.groups > 1 else ""
        return f"Kronecker {sums.left.describe()} × {sums.right.describe()}{in_groups}"


def vectors_of(side: Tensor, counted: Tensor | bool) -> Tensor:
    """Regroup (K, examples, groups, T, ...) as (groups, sets, vectors, ...), without padding."""
    by_group = side.movedim(2, 0)
    if isinstance(counted, Tensor):
        return by_group[:, :, counted.to(side.device)]
    return by_group.transpose(1, 2).flatten(1, 2)


def _is_badly_scaled(vectors: Tensor) -> bool:
    """Whether float32 would lose their variance beside their size, as with raw pixels or dates."""
    sets, per_set = vectors.shape[1:3]
    sample = vectors[:, :: 1 + sets // 4, :: 1 + per_set // 32].flatten(1, 2)
    squares = sample.square().mean(dim=1)
    variance = (squares - sample.mean(dim=1).square()).sum()
    return bool(squares.numel() and (squares.max() > 1e3) | (squares.sum() > 100 * variance))


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.allclose(first, second, rtol=1e-14, atol=0)
