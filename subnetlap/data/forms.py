"""What form the user's data has: one input, one batch or many batches, with targets or without."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NoReturn, Protocol

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..errors import SubnetlapError, warn
from ..support.torch_internals import base_of
from .batches import Batch
from .frames import is_table
from .graphs import holds_tensors, is_graph, is_uncuttable, labels_in
from .labelling import Labelling
from .reading import make_batch
from .values import PLAIN_SEQUENCES, UserValue, axes_of, has_items, is_array, is_sequence

_LOOKS_LIKE_A_PAIR = (
    "This looks like one batch [inputs, targets]. Pass its inputs alone, a tuple if the "
    "model takes several, or a list of such batches, as in [(x1,), (x2,)]."
)
_BATCHES_OR_ARGUMENTS = (
    "This tuple may be {} batches, or as many arguments of one call. Pass batches as a list, and "
    "the further arguments by name in a mapping."
)


class ModelAnswers(Protocol):
    """What only the model can say about a batch."""

    def assign_roles(self, batch: Batch) -> Batch:
        """Settle which inputs are cut with the examples, or that the batch is taken whole."""

    def note_axes(self, batch: Batch) -> None:
        """Remember how many axes an input has that the model is known to take."""

    def require_batch_axis(self, batch: Batch) -> None:
        """Refuse one example that lacks its batch axis."""

    def output_shape(self, batch: Batch) -> tuple[int, ...] | None:
        """The shape of one example's output, or None if the model fails on the batch."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Parser:
    """Tells the forms of data apart, by their shapes and by what the model takes."""

    model: ModelAnswers
    arity: int  # how many positional inputs a batch is expected to hold
    most_arguments: float  # how many the model can take
    has_adapter: bool  # of the user's, which may read any form, and drop or add examples

    def one_input(self, data: UserValue, on_doubt: Callable[[str, str], None]) -> UserValue:
        """The data if it is the input of one call; None if it is an iterable of batches.

        Where it could be either, `on_doubt` is told the doubt with its cure, and the choice made.
        """
        if is_array(data) or isinstance(data, Mapping | PackedSequence):
            return data
        if not is_sequence(data):  # a graph is read as a batch, through any adapter
            return data if holds_tensors(data) and not is_readable(data) else None
        count = len(data)
        if count == 2 > self.most_arguments and is_uncuttable(data[0]) and is_array(data[1]):
            raise SubnetlapError(_LOOKS_LIKE_A_PAIR)
        if data and all(map(is_graph, data)) and count != self.arity:
            return None
        are_arrays = all(map(is_array, data))
        if are_arrays and count == self.arity:  # a DataLoader collates (x1, x2) into a list
            return data
        may_be_a_call = isinstance(data, tuple) and count <= self.most_arguments
        doubt = _BATCHES_OR_ARGUMENTS.format(count)
        if are_arrays and count > 1 and were_split(data):
            if may_be_a_call and len({x.shape for x in data}) == 1 and self._model_takes(data):
                warn(f"{doubt} It is read as batches, since it was split from one array.")
            return None
        are_alike = are_arrays and _are_alike(data)
        if may_be_a_call:
            if are_alike and count > self.arity == 1:
                if not self._model_takes(data):
                    raise SubnetlapError(doubt)
                on_doubt(doubt, "It is read as one call.")
            return data
        if are_arrays and count == 2 and data[0].shape[:1] == data[1].shape[:1]:
            if are_alike and not self._is_shaped_like_its_outputs(data[0]):
                return None
            if not are_alike or isinstance(data, tuple):
                raise SubnetlapError(_LOOKS_LIKE_A_PAIR)
            on_doubt(_LOOKS_LIKE_A_PAIR, "It is read as two batches of inputs.")
        return None

    def is_bare_input(self, data: UserValue) -> bool:
        """Whether the data is one call's arrays, with no place for targets."""
        are_arguments = type(data) is tuple and self._are_arguments(data)
        if not (_is_one_argument(data) or are_arguments):
            return False
        return not self.has_adapter or self._model_takes(data)

    def is_table_with_targets(self, data: UserValue) -> bool:
        """Whether the data is one table that the model cannot take, as with a column too many."""
        return is_table(data) and not self.has_adapter and not self._model_takes(data)

    def must_be_two_batches(self, data: UserValue) -> bool:
        """Whether the data is two arrays of inputs, which nobody would mean as `(x, y)`."""
        if not (has_items(data, 2) and all(map(is_array, data)) and _are_alike(data)):
            return False
        if were_split(data):
            return True
        are_unequal = isinstance(data, list) and data[0].shape[:1] != data[1].shape[:1]
        return are_unequal and not self._is_shaped_like_its_outputs(data[0])

    def has_targets(self, item: UserValue, labelling: Labelling) -> bool:
        """Whether one batch has targets. A malformed one does, as that error shows every form."""
        if self._are_arguments(item):  # or (x, y), if the model needs only x
            return len(item) == 2 and self._model_takes(item[0])
        if is_graph(item):
            return labels_in(item) is not None
        if isinstance(item, Mapping):
            item = item, item.get("labels")
        if has_items(item, 2):
            return labelling.are_targets(item[1])
        return not (has_items(item, 1) or _is_one_argument(item))

    def output_shape(self, inputs: object) -> tuple[int, ...] | None:
        """The shape of one example's output for such inputs; None if there is none to be had."""
        batch = make_batch(inputs)
        return self.model.output_shape(self.model.assign_roles(batch)) if len(batch) else None

    def _are_arguments(self, value: UserValue) -> bool:
        """Whether these are as many arrays as the fit's batches had for inputs."""
        has_arity = type(value) in PLAIN_SEQUENCES and len(value) == self.arity > 1
        return has_arity and all(map(_is_one_argument, value))

    def _model_takes(self, inputs: object) -> bool:
        try:
            batch = self.model.assign_roles(make_batch(inputs))
        except SubnetlapError:  # such as a frame that also has the targets
            return False
        return not len(batch) or self.model.output_shape(batch) is not None

    def _is_shaped_like_its_outputs(self, x: UserValue) -> bool:
        """Then targets would have the inputs' shape, but for axes of length one."""
        shape = self.output_shape(x)
        return shape is not None and _squeezed(shape) == _squeezed(x.shape[1:])


def refuse_doubt(doubt: str, choice: str) -> NoReturn:
    """An `on_doubt` for data that is fitted on, where a wrong choice would last."""
    raise SubnetlapError(doubt)


def is_readable(data: object) -> bool:
    """Whether a `for` loop can go through it."""
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def is_one_batch(data: UserValue, *, may_be_a_pair: bool) -> bool:
    """Whether `data` is a batch itself, where an iterable of them is expected."""
    if is_graph(data) or is_table(data) or isinstance(data, Mapping):
        return True
    if not may_be_a_pair or not has_items(data, 2):
        return False
    inputs, targets = data
    are_listed = type(targets) is list and all(map(np.isscalar, targets))
    return is_array(targets) or are_listed or _is_one_argument(inputs)


def are_two_batches(data: UserValue) -> bool:
    """Whether two arrays are both inputs, and not `(x, y)`, where targets may be left out."""
    if not (has_items(data, 2) and all(map(is_array, data)) and _are_alike(data)):
        return False
    if were_split(data) or data[0].shape[:1] != data[1].shape[:1]:
        return True
    if isinstance(data, list):
        raise SubnetlapError(
            "These two arrays may be one batch [inputs, targets], or two batches of inputs. Pass "
            "[(x, y)], or [(x1,), (x2,)]."
        )
    return False


def were_split(arrays: Sequence[UserValue]) -> bool:
    """Whether the arrays are consecutive rows of one array."""
    if any(map(is_table, arrays)):
        return False
    bases = [base_of(array) if isinstance(array, Tensor) else array.base for array in arrays]
    if any(base is None or base is not bases[0] for base in bases):
        return False
    if any(not array.ndim or array.ndim != axes_of(bases[0]) for array in arrays):
        return False
    spans = map(_span_in_base, arrays)
    return all(start + size == after for (start, size), (after, _) in pairwise(spans))


def _span_in_base(view: Tensor | np.ndarray) -> tuple[int, int]:
    """Where the view starts, and how far its rows reach from there."""
    if isinstance(view, Tensor):
        return int(view.storage_offset()), view.stride(0) * len(view)
    return view.ctypes.data, view.strides[0] * len(view)


def _is_one_argument(value: object) -> bool:
    return is_array(value) or isinstance(value, PackedSequence)


def _are_alike(arrays: Sequence[UserValue]) -> bool:
    # A frame has no single dtype.
    return len({(array.shape[1:], getattr(array, "dtype", None)) for array in arrays}) == 1


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
