"""Telling a dataset's examples from its batches, and collating those that are examples."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ..support.torch_internals import tree_flatten
from .batches import Adapter, Batch
from .forms import Parser
from .graphs import attribute, graph_batch, is_graph, is_single_graph, is_uncuttable
from .labelling import packed_batch
from .reading import labelled_batch, unlabelled_batch
from .sharing import is_marked
from .values import PLAIN_SEQUENCES, UserValue, axes_of, has_items, is_array

_COLLATED_EXAMPLES = 32
_COLLATED_NODES = 2048  # each node's backward pass goes through all the graphs of its batch


@dataclass(frozen=True, eq=False)
class Collated:
    """Batches that are made of a dataset's single examples."""

    examples: Iterator[object]
    keep_numpy: bool

    def __iter__(self) -> Iterator[object]:
        return _collating(self.examples, keep_numpy=self.keep_numpy)


def in_batches(data: UserValue, adapt: Adapter, parser: Parser) -> Iterable[object]:
    """Batches in place of a dataset whose items are single examples; any other data as it is.

    The first item decides.
    """
    is_listed = isinstance(data, zip | tuple | list)
    if is_listed or isinstance(data, IterableDataset):
        items = iter(data)
    elif _is_indexed(data):
        items = (data[index] for index in range(len(data)))
    else:
        return data
    start = list(islice(items, 1))
    if not start:
        return ()
    if is_listed:
        are_examples = not parser.has_adapter and _is_listed_example(start[0], adapt, parser)
    else:
        are_examples = is_single_graph(start[0]) or not _is_batch(start[0], adapt, parser)
    items = chain(start, items)
    # A user's adapter expects a loader's batches, in which NumPy's arrays have become tensors.
    return Collated(items, keep_numpy=not parser.has_adapter) if are_examples else items


def _is_indexed(data: object) -> bool:
    """As a map-style Dataset is, whether or not its class derives from torch's."""
    if isinstance(data, DataLoader | str) or is_array(data):
        return False
    return isinstance(data, Sized) and hasattr(data, "__getitem__")


def _is_listed_example(item: UserValue, adapt: Adapter, parser: Parser) -> bool:
    """As the items of `list(zip(x, y))` are. The model is asked only if shapes suggest one."""
    if isinstance(item, Mapping):
        x = None
        targets = _target_arrays(item.get("labels"))
    elif type(item) in PLAIN_SEQUENCES and len(item) in (2, 3):
        x = item[0]
        has_two_targets = len(item) == 3 and parser.arity != 3
        targets = _target_arrays(tuple(item[1:]) if has_two_targets else item[1])
    else:
        return False
    if any(np.isscalar(y) or getattr(y, "shape", None) in ((), (1,)) for y in targets):
        return not _is_batch(item, adapt, parser)
    if not isinstance(x, Tensor | np.ndarray) or not targets or not all(map(is_array, targets)):
        return False
    may_be_one = x.ndim == 1 or x.shape[:1] != targets[0].shape[:1]
    if not may_be_one or _is_batch(item, adapt, parser):
        return False
    # A batch whose lengths differ by mistake makes no example.
    shape = parser.output_shape(x[None])
    if shape is None or len(targets) > 1:
        return shape is not None
    is_label_map = len(shape) > 2 and targets[0].shape == shape[1:]
    return is_label_map or targets[0].shape == shape


def _target_arrays(labels: UserValue) -> list[UserValue]:
    """There are several for heads, and beside a noise."""
    if isinstance(labels, Mapping):
        labels = tuple(labels.values())
    are_several = type(labels) is tuple or (type(labels) is list and any(map(_has_axes, labels)))
    arrays = labels if are_several else [labels]
    return [array for array in arrays if array is not None]


def _has_axes(value: object) -> bool:
    return is_array(value) and axes_of(value) > 0


def _is_batch(item: object, adapt: Adapter, parser: Parser) -> bool:
    if any(map(is_uncuttable, tree_flatten(item, is_uncuttable)[0])):
        return True
    try:
        batch = parser.model.assign_roles(_read(adapt(item), parser.arity))
    except Exception:  # an adapter or a model that expects batches fails in any way
        return False
    return not len(batch) or parser.model.output_shape(batch) is not None


def _read(item: UserValue, arity: int) -> Batch:
    """With any targets, as their length tells a batch too."""
    if not has_items(item, 2) or arity == 2 or item[1] is None:
        return unlabelled_batch(item, 0, arity)
    targets = _target_arrays(item[1])
    if is_array(item[1]) or not any(map(_has_axes, targets)):
        return labelled_batch(item, 0)
    return packed_batch(item[0], targets, 0)


def _collating(examples: Iterable[object], *, keep_numpy: bool) -> Iterator[object]:
    """A batch ends when it is full, or where the shapes change."""
    held: list[object] = []
    held_shapes = None
    held_nodes = 0
    for example in examples:
        shapes = _shapes(example)
        nodes = (attribute(example, "num_nodes") or 0) if is_graph(example) else 0
        is_full = len(held) == _COLLATED_EXAMPLES or held_nodes + nodes > _COLLATED_NODES
        if held and (is_full or shapes != held_shapes):
            yield _collated(held, keep_numpy)
            held = []
            held_nodes = 0
        held.append(example)
        held_shapes = shapes
        held_nodes += nodes
    if held:
        yield _collated(held, keep_numpy)


def _shapes(example: object) -> list[tuple[int, ...] | None]:
    if isinstance(example, Mapping):
        example = dict(example)
    leaves = tree_flatten(example)[0]
    return [leaf.shape if isinstance(leaf, Tensor | np.ndarray) else None for leaf in leaves]


def _collated(values: list[UserValue], keep_numpy: bool) -> object:
    first = values[0]
    if is_graph(first):
        return graph_batch(values)
    if first is None or is_marked(first):
        return first
    if keep_numpy and isinstance(first, np.ndarray):  # so that it may still take the model's dtype
        return np.stack(values)
    if type(first) is dict:
        return {key: _collated([value[key] for value in values], keep_numpy) for key in first}
    if type(first) in PLAIN_SEQUENCES:
        return [_collated(list(column), keep_numpy) for column in zip(*values, strict=True)]
    return default_collate(values)
