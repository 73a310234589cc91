"""Storing rows, merging the ranks' rows, and their place in a file."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Self

import torch
from torch import Tensor

from ...jacobians.rows import Block, Dense, Factored, Rows
from ...subnet import TensorPart
from ...support.devices import CPU
from ...support.memory import require_memory
from ...support.ranks import Ranks
from ...support.saved import Saved
from ..base import Structure
from ..full import Full
from ..noise_groups import times_directions
from ..per_weight import PerWeight
from .covariance import GramCovariance
from .stored import StoredRows


class Gram(StoredRows):
    """The curvature as the rows that it is the square of."""

    name = "gram"

    def __init__(
        self, parts: Sequence[TensorPart], device: torch.device, may_switch: bool = False
    ) -> None:
        super().__init__(parts, device)
        self.may_switch = may_switch  # to `Full`, once there are more rows than weights

    @classmethod
    def require_room(cls, size: int, device: torch.device, examples: int, stored: int = 0) -> None:
        """For `stored` bytes of rows, and the Gramian with its factor, at one row an example."""
        what = f"An exact posterior over {size:,} weights and {examples:,} rows of data"
        cure = (
            'Even "gram" is too large: fit with structure="kron", whose size does not grow with '
            'the data, or "diag", fewer examples or a smaller subnet.'
        )
        require_memory(stored + 32 * examples**2, device, what, cure)

    def for_rows(self, count: float) -> Structure:
        return self._to_full(self.noise_groups) if self.may_switch and count > self.size else self

    def reserve(self, rows: Rows, count: int) -> None:
        stored = sum(_stored_bytes(block, len(rows) * part.count) for part, block in rows)
        stored = stored * count // len(rows)
        self.require_room(self.size, self.device, self.kept_rows + count, stored)

    def add(self, rows: Rows) -> None:
        self.add_by_noise_group(rows, ())

    def add_by_noise_group(self, rows: Rows, groups: Sequence[int]) -> None:
        self.segments.append(rows.materialised())
        self.labels.append(tuple(groups))

    def keep_noise_groups(self, count: int) -> None:
        self.noise_groups = count
        self.labels = [()] * len(self.segments)

    def finish(self) -> None:
        """Join segments of one form, so that products are few and large."""
        alike: defaultdict[tuple[tuple[int, ...], Hashable], list[Rows]] = defaultdict(list)
        for rows, labels in self.labelled():
            alike[labels, (rows.directions, *map(type, rows.blocks))].append(rows)
        self.labels = [labels for labels, _ in alike]
        self.segments = []  # lets go of the pieces
        self.segments += map(_joined, alike.values())

    def empty(self) -> Self:
        return type(self)(self.parts, self.device, self.may_switch)

    def copy(self) -> Self:
        twin = self.empty()
        twin.segments = list(self.segments)
        twin.labels = list(self.labels)
        twin.noise_groups = self.noise_groups
        return twin

    def merge(self, ranks: Ranks) -> None:
        count = sum(ranks.gather(self.kept_rows))
        ranks.together(lambda: self.require_room(self.size, self.device, count))
        by_rank = ranks.gather([rows.to(CPU) for rows in self.segments])
        self.segments = [rows.to(ranks.device) for segments in by_rank for rows in segments]
        self.labels = [labels for of_rank in ranks.gather(self.labels) for labels in of_rank]
        ranks.together(self.finish)

    def reweighted(self, gains: Tensor) -> Self:
        twin = self.copy()
        twin.segments = [
            times_directions(rows, gains[list(labels)].sqrt()) for rows, labels in self.labelled()
        ]
        return twin

    def dense(self) -> Tensor:
        return self._to_full(noise_groups=0).dense()

    def covariance(self, scale: float, prior: PerWeight) -> GramCovariance:
        return GramCovariance(self, scale, prior)

    def saved(self) -> Saved:
        tensors = {
            # Blocks may share memory, which safetensors refuses.
            f"rows.{segment}.{index}.{name}": tensor.to(CPU, copy=True)
            for segment, rows in enumerate(self.segments)
            for index, block in enumerate(rows.blocks)
            for name, tensor in vars(block).items()
        }
        sizes = [[rows.examples, rows.directions] for rows in self.segments]
        return Saved({"may_switch": self.may_switch, "segments": sizes}, tensors)

    def restore(self, saved: Saved, model_device: torch.device) -> None:
        self.may_switch = saved.header["may_switch"]
        count = len(saved.header["segments"])
        if not count or any(name.startswith(f"rows.{count}.") for name in saved.tensors):
            raise KeyError("segments")
        for segment, (examples, directions) in enumerate(saved.header["segments"]):
            blocks = [
                _saved_block(saved, f"rows.{segment}.{index}.", part, examples, directions)
                for index, part in enumerate(self.parts)
            ]
            self.add(Rows(self.parts, blocks, examples, directions, CPU).to(model_device))

    def saved_shares(self) -> Saved:
        return Saved({"segment_outputs": self.labels}, {})

    def restore_shares(self, saved: Saved, count: int, model_device: torch.device) -> None:
        self.noise_groups = count
        self.labels = list(map(tuple, saved.header["segment_outputs"]))
        for rows, labels in self.labelled():
            if len(labels) != rows.directions or not set(labels) <= set(range(count)):
                raise KeyError("segment_outputs")

    def _to_full(self, noise_groups: int) -> Full:
        full = Full(self.parts, self.device)
        full.keep_noise_groups(noise_groups)
        for rows, labels in self.labelled():
            if full.noise_groups:
                full.add_by_noise_group(rows, labels)
            else:
                full.add(rows)
        full.finish()
        return full


def _saved_block(
    saved: Saved, stem: str, part: TensorPart, examples: int, directions: int
) -> Block:
    if stem + "values" in saved.tensors:
        return Dense(saved.shaped(stem + "values", examples, directions, part.count))
    inputs = saved.shaped(stem + "inputs", examples, part.shape[-1])
    return Factored(inputs, saved.shaped(stem + "cotangents", examples, directions, part.shape[0]))


def _stored_bytes(block: Block, elements: int) -> int:
    """What a block of so many `elements` takes once it is materialised."""
    if isinstance(block, Factored):
        return block.inputs.nbytes + block.cotangents.nbytes
    return elements * (block.values.element_size() if isinstance(block, Dense) else 4)


def _joined(segments: list[Rows]) -> Rows:
    """Empties `segments`, so that each tensor's pieces are freed as soon as they are joined."""
    if len(segments) == 1:
        return segments[0]
    template = segments[0].with_blocks([])
    examples = sum(rows.examples for rows in segments)
    by_tensor = list(zip(*(rows.blocks for rows in segments), strict=True))
    segments.clear()
    blocks: list[Block] = []
    while by_tensor:
        pieces = by_tensor.pop(0)
        by_field = zip(*(vars(piece).values() for piece in pieces), strict=True)
        blocks.append(type(pieces[0])(*map(torch.cat, by_field)))
    return Rows(template.parts, blocks, examples, template.directions, template.device)
