"""Two sums of squares for each of many weights, with no Jacobian in them all.

A weight's sensitivity is its mean squared Jacobian, and its curvature its entry of the GGN's
diagonal.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..cpu.pages import mostly_zeros
from ..data.subsample import Subsample
from ..errors import SubnetlapError
from ..jacobians.rows import Rows
from ..subnet import Subnet, TensorPart, is_plain_float, of_tensors, parts_of, weight_count
from ..support import budget
from ..support.devices import CPU, at_least_float32
from .base import SelectionTask
from .ranking import ScoreSource, largest
from .sampled_rows import Pieces, RowSampler
from .squares import add_squares

# Scoring costs P multiplications or more for each row. These bound the rows for large and small P.
_SCORING_WORK = 4e9
_SCORING_ROWS = (256, 8192)
_LEAST_SCREENING_ROWS = 32
_BY_LAYER_FROM = 2**21  # weights in matrices, from which their rows are not multiplied out

Scores = list[np.ndarray]  # for each of a subnet's tensors, (count,)


class Scorer:
    """Scores the weights of `subnet`, by default all that have a gradient, to take `count` of them.

    A pass takes the progress bar up to its `until` percent.
    """

    def __init__(
        self, task: SelectionTask, count: int, seed: int, subnet: Subnet | None = None
    ) -> None:
        self._task = task
        self._weights = list(task.model.parameters())
        floats = [i for i, weight in enumerate(self._weights) if is_plain_float(weight)]
        self.subnet = of_tensors(task.model, floats) if subnet is None else subnet
        if len(self.subnet) < count:
            raise SubnetlapError(
                f"Only {len(self.subnet)} weights are not quantised; ask for fewer."
            )
        self.parts = parts_of(self.subnet)
        matrices = sum(p.count for p in self.parts if len(p.shape) == 2 and p.entries is None)
        by_layer = matrices > max(_BY_LAYER_FROM, len(self.subnet) / 2) and task.engine == "auto"
        limit = budget.SELECTOR_SCORES.of(task.stream.memory_limit)
        self.sampler = RowSampler(task, self.subnet, seed, limit, by_layer=by_layer)
        self._affordable_rows = _SCORING_WORK / weight_count(task.model)
        self._most_rows = int(np.clip(self._affordable_rows, *_SCORING_ROWS))

    def curvature(self, until: int) -> Scores:
        """Each weight's entry of the GGN's diagonal."""
        return self._squares(self.sampler.curvature(self._most_rows, until))

    def sensitivity(self, until: int) -> Scores:
        """Each weight's mean squared Jacobian on the training data."""
        return self._squares(self.sampler.jacobian(self._task.subsample, self._most_rows, until))

    def both(self, inputs: Subsample, until: int) -> tuple[Scores, Scores]:
        """The sensitivity on `inputs` and the curvature, well enough to find candidates."""
        exact_rows = self.sampler.exact_rows()
        most_rows = self._most_rows
        if self._affordable_rows < _SCORING_ROWS[0]:  # each row then costs more than a fit's does
            most_rows = min(most_rows, max(_LEAST_SCREENING_ROWS, exact_rows // 2))
        if inputs is not self._task.subsample or exact_rows > len(inputs):
            sensitivity = self._squares(self.sampler.jacobian(inputs, most_rows, until * 3 // 5))
            return sensitivity, self._squares(self.sampler.curvature(most_rows, until))
        # With one output, an example's two rows differ only by a factor.
        with closing(self.sampler.both(most_rows, until)) as pieces:
            sensitivity, curvature = self._summed((r, _weightings(mixing)) for r, mixing in pieces)
        return sensitivity, curvature

    def largest(
        self, scores: ScoreSource, count: int, parts: Sequence[TensorPart] = ()
    ) -> np.ndarray:
        """The flat indices in the model of the weights with the `count` largest scores.

        The scores are those of `parts`, or by default of all the subnet's.
        """
        parts = parts or self.parts
        tensor_starts = [0, *accumulate(weight.numel() for weight in self._weights)]
        places = largest(scores, count)
        indices = []
        start = 0  # of the part among the scores
        for part in parts:
            entries, places = np.split(places, [np.searchsorted(places, start + part.count)])
            entries = entries - start
            if part.entries is not None:
                entries = part.entries.numpy()[entries]
            indices.append(entries + tensor_starts[part.position])
            start += part.count
        return np.concatenate(indices)

    def _squares(self, pieces: Pieces) -> Scores:
        with closing(pieces):
            unweighted = ((r, torch.ones(1, r.examples, device=r.device)) for r in pieces)
            return self._summed(unweighted)[0]

    def _summed(self, pieces: Iterable[tuple[Rows, Tensor]]) -> list[Scores]:
        """The rows' squared columns, summed under each of their weightings (n, examples)."""
        totals: list[Tensor] = []
        for rows, weights in pieces:
            if not totals:
                totals = [self._zeros(len(weights), part, rows.device) for part in self.parts]
            for (part, block), total in zip(rows, totals, strict=True):
                if part.position not in rows.unreached:
                    add_squares(block, weights, total)
            del rows, block
        on_host = [totals.pop(0).to(CPU).numpy() for _ in self.parts]  # freeing each in turn
        for part, sums in zip(self.parts, on_host, strict=True):
            if not np.isfinite(sums.max()):
                raise SubnetlapError(
                    f"The gradient of {part.name} holds NaN or infinity; mend the model."
                )
        return [list(scores) for scores in zip(*on_host, strict=True)]

    def _zeros(self, count: int, part: TensorPart, device: torch.device) -> Tensor:
        dtype = at_least_float32(self._weights[part.position].dtype)
        return mostly_zeros((count, part.count), dtype, device)  # as an embedding's stay


def _weightings(mixing: Tensor) -> Tensor:
    """(2, examples): the weights of the Jacobian's squares in sensitivity and in curvature."""
    factors = mixing.square().sum((1, 2, 3))
    return torch.stack([torch.ones_like(factors), factors])
