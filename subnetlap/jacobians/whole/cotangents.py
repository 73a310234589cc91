"""Examples' cotangents within their own receptive fields, and the blocks that the rules make."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...support.devices import send
from ..directions import Directions
from ..engines.padding import observed
from ..engines.uses import Use, blocks_of
from ..rows import Block, Dense
from .fields import sharing_passes
from .recording import WholeRecording


class FieldCotangents:
    """The examples at `rows` of the outputs, pulled back along `directions`. Making one does it."""

    def __init__(
        self,
        recording: WholeRecording,
        rows: Tensor,
        fields: Sequence[np.ndarray],
        directions: Directions,
    ) -> None:
        self._recording = recording
        self._is_first_piece = not directions.start
        # For each call, the fields' rows are stored one example after the other. These are each
        # example's count and first place, and each place's row of the call and example.
        self._counts = np.stack([recording.row_counts(field) for field in fields], axis=1)
        self._firsts = self._counts.cumsum(axis=1) - self._counts
        numbers = np.concatenate(fields)
        owners = np.repeat(np.arange(len(fields)), list(map(len, fields)))
        calls = np.searchsorted(recording.starts, numbers, side="right") - 1
        starts = recording.starts[:-1]
        self._sources = [numbers[calls == call] - start for call, start in enumerate(starts)]
        self._owners = [owners[calls == call] for call in range(len(starts))]

        # One more row, of zeros, pads the examples that have fewer than others.
        self._cotangents = [
            call.slot.new_zeros(len(directions), len(sources) + 1, *call.slot.shape[1:])
            for call, sources in zip(recording.calls, self._sources, strict=True)
        ]
        self._gradients = {
            position: slot.new_zeros(len(rows), len(directions), len(slot))
            for position, slot in recording.plain.items()
        }
        if recording.plain:  # a weight's gradient is a sum over all who share the pass
            passes = observed(directions).flatten(1).any(dim=1).nonzero().tolist()
        else:
            passes = sharing_passes(fields, recording.starts[-1])
        for examples in passes:
            self._pull_back(examples, rows[examples], directions.examples(examples))

    def blocks(self, place: slice, count_positions: bool = False) -> dict[int, Block]:
        """Some of the examples' blocks, by position, for the tensors that the outputs depend on."""
        readings = {}
        counted = {}
        for number, call in enumerate(self._recording.calls):
            rows, stored, real = self._padded(number, place)
            cotangents = self._cotangents[number][:, stored.flatten()]
            with torch.set_grad_enabled(self._recording.differentiable):
                reducers = call.reducers(rows, self._recording.by_layer)
            for part, reducer in reducers:
                use = Use.of(part, reducer, cotangents[0], len(rows), number)
                readings[use] = cotangents
                if not use.keeps_cotangent:
                    readings[use] = torch.stack([*map(reducer.rows, cotangents)])
                layer = reducer.layer
                if layer and count_positions and self._is_first_piece:
                    counted[use] = real
                    if layer.positions > real.shape[1]:  # a row has positions, and some may pad
                        counted[use] = layer.by_position(cotangents).abs().sum(dim=(0, 2, 4)) != 0
        plain = {position: Dense(values[place]) for position, values in self._gradients.items()}
        return blocks_of(readings, counted) | plain

    def _pull_back(self, examples: list[int], rows: Tensor, directions: Directions) -> None:
        """One backward pass for each direction, which these examples share."""
        recording = self._recording
        moves = []  # for each call, their places in `_cotangents` and their rows
        for call, owners, sources in zip(recording.calls, self._owners, self._sources, strict=True):
            stored = np.flatnonzero(np.isin(owners, examples, kind="table"))
            move = torch.from_numpy(np.stack([stored, sources[stored]]))
            moves.append(send(move, call.slot.device))
        slots = [*(call.slot for call in recording.calls), *recording.plain.values()]
        for k in range(len(directions)):
            (cotangents,) = directions.narrow(k, k + 1).cotangents(recording.outputs)
            readings = iter(recording.pull_back(rows, cotangents, slots, recording.differentiable))
            for kept, (stored, sources) in zip(self._cotangents, moves, strict=True):
                kept[k].index_copy_(0, stored, next(readings).index_select(0, sources))
            for gradients in self._gradients.values():
                gradients[examples[0], k] = next(readings)

    def _padded(self, call: int, place: slice) -> list[Tensor]:
        """(examples, T) each: rows of the call, their places in `_cotangents`, and real ones."""
        counts = self._counts[call, place, None]
        firsts = self._firsts[call, place, None]
        steps = np.arange(max(1, counts.max()))
        real = steps < counts
        sources = np.append(self._sources[call], 0)
        rows = sources[np.where(real, firsts + steps, firsts)]
        stored = np.where(real, firsts + steps, len(sources) - 1)
        device = self._recording.calls[call].slot.device
        return [send(torch.from_numpy(table), device) for table in (rows, stored, real)]
