"""Turning the user's batches into groups, whose size depends on the memory limit alone."""

from collections.abc import Iterable, Iterator

from ..errors import SubnetlapError
from ..support import budget
from .batches import Batch, join
from .values import UserValue

_GROUP_EXAMPLES = 1024


def regrouped(batches: Iterable[Batch], memory_limit: int) -> Iterator[Batch]:
    """Join small batches and cut large ones, keeping the order of the examples."""
    held: list[Batch] = []
    count = 0
    for batch in batches:
        if held and not held[0].can_join(batch):
            yield join(held)
            held = []
            count = 0
        if batch.is_whole:
            batch = batch.clone()  # one copy serves all its groups
            for start in range(0, len(batch), _GROUP_EXAMPLES):
                yield batch[start : start + _GROUP_EXAMPLES]
            continue
        affordable = budget.INPUT_GROUP.of(memory_limit) // batch.example_bytes
        size = min(_GROUP_EXAMPLES, max(2, affordable))  # the guards need two examples
        start = 0
        for stop in range(size - count, len(batch) + 1, size):
            yield join([*held, batch[start:stop]])
            held = []
            start = stop
        count = (count + len(batch)) % size
        if start < len(batch):
            # A loader may refill the same buffer for its next batch.
            held.append(batch[start:].clone())
    if held:
        yield join(held)


def truncated(batches: Iterable[Batch], loader: UserValue, left: int) -> Iterator[Batch]:
    """A loader's batches, with no examples but those of its sampler's first `left` items."""
    for batch in filter(len, batches):
        items = _items_in(batch, loader) if batch.is_whole else len(batch)
        if 0 < left < items and items != len(batch):
            raise SubnetlapError(
                "The DistributedSampler repeats an item to fill the last batch, whose rows "
                "cannot be told from the others'; give it drop_last=True."
            )
        yield batch if left >= items else batch[:left]
        left = max(0, left - items)


def _items_in(batch: Batch, loader: UserValue) -> int:
    """How many of a sampler's items a whole batch holds. A graph may have many examples."""
    batcher = loader.batch_sampler
    if batcher is None:
        return 1
    before = int(batch.origin[0, 0]) * batcher.batch_size
    return min(batcher.batch_size, len(batcher.sampler) - before)
