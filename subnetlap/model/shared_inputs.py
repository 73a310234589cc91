"""Which inputs of a batch that can be cut are shared, where their lengths leave that open.

A shared vector may be as long as one batch. So the model is asked, once, with which inputs shared
the parts of a batch give the outputs of the user's own call on all of it.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations, islice

from torch import Tensor

from ..data.batches import Batch
from ..data.values import length_of
from ..errors import warn
from .attempts import attempt
from .comparison import gap, rounding_bounds
from .sandbox import Sandbox

_MOST_TRIALS = 16  # those that share the fewest inputs come first
_LIVE_ACTIVATIONS = 8  # times the largest, at one moment of a pass that keeps no graph


@dataclass(eq=False)
class SharedInputs:
    """Which inputs were found to be shared and which not, by their place among the arguments."""

    per_example: set[Hashable] = field(default_factory=set)
    shared_lengths: dict[Hashable, set[int]] = field(default_factory=dict)

    def applied(
        self,
        batch: Batch,
        sandbox: Callable[[], Sandbox],
        names: Callable[[], Sequence[str]],
        memory_limit: int,
    ) -> Batch:
        """Spare the shared inputs of a batch that would cut every one as long as the first."""
        if len(batch.leaves) == 1:
            return batch
        first = batch.tensor_leaves[0]
        shared = []
        unknown = []
        for index, length in enumerate(map(length_of, batch.leaves)):
            if index == first or length is None:
                continue
            key = batch.tree, index
            seen = self.shared_lengths.setdefault(key, set())
            if length != len(batch):
                seen.add(length)
            elif not batch.batched[index] or length in seen or (seen and length == 1):
                shared.append(index)
            elif length > 1 and (seen or key not in self.per_example):
                unknown.append(index)
        batch = batch.sharing(shared)
        if not unknown:
            return batch
        newly_shared = _shared_among(unknown, sandbox(), batch, names, memory_limit)
        if newly_shared is None:
            return batch
        for index in unknown:
            if index in newly_shared:
                self.shared_lengths[batch.tree, index].add(len(batch))
            else:
                self.per_example.add((batch.tree, index))
        return batch.sharing(newly_shared)


def _shared_among(
    unknown: list[int],
    sandbox: Sandbox,
    batch: Batch,
    names: Callable[[], Sequence[str]],
    memory_limit: int,
) -> tuple[int, ...] | None:
    """The fewest leaves to share, so that parts of the batch give the user's outputs.

    Failing that, the first choice that runs, which the guards will judge; None if none runs.
    """
    last = len(batch) - 1
    whole = first_to_run = None
    choices = chain.from_iterable(combinations(unknown, n) for n in range(len(unknown) + 1))
    for shared in islice(choices, _MOST_TRIALS):
        candidate = batch.sharing(shared)
        single = attempt(sandbox, candidate[[last]])
        pair = None if single.outputs is None else attempt(sandbox, candidate[[1, 0]]).outputs
        if single.outputs is None or pair is None:
            continue
        if first_to_run is None:
            first_to_run = shared
        if whole is None and single.largest * _LIVE_ACTIVATIONS * last < memory_limit:
            whole = attempt(sandbox, batch).outputs
        wanted = attempt(sandbox, candidate[[0, 1, last]]).outputs if whole is None else whole
        if wanted is None:
            continue
        _, bound = rounding_bounds(single.epsilon)
        comparisons = (single.outputs, wanted[-1:]), (pair, wanted[[1, 0]])
        if not all(gap(part, rows, wanted) <= bound for part, rows in comparisons):
            continue
        indices = [index for index in shared if _may_be_index(batch.leaves[index])]
        if shared == first_to_run or not indices:
            return shared
        name = names()[indices[0]]  # as in `heads[task[0]]`, meant as each example's own
        warn(
            f"An integer input is as long as the batch, and `{name}` is taken to hold a value "
            "for each example, though the model's own call on the batch reads it as shared by "
            f"all. If it is shared, pass sl.shared({name})."
        )
        break
    return first_to_run


def _may_be_index(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and not leaf.is_floating_point()
