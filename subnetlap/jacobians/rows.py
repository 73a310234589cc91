"""Rows (batch, K, S), held tensor by tensor in whichever form is smallest.

A block is the columns of one selected tensor. Each form of it has `dense`, which gives (batch, K,
count), and `scaled`, which multiplies each example's rows by its entry of factors (batch,).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..subnet import TensorPart, assemble
from ..support.devices import convert_like, float64_device, send, to_float64
from .outer import OuterProducts


@dataclass(frozen=True, eq=False)
class Dense:
    """A block that is written out."""

    values: Tensor  # (batch, K, count)

    def dense(self) -> Tensor:
        """The block's entries, (batch, K, count)."""
        return self.values

    def scaled(self, factors: Tensor) -> "Dense":
        """Each example's rows times its factor."""
        return Dense(self.values * convert_like(factors, self.values)[:, None, None])


@dataclass(frozen=True, eq=False)
class Factored:
    """The block δ ⊗ a of a wholly selected Linear weight on flat inputs."""

    inputs: Tensor  # a: (batch, in)
    cotangents: Tensor  # δ: (batch, K, out)

    def dense(self) -> Tensor:
        """The block multiplied out, (batch, K, out × in)."""
        return (self.cotangents.unsqueeze(3) * self.inputs[:, None, None]).flatten(2)

    def scaled(self, factors: Tensor) -> "Factored":
        """Each example's rows times its factor."""
        return Factored(self.inputs * convert_like(factors, self.inputs)[:, None], self.cotangents)

    def double(self) -> "Factored":
        """The block in float64, which is exact for the product of two float32 numbers."""
        return Factored(to_float64(self.inputs), to_float64(self.cotangents))


@dataclass(frozen=True, eq=False)
class Deferred:
    """A block larger than the cotangents it comes from, so made only when asked and not kept."""

    dense: Callable[[], Tensor]

    def scaled(self, factors: Tensor) -> "Deferred":
        """Each example's rows times its factor."""
        return Deferred(lambda: Dense(self.dense()).scaled(factors).values)


Block = Dense | Factored | Deferred | OuterProducts


@dataclass(frozen=True, eq=False)
class Rows:
    """R = VᵀJ for some examples, with K directions each. Iterating gives (part, block)."""

    parts: Sequence[TensorPart]
    blocks: Sequence[Block]
    examples: int
    directions: int
    device: torch.device
    unreached: frozenset[int] = frozenset()  # positions of the tensors whose blocks are just zeros

    def __len__(self) -> int:
        return self.examples * self.directions

    def __iter__(self) -> Iterator[tuple[TensorPart, Block]]:
        return zip(self.parts, self.blocks, strict=True)

    @cached_property
    def by_position(self) -> dict[int, Block]:
        """The blocks, by their tensors' positions in the model's parameters."""
        return {part.position: block for part, block in self}

    def with_blocks(self, blocks: Sequence[Block]) -> "Rows":
        """Rows for the same parts and examples, made of other blocks."""
        return replace(self, blocks=blocks)

    def of_tensors(self, *indices: int) -> "Rows":
        """Only the columns of some of the parts."""
        parts = [self.parts[index] for index in indices]
        return replace(self, parts=parts, blocks=[self.blocks[index] for index in indices])

    def scaled(self, factors: Tensor) -> "Rows":
        """Each example's rows times its entry of `factors` (batch,)."""
        return self.with_blocks([block.scaled(factors) for block in self.blocks])

    def materialised(self) -> "Rows":
        """The same rows in dense and factored blocks, which are worth keeping or reading twice."""
        return self.with_blocks([materialise(block) for block in self.blocks])

    def for_keeping(self) -> "Rows":
        """The same rows with no deferred blocks. Whole layers stay as outer products."""
        blocks = [b if isinstance(b, OuterProducts) else materialise(b) for b in self.blocks]
        return self.with_blocks(blocks)

    def select(self, examples: slice | Tensor) -> "Rows":
        """The rows of some of the examples."""
        count = len(range(self.examples)[examples] if isinstance(examples, slice) else examples)
        blocks = [_map(block, lambda tensor: tensor[examples]) for block in self.blocks]
        return Rows(self.parts, blocks, count, self.directions, self.device, self.unreached)

    def to(self, device: torch.device) -> "Rows":
        """The same rows on another device, in dense and factored blocks."""
        blocks = [_map(block, lambda tensor: send(tensor, device)) for block in self.blocks]
        parts = [part.to(device) for part in self.parts]
        return Rows(parts, blocks, self.examples, self.directions, device)

    def matrix(self) -> Tensor:
        """The rows written out, (batch, K, S), in the blocks' own precision."""
        return assemble(self.parts, [block.dense().to(self.device) for block in self.blocks])

    def matrix64(self, by_column: bool = False) -> Tensor:
        """The rows written out, (batch, K, S), in float64.

        `by_column` puts the S axis outermost in memory, which suits RᵀR.
        """
        shape = (self.examples, self.directions, sum(part.count for part in self.parts))
        device = float64_device(self.device)
        order = (2, 0, 1) if by_column else (0, 1, 2)
        matrix = torch.empty_permuted(shape, order, dtype=torch.float64, device=device)
        for part, block in self:
            values = (block.double() if isinstance(block, Factored) else block).dense().to(device)
            if isinstance(part.columns, Tensor):  # only a copy into a slice converts by itself
                values = values.double()
            matrix[..., part.columns] = values
        return matrix

    def write(self, out: Tensor) -> None:
        """Fill `out` (batch, K, S), with no copy of a large factored block in between."""
        for part, block in self:
            direct = isinstance(part.columns, slice) and not torch.is_grad_enabled()
            if isinstance(block, Factored) and direct and block.inputs.device == out.device:
                target = out[..., part.columns].unflatten(2, part.shape)
                torch.mul(block.cotangents.unsqueeze(3), block.inputs[:, None, None], out=target)
            else:
                out[..., part.columns] = convert_like(block.dense(), out)


def materialise(block: Block) -> Dense | Factored:
    """The block as a factored one if it can be that, and else as a dense one."""
    if isinstance(block, OuterProducts) and block.is_flat:
        (term,) = block.terms
        if len(term.use.form.shape) == 2 and not term.use.form.inputs_first:
            inputs = term.use.inputs(slice(None), None)
            return Factored(inputs[:, 0, 0], term.cotangents[:, :, 0, 0].transpose(0, 1))
    return block if isinstance(block, Dense | Factored) else Dense(block.dense())


def moved(block: Block, device: torch.device) -> Block:
    """The block in the same form, on another device."""
    if isinstance(block, Deferred):
        return Deferred(lambda: block.dense().to(device))
    if isinstance(block, OuterProducts):
        return block.to(device)
    return _map(block, lambda tensor: tensor.to(device))


def _map(block: Block, function: Callable[[Tensor], Tensor]) -> Block:
    if isinstance(block, Factored):
        return Factored(function(block.inputs), function(block.cotangents))
    return Dense(function(block.dense()))
