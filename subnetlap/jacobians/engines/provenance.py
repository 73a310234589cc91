"""Which tensors of a forward pass come from the examples, and which from the weights alone.

Lengths alone cannot tell: `tokens.expand(4, -1)` may be for four examples or for four attention
heads. So a call is compared with those of the pass on one example, by its outline (the function and
its arguments' sizes), and is the batch's if it has grown since.

These are guesses about speed. The rows are exact whenever the guards pass.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from weakref import WeakValueDictionary

from torch import Tensor

from ...model.interceptor import Args, Kwargs, TorchFunction
from ...model.writes import works_in_place

# Of their other arguments, these read no values.
CONVERSIONS = frozenset({"to", "type_as", "view_as", "reshape_as"})
FACTORIES = frozenset({"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"})
REPETITIONS = frozenset({"repeat", "tile", "repeat_interleave", "stack", "cat"})
_TILINGS = REPETITIONS | {"expand", "broadcast_to"}
_SEQUENCES = (tuple, list)


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """The tensors among the values, and in any tuples and lists among them."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, _SEQUENCES):
            tensors += tensors_in(value)
    return tensors


class Call:
    """One call of a torch function."""

    __slots__ = ("args", "func", "kwargs", "name", "tensors")

    def __init__(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self.name: str = getattr(func, "__name__", "")
        read = (*args, *kwargs.values()) if kwargs else args
        if self.name in CONVERSIONS:
            read = args[:1]
        elif self.name in FACTORIES:
            read = read[1:]
        self.tensors = tensors_in(read)  # those whose values it reads

    def made(self, result: object) -> list[Tensor]:
        """The tensors that the call made or filled, given what it returned."""
        return tensors_in(self.args[:1] if self.name == "__setitem__" else (result,))

    def outline(self, weights: Mapping[int, int], shapes: Mapping[int, Sequence[int]] = {}) -> int:
        """A hash of the function and of its arguments' sizes.

        By their ids, `weights` has the parameters' positions, and `shapes` any other shapes to use.
        """

        def sizes(value: object) -> object:
            if isinstance(value, Tensor):
                if id(value) in weights or value.is_nested:
                    return weights.get(id(value))
                return tuple(shapes.get(id(value), value.shape))
            if isinstance(value, _SEQUENCES):
                return tuple(map(sizes, value))
            if isinstance(value, slice):
                return sizes((value.start, value.stop))
            return value if isinstance(value, int) else None

        args = self.args[:1] if self.name in CONVERSIONS else self.args
        return hash((self.name, sizes(args), sizes(tuple(self.kwargs.values()))))


class Provenance:
    """Follows one pass. `outlines` are those of the calls that one example led to."""

    def __init__(
        self,
        examples: int,
        outlines: Collection[int],
        constants: Sequence[Tensor],
        sentinels: Mapping[int, Tensor],
    ) -> None:
        self.examples = examples
        self._outlines = outlines
        self._positions = {id(w): at for at, w in (*enumerate(constants), *sentinels.items())}
        self._from_weights = {id(sentinel): sentinel for sentinel in sentinels.values()}
        # Only those that need no gradient. One that does is from the weights or from the examples.
        self._from_examples: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.largest_derived = 0  # elements of any derived weight, or of what one was made from

    def from_weights(self, value: object) -> bool:
        """Whether the value is a selected tensor or a derived weight."""
        return id(value) in self._from_weights

    def from_examples(self, tensor: Tensor) -> bool:
        """Whether the tensor depends on the model's input."""
        if id(tensor) in self._from_weights:
            return False
        return tensor.requires_grad or id(tensor) in self._from_examples

    def has_grown(self, call: Call) -> bool:
        """Whether the sizes of a call on weights and constants follow the batch's."""
        if self.examples == 1:
            return False
        if call.name not in _TILINGS and all(map(self.from_weights, call.tensors)):
            return False
        if not self.was_seen(call):
            return True
        # One table may be looked up at 4 positions, and also once for each of 4 examples.
        constants = self._operands(call)
        if not self._was_seen_smaller(call, constants, axis=0):
            return False
        by_example = [tensor.reshape(self.examples, -1) for tensor in constants]
        return all((rows == rows[0]).all() for rows in by_example)

    def was_seen(self, call: Call, shapes: Mapping[int, Sequence[int]] = {}) -> bool:
        """Whether one example led to this call, or to it with other `shapes`, by tensors' ids."""
        return call.outline(self._positions, shapes) in self._outlines

    def is_time_first(self, call: Call) -> bool:
        """Whether the tensors that a call gets from the examples have those on axis 1."""
        operands = self._operands(call)
        operands = [tensor for tensor in operands if self.from_examples(tensor)] or operands
        on_second_axis = self._was_seen_smaller(call, operands, axis=1)
        return on_second_axis and not self._was_seen_smaller(call, operands, axis=0)

    def _operands(self, call: Call) -> list[Tensor]:
        return [
            t for t in call.tensors if id(t) not in self._positions and not self.from_weights(t)
        ]

    def _was_seen_smaller(self, call: Call, tensors: Sequence[Tensor], axis: int) -> bool:
        """Whether one example led to this call, with its share of that axis of `tensors`."""
        if self.examples == 1 or not tensors:
            return False
        if any(t.ndim <= axis or t.is_nested or t.shape[axis] % self.examples for t in tensors):
            return False
        shapes = {id(tensor): list(tensor.shape) for tensor in tensors}
        for shape in shapes.values():
            shape[axis] //= self.examples
        return self.was_seen(call, shapes)

    def note_input(self, tensor: Tensor) -> None:
        """Mark one of the model's inputs."""
        self._from_examples[id(tensor)] = tensor

    def note_from_examples(self, call: Call, result: object) -> None:
        """Mark what a call on the examples made."""
        for tensor in call.made(result):
            if id(tensor) in self._from_weights and works_in_place(call.func, call.kwargs):
                del self._from_weights[id(tensor)]
            if not tensor.requires_grad and id(tensor) not in self._positions:
                self._from_examples[id(tensor)] = tensor

    def note_derived(self, call: Call, result: object) -> bool:
        """Mark what a call on weights and constants made. False if none of it has a gradient."""
        made = [tensor for tensor in call.made(result) if not tensor.is_leaf]
        if made:
            self._from_weights |= {id(tensor): tensor for tensor in made}
            sizes = [tensor.numel() for tensor in (*made, *filter(self.from_weights, call.tensors))]
            self.largest_derived = max(self.largest_derived, *sizes)
        return bool(made)
