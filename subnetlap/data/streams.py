"""Reading a user's data as groups of examples whose size does not depend on the loader's."""

import math
from collections.abc import Iterator, Mapping, Sized
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, islice, starmap

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..errors import SubnetlapError, warn
from ..support.forecast import pacing
from ..support.lock import released
from ..support.modes import read_as_the_user
from .batches import Adapter, Batch, check_finite
from .datasets import Collated, in_batches
from .forms import ModelAnswers, Parser, are_two_batches, is_one_batch, is_readable, refuse_doubt
from .graphs import Split, has_split, holds_tensors, is_graph, labels_in, labels_of, rows_in
from .grouping import regrouped, truncated
from .labelling import Labelling
from .reading import unlabelled_batch
from .values import PLAIN_SEQUENCES, UserValue, axes_of, has_items, is_array, is_sequence

_PROGRESS_DELAY_SECONDS = 2

_Items = Iterator[tuple[int, UserValue]]  # the user's batches, numbered and adapted


@dataclass(eq=False, kw_only=True)
class Stream:
    """The user's data, with all that is needed to read it as groups.

    A group is a batch of like examples, small enough to hold many at once. `caption` heads the
    progress bar. Data without examples is refused unless `allow_empty`.
    """

    data: UserValue
    parser: Parser
    adapter: Adapter  # the user's if there is one, and then what the model needs
    labelling: Labelling
    memory_limit: int
    chunk_limit: int  # on a GPU it may be above `memory_limit`, and no chunk is above its group
    progress: bool | None
    stop_after: int | None  # so many of a sampler's items, as it may repeat some after them
    begun: list[_Items] = field(default_factory=list)  # a reading that the next one goes on with
    lost_gradients: bool = False  # whether inputs to be fitted on were seen to require them
    lost_split: bool = False  # whether the adapter was seen to drop a graph's masks
    is_collated: bool = False  # whether the data's items were seen to be single examples

    def __post_init__(self) -> None:
        if not is_readable(self.data) and not holds_tensors(self.data):
            raise SubnetlapError(
                f"The data must be an iterable of batches, such as a DataLoader or [(x, y)]; "
                f"got {type(self.data).__name__}."
            )

    @property
    def model(self) -> ModelAnswers:
        """What the model can be asked about a batch of this data."""
        return self.parser.model

    @property
    def one_shot(self) -> bool:
        """Whether the data can be read only once."""
        return isinstance(self.data, Iterator)

    def labelled(self, caption: str, *, split: Split, allow_empty: bool = False) -> Iterator[Batch]:
        """Groups with targets, detached and checked for NaN. Of a graph, those in `split`."""
        items = self._items(may_be_a_pair=True)
        batches = (self._labelled(item, number, split) for number, item in items)
        for group in self._groups(batches, caption, allow_empty):
            check_finite(group)
            yield group

    def inputs(self, caption: str, keep_graph: bool = False) -> Iterator[Batch]:
        """Groups without targets, which are detached unless `keep_graph`."""
        single = self.parser.one_input(self.data, lambda doubt, choice: warn(f"{doubt} {choice}"))
        batches = (
            self._checked_inputs(unlabelled_batch(item, number, self.parser.arity))
            for number, item in self._input_items(single)
        )
        if not keep_graph:
            batches = (batch.map(Tensor.detach) for batch in batches)
        return self._groups(batches, caption, allow_empty=False, is_single=single is not None)

    def has_targets(self, is_first: bool = False) -> bool | None:
        """Whether the data has targets, by its first batch; None if it has no batch.

        Read it with `labelled` if so, and else with `without_targets`. Both go on from that batch.
        The data of a first fit, `is_first`, is taken to have targets wherever that is in doubt.
        """
        labelling = self.labelling
        is_own = labelling.are_own_targets(self.data) or labelling.are_two_batches(self.data)
        if is_own and not self.parser.has_adapter:
            return True
        if is_first and self.parser.is_table_with_targets(self.data):
            return True  # and the error then says to part them
        may_skip_adapter = not (is_first and self.parser.has_adapter)
        if may_skip_adapter and self.parser.is_bare_input(self.data):
            return False
        if isinstance(self.data, Mapping) and not self.parser.has_adapter:
            return self.parser.has_targets(self.data, labelling)
        are_two = self.parser.must_be_two_batches if is_first else are_two_batches
        may_be_a_pair = not self.parser.has_adapter and not are_two(self.data)
        items = self._items(may_be_a_pair=may_be_a_pair)
        seen = list(islice(items, 1))
        self.begun.append(chain(seen, items))
        if not seen:
            return None
        _, first = seen[0]
        return labelling.are_own_targets(first) or self.parser.has_targets(first, labelling)

    def without_targets(self) -> Iterator[Batch]:
        """Groups of inputs to be fitted on, with a graph's training rows and any known noise."""
        single = self._single_input()
        items = self._input_items(single)
        batches = starmap(self._unlabelled, items)
        return self._groups(batches, "Fit", allow_empty=True, is_single=single is not None)

    def peek(self) -> Batch | None:
        """The first batch's inputs, unless a look at the data would use it up."""
        if self.one_shot:
            return None
        items = self._items(may_be_a_pair=True)
        if not self.parser.has_adapter and self.parser.is_bare_input(self.data):
            items = self._input_items(self.data)
        for number, item in items:
            batch = unlabelled_batch(item, number, self.parser.arity)
            if len(batch):
                return self.model.assign_roles(batch)
        return None

    def look_ahead(self) -> Batch | None:
        """A fit's first batch with examples, and any targets. The next reading goes on from it."""
        has_targets = self.has_targets(is_first=True) is not False
        if has_targets:
            items = self._items(may_be_a_pair=True)
        else:
            items = self._input_items(self._single_input())
        seen: list[tuple[int, object]] = []
        self.begun.append(chain(seen, items))
        for number, item in items:
            seen.append((number, item))
            if has_targets:
                batch = self._labelled(item, number, Split.TRAINING)
            else:
                batch = self._unlabelled(number, item)
            if len(batch):
                return batch
        return None

    def expected_examples(self) -> int | None:
        """The number of examples, where it is known without reading any."""
        if is_array(self.data) and self.data.ndim:
            return len(self.data)
        if self.stop_after is not None:
            return self.stop_after
        data = self._batches(may_be_a_pair=True)
        if isinstance(data, DataLoader) and data.batch_size is not None and not data.drop_last:
            return len(data.sampler) if isinstance(data.sampler, Sized) else None
        if isinstance(data, tuple | list) and not self.parser.has_adapter:
            return sum(map(_listed_examples, data)) or None
        return None

    def likely_examples(self, first: Batch) -> float:
        """About how many examples there are, by the first batch; infinite if nothing shows it."""
        known = self.expected_examples()
        if known is not None and not first.is_whole and not self.is_collated:
            return known
        data = self._batches(may_be_a_pair=True)
        try:
            items = len(data)
        except (TypeError, NotImplementedError):  # an iterator, or a loader of one
            return math.inf
        return items if self.is_collated else items * len(first)

    @property
    def _runs_users_code(self) -> bool:
        data = self.data
        is_plain = type(data) in PLAIN_SEQUENCES or is_array(data) or isinstance(data, Mapping)
        return self.parser.has_adapter or not is_plain

    def _batches(self, *, may_be_a_pair: bool) -> UserValue:
        """Where targets are expected, two arrays are one batch `(x, y)`, and not two."""
        if self.parser.has_adapter or self.labelling.are_two_batches(self.data):
            may_be_a_pair = False
        is_one = is_one_batch(self.data, may_be_a_pair=may_be_a_pair)
        if is_one or (may_be_a_pair and self.labelling.is_one_batch(self.data)):
            return [self.data]
        return self.data

    def _items(self, *, may_be_a_pair: bool) -> _Items:
        if self.begun:
            return self.begun.pop()
        data = self._batches(may_be_a_pair=may_be_a_pair)
        if self._runs_users_code:
            return enumerate(read_as_the_user(lambda: self._open(data), self._adapted))
        return enumerate(map(self._adapted, self._open(data)))

    def _single_input(self) -> object:
        """Data without targets, if it is the input of one call; else None."""
        if self.labelling.is_one_batch(self.data):
            return None
        return self.parser.one_input(self.data, refuse_doubt)

    def _input_items(self, single: object) -> _Items:
        """The batches of data that needs no targets, or the `single` input that it is."""
        is_mapping = isinstance(single, Mapping)
        if single is None or (is_mapping and self.begun):  # `has_targets` has run the adapter
            return self._items(may_be_a_pair=False)
        return enumerate([single if is_mapping else (single,)])

    def _open(self, data: object) -> Iterator[object]:
        batches = in_batches(data, self._adapted, self.parser)
        self.is_collated = isinstance(batches, Collated)
        # A DataLoader draws a seed for its workers even when it has none.
        draws_in_vain = isinstance(batches, DataLoader) and batches.num_workers == 0
        with torch.random.fork_rng(devices=[], enabled=draws_in_vain):
            return iter(batches)

    def _adapted(self, item: object) -> object:
        adapted = self.adapter(item)
        if is_graph(item) and is_sequence(adapted) and has_split(item):
            self.lost_split |= any(part is labels_in(item) for part in adapted[1:])
        return self.labelling.adapt(adapted, self.parser.arity)

    def _labelled(self, item: object, number: int, split: Split) -> Batch:
        if self.lost_split and not number:
            warn(
                "The adapter gives all of a graph's labels, so all count, whatever its masks say. "
                "Let it return a graph, or (inputs, y.masked_fill(~mask, -100)) for class labels."
            )
        counted = None
        if is_graph(item):
            labels, counted = labels_of(item, split, number)
            item = item, labels
        batch = self.labelling.labelled(item, number)
        if counted is not None:
            batch = batch.with_hints(counted=counted)
        batch = self.model.assign_roles(self._detached(batch))
        self.model.note_axes(batch)
        self.labelling.accept(batch, number)
        return batch

    def _unlabelled(self, number: int, item: object) -> Batch:
        batch = self.labelling.without_targets(item, number, self.parser.arity)
        batch = self._checked_inputs(batch)
        self.model.note_axes(batch)
        if is_graph(item):
            rows = rows_in(item, Split.TRAINING, {(len(batch),)}, number)
            batch = batch if rows is None else batch[rows]
        self.labelling.accept(batch, number)
        return self._detached(batch)

    def _detached(self, batch: Batch) -> Batch:
        self.lost_gradients |= any(x.requires_grad for x in batch.tensors)
        return batch.map(Tensor.detach)

    def _checked_inputs(self, batch: Batch) -> Batch:
        batch = self.model.assign_roles(batch)
        self.model.require_batch_axis(batch)
        return batch

    def _groups(
        self, batches: Iterator[Batch], caption: str, allow_empty: bool, is_single: bool = False
    ) -> Iterator[Batch]:
        def noting_length(batch: Batch) -> Batch:
            if not loop.total:
                loop.total = len(batch) if is_single else self.likely_examples(batch)
            return batch

        if self.stop_after is not None:
            batches = truncated(batches, self.data, self.stop_after)
        groups = regrouped(map(noting_length, filter(len, batches)), self.chunk_limit)
        done = 0
        bar = progress_bar(caption, self.expected_examples(), self.progress)
        with bar, pacing(0, "examples") as loop:
            while True:
                # Handing the model back costs too much to do for each small batch.
                with released() if self._runs_users_code else nullcontext():
                    group = next(groups, None)
                if group is None:
                    break
                loop.at(done, len(group))
                yield group
                done += len(group)
                bar.update(len(group))
        if not done and not allow_empty:
            raise empty_data_error()


def progress_bar(
    caption: str, examples: int | None, progress: bool | None, unit: str = " examples"
) -> "tqdm[UserValue]":
    """A bar that is shown if `progress` is true, and for None once the work has taken a while."""
    delay = 0 if progress else _PROGRESS_DELAY_SECONDS
    hidden = progress is not None and not progress
    return tqdm(
        desc=caption, total=examples, unit=unit, disable=hidden, delay=delay, leave=bool(progress)
    )


def nonempty(batch: Batch) -> Batch:
    """The batch, which is refused if it has no examples."""
    if not len(batch):
        raise empty_data_error()
    return batch


def empty_data_error() -> SubnetlapError:
    """The error for data that gave no examples."""
    return SubnetlapError(
        "The data is empty: it gave no batches with examples. "
        "An iterator that was read before has nothing left; pass a DataLoader or a list."
    )


def _listed_examples(item: UserValue) -> int:
    """The examples in a batch whose inputs and targets are plainly one array each; else 0."""
    arrays = item if has_items(item, 2) else ()
    if isinstance(item, Mapping):
        arrays = [item.get("labels")]
    lengths = {len(array) if is_array(array) and axes_of(array) else 0 for array in arrays}
    return lengths.pop() if len(lengths) == 1 else 0
