"""Reading a user's data as groups of examples whose size does not depend on the loader's."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, starmap
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..errors import SubnetlapError, warn
from ..support.lock import released
from ..support.modes import read_as_the_user
from .batches import Adapter, Batch, check_finite, join
from .datasets import in_batches
from .forms import ModelAnswers, is_array, is_one_batch, one_input
from .graphs import Split, has_split, holds_tensors, is_graph, labels_in, labels_of, mask_of
from .labelling import Labelling
from .reading import counting, make_batch, unlabelled_batch

_GROUP_EXAMPLES = 1024
_GROUP_SHARE_OF_MEMORY = 128
_PROGRESS_DELAY_SECONDS = 2
# SHIM: until every caller names its split, which is then required.
_SPLITS = {"Tune": Split.VALIDATION, "Calibrate": Split.VALIDATION, "Evaluate": Split.TEST}


@dataclass(frozen=True, eq=False)
class Stream:
    """The user's data with all that is needed to read it as groups of examples."""

    data: Any
    memory_limit: int
    progress: bool | None
    adapter: Adapter
    stop_after: int | None
    arity: int  # how many positional inputs a batch is expected to hold
    most_arguments: float  # and how many the model can take
    adapter_keeps_all: bool  # a user's own adapter may drop or add examples
    model: ModelAnswers
    chunk_limit: int  # on a GPU it may be above `memory_limit`, and no chunk is above its group
    labelling: Labelling
    begun: list[Iterator[tuple[int, Any]]] = field(default_factory=list)  # for the next reading
    lost_splits: list[bool] = field(default_factory=list)  # whether an adapter dropped masks

    def __post_init__(self) -> None:
        data = self.data
        readable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
        if not readable and not holds_tensors(data):
            raise SubnetlapError(
                f"The data must be an iterable of batches, such as a DataLoader or [(x, y)]; "
                f"got {type(data).__name__}."
            )

    @property
    def one_shot(self) -> bool:
        return isinstance(self.data, Iterator)

    def labelled(
        self, task: str, allow_empty: bool = False, *, split: Split | None = None
    ) -> Iterator[Batch]:
        """Groups with targets, detached and checked for NaN."""
        mask = (split or _SPLITS.get(task, Split.TRAINING)).value
        batches = (self._labelled(item, n, mask) for n, item in self.items())
        for group in self._groups(batches, task, allow_empty):
            check_finite(group)
            yield group

    def inputs(
        self, task: str, keep_graph: bool = False, allow_empty: bool = False
    ) -> Iterator[Batch]:
        """Groups without targets, from one input or from an iterable of batches."""
        single = one_input(self.data, self.arity, self.most_arguments, self.model)
        if single is not None:
            batches = iter([make_batch(single)])
        else:
            items = self.items(may_be_a_pair=False)
            batches = (unlabelled_batch(item, n, self.arity) for n, item in items)
        batches = map(self._checked_inputs, batches)
        if not keep_graph:
            batches = (batch.map(Tensor.detach) for batch in batches)
        return self._groups(batches, task, allow_empty)

    def without_targets(self) -> Iterator[Batch]:
        """As `inputs`, to be fitted on: a graph's `train_mask` and a known noise count."""

        def read(number: int, item: Any) -> Batch:
            batch = self._checked_inputs(self.labelling.without_targets(item, number, self.arity))
            if is_graph(item):
                mask = mask_of(item, "train_mask", {(len(batch),)}, number)
                batch = batch if mask is None else batch[mask.nonzero().flatten().tolist()]
            self.labelling.accept(batch, number)
            return batch.map(Tensor.detach)

        single = None
        if not self.labelling.is_one_batch(self.data):
            single = one_input(self.data, self.arity, self.most_arguments, self.model)
        if single is None or (isinstance(single, Mapping) and self.begun):  # through an adapter
            items = self.items(may_be_a_pair=False)
        else:
            items = enumerate([single if isinstance(single, Mapping) else (single,)])
        return self._groups(starmap(read, items), "Fit", allow_empty=True)

    def peek(self) -> Batch | None:
        """The first batch's inputs, unless a look at the data would use it up."""
        for number, item in () if self.one_shot else self.items():
            if len(batch := unlabelled_batch(item, number, self.arity)):
                return self.model.assign_roles(batch)
        return None

    def look_ahead(self) -> Batch | None:
        """The first labelled batch with examples. The next reading goes on from this one."""
        items, seen = self.items(), []
        first = None
        for number, item in items:
            seen.append((number, item))
            if len(batch := self._labelled(item, number)):
                first = batch
                break
        self.begun.append(chain(seen, items))
        return first

    def expected_examples(self) -> int | None:
        """The number of examples, where it is known without reading any."""
        data = self.data
        if is_array(data) and data.ndim:
            return len(data)
        data = self._batches(may_be_a_pair=True)
        plain = isinstance(data, DataLoader) and data.batch_size is not None and not data.drop_last
        if plain and isinstance(data.sampler, Sized) and self.stop_after is None:
            return len(data.sampler)
        if isinstance(data, tuple | list) and self.stop_after is None and self.adapter_keeps_all:
            return sum(map(_listed_examples, data)) or None
        return self.stop_after

    def items(self, may_be_a_pair: bool = True) -> Iterator[tuple[int, Any]]:
        """Where targets are expected, two arrays are one batch `(x, y)`, and not two."""
        return self.begun.pop() if self.begun else self._fresh_items(self._batches(may_be_a_pair))

    def _adapted(self, item: Any) -> Any:
        adapted = self.adapter(item)
        is_split = is_graph(item) and isinstance(adapted, tuple | list) and has_split(item)
        if is_split and any(each is labels_in(item) for each in adapted[1:]):
            self.lost_splits[:] = [True]
        return self.labelling.adapt(adapted, self.arity)

    def _batches(self, may_be_a_pair: bool) -> Any:
        may_be_a_pair &= self.adapter_keeps_all and not self.labelling.are_two_batches(self.data)
        is_one = is_one_batch(self.data, may_be_a_pair)
        is_one |= may_be_a_pair and self.labelling.is_one_batch(self.data)
        return [self.data] if is_one else self.data

    def _labelled(self, item: Any, number: int, mask: str = "train_mask") -> Batch:
        counted = None
        if self.lost_splits and not number:
            warn(
                "The adapter gives all of a graph's labels, so all count, whatever its masks say. "
                "Let it return a graph, or (inputs, y.masked_fill(~mask, -100)) for class labels."
            )
        if is_graph(item):
            labels, counted = labels_of(item, mask, number)
            item = item, labels
        batch = counting(self.labelling.labelled(item, number), counted)
        batch = self.model.assign_roles(batch.map(Tensor.detach))
        if len(batch):
            self.model.note_axes(batch)
        self.labelling.accept(batch, number)
        return batch

    def _checked_inputs(self, batch: Batch) -> Batch:
        batch = self.model.assign_roles(batch)
        self.model.require_batch_axis(batch)
        return batch

    @property
    def _runs_users_code(self) -> bool:
        listed = type(self.data) in (tuple, list) and self.adapter_keeps_all
        given = is_array(self.data) or isinstance(self.data, Mapping)
        return not listed and not (given and self.adapter_keeps_all)

    def _fresh_items(self, data: Any) -> Iterator[tuple[int, Any]]:
        if not self._runs_users_code:
            return enumerate(map(self._adapted, self._open(data)))
        return enumerate(read_as_the_user(lambda: self._open(data), self._adapted))

    def _open(self, data: Any) -> Iterator[Any]:
        data = in_batches(data, self._adapted, self.arity, self.model, self.adapter_keeps_all)
        # A DataLoader draws a seed for its workers even when it has none.
        idle_draw = isinstance(data, DataLoader) and data.num_workers == 0
        with torch.random.fork_rng(devices=[], enabled=idle_draw):
            return iter(data)

    def _groups(self, batches: Iterator[Batch], task: str, allow_empty: bool) -> Iterator[Batch]:
        seen = 0
        with progress_bar(task, self.expected_examples(), self.progress) as bar:
            groups = regroup(self._truncated(batches), self.chunk_limit)
            while True:
                # Handing the model back costs too much to do for each small batch.
                with released() if self._runs_users_code else nullcontext():
                    if (group := next(groups, None)) is None:
                        break
                yield group
                seen += len(group)
                bar.update(len(group))
        if not seen and not allow_empty:
            raise empty_data_error()

    def _truncated(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        left = self.stop_after
        for batch in batches:
            if left is not None and len(batch):
                items = self._items_in(batch) if batch.is_whole else len(batch)
                if 0 < left < items != len(batch):
                    raise SubnetlapError(
                        "The DistributedSampler repeats an item to fill the last batch, whose rows "
                        "cannot be told from the others'; give it drop_last=True."
                    )
                batch, left = batch if left >= items else batch[:left], max(0, left - items)
            if len(batch):
                yield batch

    def _items_in(self, batch: Batch) -> int:
        """How many of a sampler's items a whole batch holds. A graph may have many examples."""
        batcher = self.data.batch_sampler
        if batcher is None:
            return 1
        before = int(batch.origin[0, 0]) * batcher.batch_size
        return min(batcher.batch_size, len(batcher.sampler) - before)


def progress_bar(
    task: str, examples: int | None, progress: bool | None, unit: str = " examples"
) -> "tqdm[Any]":
    delay = 0 if progress else _PROGRESS_DELAY_SECONDS
    hidden = progress is not None and not progress
    return tqdm(
        desc=task,
        total=examples,
        unit=unit,
        disable=hidden,
        delay=delay,
        leave=bool(progress),
    )


def nonempty(batch: Batch) -> Batch:
    if not len(batch):
        raise empty_data_error()
    return batch


def empty_data_error() -> SubnetlapError:
    return SubnetlapError(
        "The data is empty: it gave no batches with examples. "
        "An iterator that was read before has nothing left; pass a DataLoader or a list."
    )


def regroup(batches: Iterable[Batch], memory_limit: int) -> Iterator[Batch]:
    """Join small batches and cut large ones, keeping the order of the examples."""
    held: list[Batch] = []
    count = 0
    for batch in batches:
        if held and not held[0].can_join(batch):
            yield join(held)
            held, count = [], 0
        if batch.is_whole:  # one copy serves all its groups
            batch, step = batch.clone(), _GROUP_EXAMPLES
            yield from (batch[start : start + step] for start in range(0, len(batch), step))
            continue
        affordable = memory_limit // _GROUP_SHARE_OF_MEMORY // batch.example_bytes
        size = min(_GROUP_EXAMPLES, max(2, affordable))  # the guards need two examples
        start = 0
        while count + len(batch) - start >= size:
            stop = start + size - count
            yield join([*held, batch[start:stop]])
            held, count, start = [], 0, stop
        if start < len(batch):
            # A loader may refill the same buffer for its next batch.
            held.append(batch[start:].clone())
            count += len(batch) - start
    if held:
        yield join(held)


def _listed_examples(item: Any) -> int:
    """Of a batch whose inputs and targets are plainly one array each; else 0."""
    pair = item if isinstance(item, tuple | list) and len(item) == 2 else ()
    if isinstance(item, Mapping):
        pair = [item.get("labels")]
    lengths = {len(a) if is_array(a) and a.ndim else 0 for a in pair}
    return lengths.pop() if len(lengths) == 1 else 0
