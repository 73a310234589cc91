"""A pair of inputs as the arguments of one call: the first side's, and then the second's."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..data.batches import Batch
from ..data.labelling import Labelling
from ..data.reading import labelled_batch, make_batch
from ..data.values import Arguments, UserValue, axes_of, has_items, is_sequence, without
from ..errors import SubnetlapError, UnsupportedModelError
from ..support.devices import CPU
from ..support.torch_internals import tree_flatten, tree_unflatten

_PREFIXES = ("first.", "second.")  # of each side's keywords
_FORM = (
    'For "preference", a batch is ((first, second), y), with y = 0 where the first is preferred '
    "and 1 where the second is. For another form, pass an adapter= that gives this one."
)


class PairLabelling(Labelling):
    """Reads batches `((first, second), y)`."""

    def adapt(self, item: UserValue, arity: int) -> UserValue:
        if not has_items(item, 1, 2):
            raise SubnetlapError(_FORM)
        if not is_sequence(item[0]) or (len(item) == 2 and _holds_inputs(item[1])):
            item = (item,)  # a pair without its label
        if len(item[0]) != 2:
            raise SubnetlapError(_FORM)
        return paired(*item[0]), *item[1:]

    def labelled(self, item: UserValue, number: int) -> Batch:
        if len(item) != 2:
            raise SubnetlapError(f"Batch {number} has no labels for pairs. {_FORM}")
        return labelled_batch(item, number)


def paired(first: UserValue, second: UserValue) -> UserValue:
    """One input that holds both: a tuple of arguments, or a dict of keywords."""
    sides = first, second
    both: object
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        both = {
            prefix + key: value
            for prefix, side in zip(_PREFIXES, sides, strict=True)
            for key, value in without(side, "labels").items()
        }
    else:
        args = [tuple(side) if is_sequence(side) else (side,) for side in sides]
        if len(args[0]) != len(args[1]) or any(isinstance(side, Mapping) for side in sides):
            raise SubnetlapError(f"A pair's two inputs must have the same form. {_FORM}")
        both = args[0] + args[1]
    counts = {len(make_batch(side)) for side in sides}
    if len(counts) > 1:
        raise SubnetlapError(f"A pair's two inputs have {sorted(counts)} examples. {_FORM}")
    return both


def sides_of(args: tuple[object, ...], kwargs: dict[str, object]) -> list[Arguments]:
    """The arguments of each side's call, from those that `paired` made."""
    if len(args) % 2 or not all(key.startswith(_PREFIXES) for key in kwargs):
        raise SubnetlapError(
            'With "preference", only predict takes single inputs; pass (first, second).'
        )
    halves = args[: len(args) // 2], args[len(args) // 2 :]
    return [
        (half, {key.removeprefix(prefix): v for key, v in kwargs.items() if key.startswith(prefix)})
        for half, prefix in zip(halves, _PREFIXES, strict=True)
    ]


def singles(pairs: Batch) -> list[Batch]:
    """Each side as a batch of its own, with zeros for targets, as rewards are never seen."""
    zeros = torch.zeros(len(pairs), device=CPU)
    batches = []
    for side in sides_of(*tree_unflatten(range(len(pairs.leaves)), pairs.tree)):
        indices, tree = tree_flatten(side)
        leaves = tuple(pairs.leaves[index] for index in indices)
        batched = tuple(pairs.batched[index] for index in indices)
        batches.append(replace(pairs, leaves=leaves, tree=tree, batched=batched, targets=zeros))
    return batches


def one_reward(outputs: Tensor) -> Tensor:
    """The rewards (examples,), from outputs (examples, ...) that must hold one number each."""
    if outputs.numel() != len(outputs):
        raise UnsupportedModelError(
            '"preference" needs one reward for each input, but the model gives outputs shaped '
            f"{('batch', *outputs.shape[1:])}; pass output=, a function that picks or pools it."
        )
    return outputs.reshape(len(outputs))


def _holds_inputs(value: UserValue) -> bool:
    """Labels may be a list too, but of plain numbers."""
    holds_arrays = isinstance(value, tuple | list) and any(map(axes_of, value))
    return holds_arrays or isinstance(value, Mapping)
