"""Selection by how far each weight wanders under further SGD."""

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

    def _select(self, task: SelectionTask) -> Subnet:
        count = self._size(task.model)
        with sandboxed(task.call) as sandbox:
            spreads = self._spreads(task, sandbox)
        if not all(spread.isfinite().all() for spread in spreads.values()):
            raise SubnetlapError(f"Swag's SGD diverged; lower learning_rate={self.learning_rate}.")
        scores = [
            on_host(spreads[position].flatten(), name)
            if position in spreads
            else np.full(w.numel(), -1.0)
            for position, (name, w) in enumerate(task.model.named_parameters())
        ]
        return Subnet.from_indices(task.model, largest(lambda: scores, count))

    def _spreads(self, task: SelectionTask, sandbox: Sandbox) -> dict[int, Tensor]:
        """Sums of squared deviations from the mean, by Welford's update."""
        floats = [
            (i, weight) for i, weight in enumerate(sandbox.constants) if is_plain_float(weight)
        ]
        copies = {position: weight.detach().clone().requires_grad_() for position, weight in floats}
        means = {position: torch.zeros_like(widen(weight)) for position, weight in floats}
        spreads = {position: torch.zeros_like(mean) for position, mean in means.items()}
        optimiser = torch.optim.SGD(copies.values(), lr=self.learning_rate, momentum=0.9)
        batches, spec = self._batches(task), task.spec
        total = self.snapshots * self.steps_between * min(self.batch_size, len(task.subsample))
        step = task.progress.stage(100, total)
        with sandbox.weights(copies):
            for snapshot in range(1, self.snapshots + 1):
                for batch in islice(batches, self.steps_between):
                    outputs = to_float64(sandbox.run(batch.to(sandbox.device)))
                    spec, layout = spec.for_outputs(
                        task.call.shape_for(batch, outputs), batch.targets
                    )
                    targets = spec.likelihood.labels.fold(batch, layout).to(outputs.device)
                    loss = -spec.likelihood.log_prob(layout.fold(outputs), targets).mean()
                    optimiser.zero_grad()
                    (loss / layout.positions).backward(inputs=list(copies.values()))
                    optimiser.step()
                    step(len(batch))
                for position, weight in copies.items():
                    change = weight.detach() - means[position]
                    means[position] += change / snapshot
                    spreads[position] += change.square() * (1 - 1 / snapshot)
        return spreads

    def _batches(self, task: SelectionTask) -> Iterator[Batch]:
        rng, groups = (
            generator(self.seed),
            [group for group, _ in task.subsample.sample(len(task.subsample))],
        )
        while True:
            epoch = [
                (group, rows.tolist())
                for group in groups
                for rows in np.array_split(
                    rng.permutation(len(group)), -(-len(group) // self.batch_size)
                )
            ]
            for index in rng.permutation(len(epoch)):
                group, rows = epoch[index]
                yield group[rows]
