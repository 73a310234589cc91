"""Which rows of the layers' outputs each example depends on, and who can share a backward pass.

An example's receptive field is the sorted numbers of those rows, as a recording numbers them.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, count

import numpy as np
import torch
from torch import Tensor

from ...support.devices import CPU, send
from ..directions import Directions
from ..engines import padding
from .recording import WholeRecording

_HALF_PRECISION_DRAWS = 3  # with so few digits, one random direction may cancel by chance


def receptive_fields(
    recording: WholeRecording, rows: Tensor, directions: Directions
) -> Iterator[np.ndarray]:
    """The fields of the examples at these `rows` of the outputs. Zero directions give none."""
    tracer = _Tracer(recording, rows, directions)
    observed = [example for example in range(len(rows)) if tracer.observed[example]]
    if recording.differentiable or not recording.calls:  # a zero cotangent may still have a slope
        known = dict.fromkeys(observed, np.arange(recording.starts[-1]))
    else:
        known = _fields_if_disjoint(tracer, observed)
    for example in range(len(rows)):
        if example in known:
            yield known[example]
        elif tracer.observed[example]:
            yield np.flatnonzero(tracer.reached_from([example]))
        else:
            yield np.zeros(0, dtype=np.int64)


def sharing_passes(fields: Sequence[np.ndarray], rows: int) -> list[list[int]]:
    """Sets of examples with no row in common, filled greedily from the widest field down."""
    sets: list[list[int]] = []
    taken: list[int] = []  # for each set, a bit for each row
    marks = np.zeros(rows, dtype=bool)
    for example, field in sorted(enumerate(fields), key=lambda pair: -len(pair[1])):
        if not len(field):
            break
        marks[field] = True
        bits = int.from_bytes(np.packbits(marks).tobytes())
        marks[field] = False
        free = next((i for i, used in enumerate(taken) if not used & bits), len(sets))
        if free == len(sets):
            sets.append([])
            taken.append(0)
        sets[free].append(example)
        taken[free] |= bits
    return sets


class _Tracer:
    """Pulls a random direction back from some examples, with every ReLU and pooling open."""

    def __init__(self, recording: WholeRecording, rows: Tensor, directions: Directions) -> None:
        self._recording = recording
        self._rows = rows
        touched = padding.observed(directions)
        self.observed: list[bool] = touched.flatten(1).any(dim=1).tolist()
        repeats = _HALF_PRECISION_DRAWS if recording.rounding > 1e-5 else 1
        # Each example has draws of its own, or two that share a row could cancel there.
        shape = (*touched.shape[:2], repeats, touched.shape[3])
        draws = torch.from_numpy(np.random.default_rng(0).uniform(1, 2, shape)).float()
        random = Directions.spanning(send(draws, touched.device) * touched, directions.layout)
        self._cotangents = random.cotangents(recording.outputs)

    def reached_from(self, examples: list[int]) -> np.ndarray:
        """For each row, whether one of the examples depends on it. NaN counts as reached."""
        recording = self._recording
        slots = [call.slot for call in recording.calls]
        flags = []
        with padding.gates_open(recording.outputs):
            for cotangents in self._cotangents:
                readings = recording.pull_back(self._rows[examples], cotangents[examples], slots)
                sizes = [reading.reshape(len(reading), -1).abs().sum(dim=1) for reading in readings]
                flags.append(torch.cat([size.to(self._rows.device) != 0 for size in sizes]))
        return torch.stack(flags).any(dim=0).to(CPU).numpy()


def _fields_if_disjoint(tracer: _Tracer, examples: list[int]) -> dict[int, np.ndarray]:
    """All fields from about log₂ n passes, if no two examples share a row; or else none.

    Each example joins its own half of the passes. A row that shows in more than half has several.
    """
    passes = next(n for n in count(2) if math.comb(n, n // 2) >= len(examples))
    if passes >= len(examples):
        return {}
    halves = dict(zip(examples, combinations(range(passes), passes // 2), strict=False))
    members = [[e for e, half in halves.items() if number in half] for number in range(passes)]
    seen = np.stack([tracer.reached_from(group) for group in members])
    codes = (seen * (1 << np.arange(passes))[:, None]).sum(axis=0)  # a bit for each pass
    owners = {sum(1 << number for number in half): example for example, half in halves.items()}
    if not owners.keys() >= set(np.unique(codes).tolist()) - {0}:
        return {}
    return {example: np.flatnonzero(codes == code) for code, example in owners.items()}
