"""Names and tests for the plain values that users' batches are made of."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .frames import is_table

UserValue: TypeAlias = Any  # whatever a user's data or model holds
Arguments: TypeAlias = tuple[tuple[UserValue, ...], dict[str, UserValue]]  # (args, kwargs)

PLAIN_SEQUENCES = (list, tuple)


def is_array(value: object) -> bool:
    """Whether it is a tensor, a NumPy array or one of pandas' tables."""
    return isinstance(value, Tensor | np.ndarray) or is_table(value)


def axes_of(value: object) -> int:
    """The number of axes of any library's array; 0 for anything else."""
    return getattr(value, "ndim", 0)


def is_sequence(value: object) -> bool:
    """Whether it is a tuple or a list. A packed sequence is one input, though it is a tuple."""
    return isinstance(value, tuple | list) and not isinstance(value, PackedSequence)


def has_items(value: object, *counts: int) -> bool:
    """Whether it is a tuple or a list whose length is one of `counts`."""
    return isinstance(value, tuple | list) and len(value) in counts


def length_of(value: object) -> int | None:
    """The length of an array's first axis, or of a plain list or tuple; else None."""
    if isinstance(value, Tensor | np.ndarray):
        return len(value) if value.ndim else None
    return len(value) if type(value) is list or type(value) is tuple else None


def as_pair(item: UserValue) -> UserValue:
    """A mapping with `labels` as `(mapping, labels)`; any other batch as it is."""
    if isinstance(item, Mapping) and item.get("labels") is not None:
        return item, item["labels"]
    return item


def without(mapping: Mapping[str, UserValue], *keys: object) -> dict[str, UserValue]:
    """A dict of the mapping's other entries."""
    return {key: value for key, value in mapping.items() if key not in keys}
