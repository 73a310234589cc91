"""Which weights of a model are uncertain."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from .errors import SubnetlapError, UnsupportedModelError
from .support.devices import CPU, convert_like, float64_device, send
from .support.lock import locked
from .support.torch_internals import is_quantised
from .types import Indices

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True, eq=False)
class TensorPart:
    """The selected entries of one parameter tensor."""

    position: int  # in model.parameters()
    name: str
    shape: tuple[int, ...]
    entries: Tensor | None  # ascending flat indices into the tensor; None stands for all
    columns: slice | Tensor  # where those entries lie on the S axis

    @property
    def size(self) -> int:
        """How many entries the whole tensor has."""
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        """The name of the module that owns the tensor."""
        return self.name.rpartition(".")[0]

    @property
    def count(self) -> int:
        """How many entries are selected."""
        return self.size if self.entries is None else len(self.entries)

    def flat_indices(self, device: torch.device = CPU) -> Tensor:
        """The selected entries' ascending indices into the flattened tensor, (count,)."""
        if self.entries is None:
            return torch.arange(self.size, device=device)
        return self.entries.to(device)

    @cached_property
    def coordinates(self) -> list[Tensor]:
        """The entries' index on each axis of the tensor, (count,) each."""
        flat = self.flat_indices() if self.entries is None else self.entries
        axes = []
        for size in reversed(self.shape):
            axes.append(flat % size)
            flat = flat // size
        return axes[::-1]

    def to(self, device: torch.device, rows_on: torch.device | None = None) -> "TensorPart":
        """The part with its entries on `device`, and its columns where the rows are summed."""
        entries = None if self.entries is None else send(self.entries, device)
        columns = self.columns
        if isinstance(columns, Tensor):
            columns = send(columns, float64_device(rows_on or device))
        if entries is self.entries and columns is self.columns:
            return self
        return replace(self, entries=entries, columns=columns)

    def pick(self, flat: Tensor) -> Tensor:
        """Take the selected entries of flattened tensors: (..., size) -> (..., count)."""
        return flat if self.entries is None else flat.index_select(-1, self.entries.to(flat.device))

    def put(self, tensor: Tensor, values: Tensor) -> Tensor:
        """A copy of `tensor` with `values` (count,) at the selected entries."""
        values = convert_like(values, tensor)
        if self.entries is not None:
            values = tensor.reshape(-1).index_put((self.entries.to(tensor.device),), values)
        return values.reshape(self.shape)


class Subnet:
    """S of a model's P weights, in a fixed order that every S axis follows.

    Make one with `Subnet.from_indices`, `Subnet.whole` or a selector from `subnetlap.select`. It
    holds no weights, so it serves any model with the same parameter shapes. `len` gives S.

    >>> print(sl.Subnet.from_indices(nn.Linear(3, 2), [0, 1, 7]))
    Subnet: 3 of 8 weights
      weight  2 of 6
      bias    1 of 2
    """

    def __init__(self, shapes: Shapes, parts: Sequence[TensorPart]) -> None:
        self._shapes = shapes
        self._parts = tuple(parts)
        self._length = sum(part.count for part in parts)

    @classmethod
    def from_indices(cls, model: nn.Module, indices: Indices) -> "Subnet":
        """Flat indices into `parameters_to_vector(model.parameters())`, or a mask of length P.

        Frozen tensors count like any other. The order given is kept.

        >>> model = nn.Linear(3, 2)
        >>> len(sl.Subnet.from_indices(model, [7, 0, 2]))
        3
        >>> sl.Subnet.from_indices(model, torch.arange(8) >= 6).counts
        {'bias': 2}
        """
        shapes = parameter_shapes(model)
        starts = _starts(shapes)
        flat = _checked_indices(indices, starts[-1])
        order = None if bool(np.all(flat[1:] > flat[:-1])) else np.argsort(flat, kind="stable")
        ascending = flat if order is None else flat[order]
        repeats = ascending[1:][ascending[1:] == ascending[:-1]]
        if len(repeats):
            raise SubnetlapError(
                f"Index {repeats[0]} is repeated; give each of 0..{starts[-1] - 1} at most once."
            )
        bounds = np.searchsorted(ascending, starts).tolist()
        parts = []
        with torch.inference_mode(False):
            for position, (name, shape) in enumerate(shapes):
                low, high = bounds[position : position + 2]
                if low == high:
                    continue
                entries = None
                if high - low < math.prod(shape):
                    entries = torch.from_numpy(ascending[low:high] - starts[position])
                columns = slice(low, high) if order is None else torch.from_numpy(order[low:high])
                parts.append(TensorPart(position, name, shape, entries, columns))
        return bind(cls(shapes, parts), model)

    @classmethod
    def whole(cls, model: nn.Module) -> "Subnet":
        """All P weights, with no table of indices.

        >>> len(sl.Subnet.whole(nn.Linear(3, 2)))
        8
        """
        return of_tensors(model, range(len(parameter_shapes(model))))

    def __len__(self) -> int:
        return self._length

    @property
    def indices(self) -> Tensor:
        """The flat indices in the subnet's order, (S,) int64 on the CPU.

        >>> sl.Subnet.from_indices(nn.Linear(3, 2), [7, 0, 2]).indices
        tensor([7, 0, 2])
        """
        starts = _starts(self._shapes)
        indices = torch.empty(len(self), dtype=torch.int64, device=CPU)
        for part in self._parts:
            indices[part.columns] = part.flat_indices() + starts[part.position]
        return indices

    @property
    def counts(self) -> dict[str, int]:
        """How many weights are selected in each tensor that has any.

        >>> sl.Subnet.from_indices(nn.Linear(3, 2), [7, 0, 2]).counts
        {'weight': 2, 'bias': 1}
        """
        return {part.name: part.count for part in self._parts}

    @locked()
    def split(self, model: nn.Module) -> tuple[Tensor, dict[str, Tensor]]:
        """A copy θ (S,) of the selected weights, and every parameter, detached, by name.

        Warning:
            Only θ is a copy. The tensors by name share their memory with the model's.

        >>> model = nn.Linear(3, 2)
        >>> theta, rest = sl.Subnet.from_indices(model, [6, 7]).split(model)
        >>> torch.equal(theta, model.bias), list(rest)
        (True, ['weight', 'bias'])
        """
        rest = {name: weight.detach() for name, weight in model.named_parameters()}
        parts = bind(self, model)._parts
        values = [part.pick(rest[part.name].reshape(-1)) for part in parts]
        return assemble(parts, [value.to(values[0].device) for value in values]), rest

    def combine(self, theta: Tensor, rest: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parameters for `torch.func.functional_call`, differentiable in θ (S,).

        `rest` comes from `split`, and is left as it is.

        >>> model, x = nn.Linear(3, 2), torch.randn(4, 3)
        >>> biases = sl.Subnet.from_indices(model, [6, 7])
        >>> theta, rest = biases.split(model)
        >>> f = torch.func.functional_call(model, biases.combine(theta + 1, rest), x)
        >>> torch.allclose(f, model(x) + 1, atol=1e-5)
        True
        """
        if theta.shape != (len(self),):
            raise SubnetlapError(f"theta must have shape ({len(self)},), not {tuple(theta.shape)}.")
        names = list(rest)
        combined = dict(rest)
        for part in self._parts:
            name = part.name if part.name in rest else names[part.position]
            combined[name] = part.put(rest[name], theta[part.columns])
        return combined

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Subnet) or hash(self) != hash(other):
            return False
        if _without_names(self._shapes) != _without_names(other._shapes):
            return False
        parts = self._parts + other._parts
        whole = all(part.entries is None and isinstance(part.columns, slice) for part in parts)
        return whole or self is other or torch.equal(self.indices, other.indices)

    def __hash__(self) -> int:
        return hash(tuple((part.position, part.count) for part in self._parts))

    def __repr__(self) -> str:
        width = max(len(part.name) for part in self._parts)
        lines = [f"  {part.name:<{width}}  {part.count:,} of {part.size:,}" for part in self._parts]
        title = f"Subnet: {len(self):,} of {_starts(self._shapes)[-1]:,} weights"
        return "\n".join([title, *lines])


def parts_of(subnet: Subnet) -> tuple[TensorPart, ...]:
    """A subnet's parts, in the order of `model.parameters()`. This is no public interface."""
    return subnet._parts


def tensor_count(subnet: Subnet) -> int:
    """How many parameter tensors the subnet's model has. This is no public interface."""
    return len(subnet._shapes)


@locked()
def parameter_shapes(model: nn.Module) -> Shapes:
    """Each parameter's name and shape. It refuses what is no model, or has no weights yet."""
    if not isinstance(model, nn.Module):
        raise SubnetlapError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    named = list(model.named_parameters())
    if any(nn.parameter.is_lazy(weight) for _, weight in named):
        raise SubnetlapError("The model has lazy parameters; call it once to create them.")
    if not any(weight.numel() for _, weight in named):
        raise SubnetlapError(f"The model has no parameters to select.{quantised_hint(model)}")
    return tuple((name, tuple(weight.shape)) for name, weight in named)


def weight_count(model: nn.Module) -> int:
    """The number P of all the model's weights."""
    return _starts(parameter_shapes(model))[-1]


def quantised_hint(model: nn.Module) -> str:
    """A sentence to add to an error if the model has quantised layers, or else nothing."""
    if any(map(is_quantised, model.modules())):
        return " Its quantised layers have no differentiable weights; use the float model."
    return ""


def of_tensors(model: nn.Module, positions: Sequence[int]) -> Subnet:
    """The subnet of whole tensors, given by their ascending positions in `model.parameters()`."""
    shapes = parameter_shapes(model)
    parts = []
    low = 0
    for position in positions:
        name, shape = shapes[position]
        size = math.prod(shape)
        if size:
            parts.append(TensorPart(position, name, shape, None, slice(low, low + size)))
            low += size
    return bind(Subnet(shapes, parts), model)


@locked()
def bind(subnet: Subnet | Indices, model: nn.Module) -> Subnet:
    """Check a subnet, or indices, against a model, and return it under that model's names."""
    if not isinstance(subnet, Subnet):
        return Subnet.from_indices(model, subnet)
    shapes = parameter_shapes(model)
    if _without_names(shapes) != _without_names(subnet._shapes):
        raise SubnetlapError(
            "The subnet was made for a model with other parameter shapes; select it on this one."
        )
    weights = list(model.parameters())
    for part in subnet._parts:
        weight = weights[part.position]
        if not is_plain_float(weight):
            raise UnsupportedModelError(
                f"{part.name} is quantised or not a plain floating-point tensor ({weight.dtype}, "
                f"{type(weight).__name__}), so it has no usable gradient. Leave it out of the "
                "subnet, or use the float model."
            )
    if shapes == subnet._shapes:
        return subnet
    return Subnet(shapes, [replace(part, name=shapes[part.position][0]) for part in subnet._parts])


def is_plain_float(weight: Tensor) -> bool:
    """Whether a weight is a dense, unquantised floating-point tensor of at least 16 bits."""
    plain = type(weight.detach()) is Tensor and weight.layout == torch.strided
    return plain and weight.is_floating_point() and weight.element_size() > 1


def assemble(parts: Sequence[TensorPart], values: Sequence[Tensor]) -> Tensor:
    """Join one (..., count) tensor per part into a new (..., S) one, in the subnet's order."""
    joined = torch.cat(list(values), dim=-1)
    if isinstance(parts[0].columns, slice):
        return joined
    columns = torch.cat([part.columns for part in parts if isinstance(part.columns, Tensor)])
    return joined.index_select(-1, columns.to(joined.device).argsort())


def _without_names(shapes: Shapes) -> list[tuple[int, ...]]:
    return [shape for _, shape in shapes]


def _starts(shapes: Shapes) -> list[int]:
    """The flat index of each tensor's first weight, and last the number of all weights."""
    return [0, *accumulate(math.prod(shape) for _, shape in shapes)]


def _checked_indices(indices: Indices, total: int) -> np.ndarray:
    valid = f"the valid range is 0..{total - 1}, as the model has {total} weights"
    if isinstance(indices, Tensor):
        indices = indices.detach().to(CPU)
        indices = (indices.double() if indices.is_floating_point() else indices).numpy()
    flat = np.asarray(indices)
    if flat.size == 0:
        raise SubnetlapError(f"The indices are empty; select at least one weight ({valid}).")
    if flat.ndim != 1 or flat.dtype.kind not in "biu":
        raise SubnetlapError(
            "A subnet must be a Subnet, a 1-D array of integer indices or a boolean mask; "
            f"got {type(indices).__name__} of {flat.dtype} with shape {flat.shape}."
        )
    if flat.dtype.kind == "b":
        if len(flat) != total:
            raise SubnetlapError(
                f"The mask has {len(flat)} entries; it needs {total}, one a weight."
            )
        return _checked_indices(np.flatnonzero(flat), total)
    for extreme in (flat.min(), flat.max()):
        if not 0 <= int(extreme) < total:
            kind = "negative" if extreme < 0 else "out of range"
            raise SubnetlapError(f"Index {extreme} is {kind}; {valid}.")
    return flat.astype(np.int64, copy=False)
