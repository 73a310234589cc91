"""Reading one of a user's batches, in any of the usual forms, into a `Batch`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..errors import SubnetlapError
from ..support.torch_internals import TreeSpec, tree_flatten, tree_unflatten
from .batches import TARGETS, Batch, Hints, Origin, origin_of
from .frames import column_names, first_missing, is_table, require_aligned, table_values
from .graphs import holds_tensors, is_uncuttable
from .sharing import is_marked, was_an_array
from .values import (
    PLAIN_SEQUENCES,
    Arguments,
    UserValue,
    as_pair,
    axes_of,
    has_items,
    is_sequence,
    length_of,
    without,
)

DECODED = "subnetlap.decoded"  # the key under which a mapping brings its `Batch.decoded`

_FORMS = (
    "A batch must be (inputs, targets), a mapping with 'labels' or a graph with .y, and the data "
    "one batch or an iterable of them, such as a DataLoader. For another form, pass "
    "adapter=lambda batch: (inputs, targets). Several arrays of targets need a tuple or dict of "
    'likelihoods, or noise_std="per_example" if one is their noise.'
)
_MASKED = (
    "{} is a masked array, whose mask would be lost. Drop the masked examples, or fill them: "
    ".filled(-100) makes class labels that are ignored."
)


def make_batch(inputs: object, targets: object = None, number: int = 0) -> Batch:
    """A batch from one argument, a tuple of positional arguments, or a mapping of keywords.

    `number` is the batch's place in the user's data, for errors.
    """
    return _read(inputs, targets, number).unless_refused()


def labelled_batch(item: UserValue, number: int) -> Batch:
    """A batch from `(inputs, targets)` or a mapping with `labels`.

    Its targets may yet need it to be taken whole, which `assign_roles` settles.
    """
    item = as_pair(item)
    if has_items(item, 2) and item[1] is not None:
        return _read(item[0], item[1], number)
    kind = type(item).__name__
    if isinstance(item, Mapping):
        kind += f" with the keys {list(item)}"
    elif is_sequence(item):
        kind += f" of {len(item)}"
    elif is_table(item):
        kind += ", with no targets; pass (frame.drop(columns=name), frame[name])"
    raise SubnetlapError(f"Batch {number} is a {kind}. {_FORMS}")


def unlabelled_batch(item: UserValue, number: int, arity: int) -> Batch:
    """The inputs of a batch that may have targets, for a model that needs `arity` arguments."""
    if is_sequence(item):
        is_nested = len(item) > 0 and (is_sequence(item[0]) or isinstance(item[0], Mapping))
        if len(item) == 1 or (len(item) == 2 and (is_nested or arity != 2)):
            item = item[0]
        elif len(item) != arity:
            raise SubnetlapError(f"Batch {number} has {len(item)} items. {_FORMS}")
    return make_batch(item, number=number)


def batch_of_leaves(
    leaves: tuple[object, ...], tree: TreeSpec, targets: Tensor | None, number: int, hints: Hints
) -> Batch:
    """A batch in which every leaf as long as the first tensor is cut, unless it is marked.

    It is whole if no such tensor can be cut.
    """
    first = _first_tensor(leaves, hints.marked)
    has_objects = first is None and any(is_uncuttable(x) or holds_tensors(x) for x in leaves)
    if first is None and not hints.marked and not has_objects:
        if any(map(_is_text, leaves)):
            raise SubnetlapError(
                f"The inputs of batch {number} are text. Tokenise it first, as in "
                'tokenizer(texts, padding=True, return_tensors="pt").'
            )
        raise SubnetlapError(
            f"The inputs of batch {number} hold no tensor or array with the examples on axis 0. "
            + _FORMS
        )
    if len(leaves) == 1 and _is_sparse(leaves[0]) and not hints.marked:
        raise SubnetlapError("Sparse inputs cannot be cut into examples; pass x.to_dense().")
    if first is None or _is_sparse(first) or any(map(is_uncuttable, leaves)):
        return Batch(leaves, tree, (), targets, origin_of(number, 1), hints=hints).as_whole()
    size = len(first)
    batched = tuple(
        length_of(leaf) == size and index not in hints.marked and not _is_sparse(leaf)
        for index, leaf in enumerate(leaves)
    )
    if targets is not None and length_of(targets) != size:
        refusal = (
            f"Batch {number} has {size} inputs, but targets of shape {tuple(targets.shape)}; "
            f"both need the examples on axis 0. {_FORMS}"
        )
        hints = replace(hints, refusal=refusal)
    elif hints.counted is not None:
        hints = replace(hints, refusal=_MASKED.format(f"The target of batch {number}"))
    return Batch(leaves, tree, batched, targets, origin_of(number, size), hints=hints)


def _read(inputs: UserValue, targets: UserValue, number: int) -> Batch:
    call: Arguments
    decoded = None
    if isinstance(inputs, Mapping):
        call = (), _with_plain_dicts(without(inputs, "labels", DECODED))
        decoded = inputs.get(DECODED)
    else:
        args = inputs if is_sequence(inputs) else [inputs]
        call = tuple(map(_with_plain_dicts, args)), {}
    leaves, tree = tree_flatten(call, is_uncuttable)
    missing = _missing_values(leaves, targets, number)
    converted = _convert_arrays(leaves, targets, number)
    if converted:
        call = tree_unflatten(leaves, tree)
    first = _first_tensor(leaves, _marked(leaves)) if len(leaves) > 1 else None
    if first is not None:
        leaves, tree = tree_flatten(call, lambda node: _is_one_leaf(node, call, len(first)))
    tensors = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    arrays = frozenset(i for i, x in tensors.items() if id(x) in converted or was_an_array(x))
    columns = {index: converted.get(id(x), ()) for index, x in tensors.items()}
    columns[TARGETS] = column_names(targets)
    columns = {index: names for index, names in columns.items() if names}
    counted = None
    if targets is not None:
        targets, counted = _read_targets(targets, number)
    hints = Hints(_marked(leaves), arrays, columns, counted)
    batch = batch_of_leaves(tuple(leaves), tree, targets, number, hints)
    return replace(batch, missing=missing, decoded=decoded)


def _missing_values(leaves: list[object], targets: object, number: int) -> dict[Origin, str]:
    """A labelled batch's `Batch.missing`."""
    places = first_missing(targets, "the target")
    if targets is not None:
        for leaf in leaves:
            places |= first_missing(leaf, "an input")
    return {(number, row): place for row, place in places.items()}


def _convert_arrays(
    leaves: list[object], targets: object, number: int
) -> dict[int, tuple[str, ...]]:
    """Put tensors in place of arrays and tables. Returns their ids, with any names of columns."""
    require_aligned([*leaves, targets], number)
    converted = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, np.ndarray) or is_table(leaf):
            what = f"an input of batch {number}"
            leaves[index] = _from_array(leaf, what)
            converted[id(leaves[index])] = column_names(leaf)
    return converted


def _marked(leaves: Sequence[object]) -> frozenset[int]:
    return frozenset(index for index, leaf in enumerate(leaves) if is_marked(leaf))


def _first_tensor(leaves: Sequence[object], marked: Collection[int]) -> Tensor | None:
    """The first tensor that is not shared, whose length is the number of examples."""
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.ndim and index not in marked:
            return leaf
    return None


def _is_text(leaf: UserValue) -> bool:
    first = leaf.flat[0] if isinstance(leaf, np.ndarray) and leaf.size else leaf
    return isinstance(first, str | bytes)


def _is_sparse(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout != torch.strided


def _with_plain_dicts(value: object) -> UserValue:
    """Tokenisers return mapping classes that pytree does not open."""
    if isinstance(value, Mapping):
        return {key: _with_plain_dicts(item) for key, item in value.items()}
    return value


def _is_one_leaf(node: UserValue, call: Arguments, examples: int) -> bool:
    """A list of Python values is one, as is a list with a tensor for each example."""
    if node is call or node is call[0]:
        return False
    if type(node) not in PLAIN_SEQUENCES:
        return is_uncuttable(node)
    items = tree_flatten(node, is_uncuttable)[0]
    if any(is_marked(item) or is_uncuttable(item) for item in items):
        return False
    lengths = {length_of(item) for item in items if isinstance(item, Tensor)}
    return not lengths or (len(node) == examples and lengths != {examples})


def _from_array(array: UserValue, what: str) -> Tensor | np.ndarray:
    """A tensor, unless the array holds something else than numbers."""
    if is_table(array):
        array = table_values(array, what)
    if np.ma.is_masked(array):
        raise SubnetlapError(_MASKED.format(what.capitalize()))
    if array.dtype == object and all(isinstance(item, Real | np.bool_) for item in array.flat):
        array = np.array(array.tolist())  # as `frame.values` is for floats beside booleans
    if array.dtype.kind not in "biufc":
        return array
    return torch.from_numpy(np.require(array, requirements=["C", "W", "E"]))


def _read_targets(targets: UserValue, number: int) -> tuple[Tensor, list[int] | None]:
    """The targets as a tensor, and the rows that count if a masked array hides whole rows."""
    if isinstance(targets, PackedSequence):
        targets = targets.data
    if isinstance(targets, Tensor):
        return targets.detach(), None
    if hasattr(targets, "__array__") and not is_table(targets):  # such as pandas' own arrays
        targets = np.asanyarray(targets)
    items = targets if isinstance(targets, tuple | list) else [targets]
    if not any(isinstance(item, Mapping) or axes_of(item) for item in items):
        is_masked = any(item is np.ma.masked for item in items)
        targets = np.ma.masked if is_masked else np.asarray(targets)
    counted = None
    if isinstance(targets, np.ma.MaskedArray) and np.ma.is_masked(targets) and targets.ndim:
        hidden = np.ma.getmaskarray(targets).reshape(len(targets), -1)
        if (hidden == hidden[:, :1]).all():
            targets = targets.filled(0)
            counted = np.flatnonzero(~hidden[:, 0]).tolist()
    if isinstance(targets, np.ndarray) or is_table(targets):
        targets = _from_array(targets, f"the target of batch {number}")
    if not isinstance(targets, Tensor):
        raise SubnetlapError(
            f"The targets of batch {number} are not one array of numbers. {_FORMS}"
        )
    return targets, counted
