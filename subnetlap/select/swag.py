"""Selection by how far each weight wanders under further SGD."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError, check_count, check_positive
from ..model.sandbox import Sandbox, sandboxed
from ..subnet import Subnet, is_plain_float
from ..support.devices import to_float64, widen
from ..support.randomness import Seed, generator
from .base import DataSelector, SelectionTask
from .ranking import largest, on_host


@dataclass(frozen=True, eq=False)
class Swag(DataSelector):
    """The `n` weights with the largest variance over `snapshots` of SGD on a copy of the weights.

    This is diagonal SWAG (Maddox et al., 2019), in eval mode, with momentum 0.9.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> data = [(torch.randn(50, 4), torch.randint(3, (50,)))]
    >>> len(sl.select.Swag(20, snapshots=3)(model, data, "classification"))
    20
    """

    snapshots: int = field(default=40, kw_only=True)
    steps_between: int = field(default=25, kw_only=True)
    learning_rate: float = field(default=0.01, kw_only=True)
    batch_size: int = field(default=128, kw_only=True)
    seed: Seed = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("snapshots", self.snapshots, minimum=2)
        check_count("steps_between", self.steps_between)
        check_count("batch_size", self.batch_size)
        check_positive("learning_rate", self.learning_rate)

    def _check(self, task: SelectionTask) -> None:
        super()._check(task)
        if not task.has_targets:
            raise SubnetlapError(
                "Swag trains on the targets, and this data has none; pass batches (inputs, "
                "targets), or choose another selector, such as a size for Greedy."
            )

    def _select(self, task: SelectionTask) -> Subnet:
        count = self._size(task.model)
        with sandboxed(task.call) as sandbox:
            squares = self._squared_deviations(task, sandbox)
        if not all(total.isfinite().all() for total in squares.values()):
            raise SubnetlapError(f"Swag's SGD diverged; lower learning_rate={self.learning_rate}.")
        scores = []
        for position, (name, weight) in enumerate(task.model.named_parameters()):
            if position in squares:
                scores.append(on_host(squares[position].flatten(), name))
            else:
                scores.append(np.full(weight.numel(), -1.0))
        return Subnet.from_indices(task.model, largest(lambda: scores, count))

    def _squared_deviations(self, task: SelectionTask, sandbox: Sandbox) -> dict[int, Tensor]:
        """By position, the snapshots' summed squares about their mean, by Welford's update."""
        floats = {at: w for at, w in enumerate(sandbox.constants) if is_plain_float(w)}
        copies = {at: weight.detach().clone().requires_grad_() for at, weight in floats.items()}
        means = {at: torch.zeros_like(widen(weight)) for at, weight in floats.items()}
        squares = {at: torch.zeros_like(mean) for at, mean in means.items()}
        optimiser = torch.optim.SGD(copies.values(), lr=self.learning_rate, momentum=0.9)
        batches = self._batches(task)
        spec = task.spec
        total = self.snapshots * self.steps_between * min(self.batch_size, len(task.subsample))
        step = task.progress.stage(until=100, steps=total)
        with sandbox.weights(copies):
            for snapshot in range(1, self.snapshots + 1):
                for batch in islice(batches, self.steps_between):
                    outputs = to_float64(sandbox.run(batch.to(sandbox.device)))
                    shape = task.call.shape_for(batch, outputs)
                    spec, layout = spec.for_outputs(shape, batch.targets)
                    targets = spec.likelihood.labels.fold(batch, layout).to(outputs.device)
                    loss = -spec.likelihood.log_prob(layout.fold(outputs), targets).mean()
                    optimiser.zero_grad()
                    (loss / layout.positions).backward(inputs=list(copies.values()))
                    optimiser.step()
                    step(len(batch))
                for position, weight in copies.items():
                    change = weight.detach() - means[position]
                    means[position] += change / snapshot
                    squares[position] += change.square() * (1 - 1 / snapshot)
        return squares

    def _batches(self, task: SelectionTask) -> Iterator[Batch]:
        """Shuffled batches of the subsample, epoch after epoch."""
        rng = generator(self.seed)
        groups = [group for group, _ in task.subsample.sample(len(task.subsample))]
        while True:
            epoch = []
            for group in groups:
                count = math.ceil(len(group) / self.batch_size)
                for rows in np.array_split(rng.permutation(len(group)), count):
                    epoch.append((group, rows.tolist()))
            for index in rng.permutation(len(epoch)):
                group, members = epoch[index]
                yield group[members]
