"""The Gaussian prior over the selected weights."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from ..errors import SubnetlapError
from ..model.fingerprint import bare_name
from ..structures.per_weight import PerWeight, one_if_equal
from ..subnet import Subnet, TensorPart, parts_of, weight_count
from ..support.lock import locked
from ..support.numbers import check_values, host_values
from ..types import Numbers, PriorValues


@dataclass(frozen=True, eq=False)
class Prior:
    """Independent Gaussians, with a mean and a precision for each selected weight."""

    precision: PerWeight
    mean: PerWeight
    patterns: tuple[str, ...] = ()  # each tensor's key, if the precision was given as a mapping

    @classmethod
    def of(
        cls, model: nn.Module, subnet: Subnet, precision: PriorValues, mean: PriorValues
    ) -> "Prior":
        """Read the user's `prior_precision` and `prior_mean` for this subnet."""
        precisions, patterns = _read("prior_precision", precision, model, subnet)
        return cls(precisions, _read("prior_mean", mean, model, subnet)[0], patterns)

    def changed(
        self,
        model: nn.Module,
        subnet: Subnet,
        precision: PriorValues | None,
        mean: PriorValues | None,
    ) -> "Prior":
        """This prior with the user's new precision or mean. None keeps the present one."""
        prior = self
        if precision is not None:
            precisions, patterns = _read("prior_precision", precision, model, subnet)
            prior = Prior(precisions, self.mean, patterns)
        if mean is not None:
            prior = replace(prior, mean=_read("prior_mean", mean, model, subnet)[0])
        return prior

    def scaled(self, factor: float | Tensor) -> "Prior":
        """The prior with its precision times one number, or (tensors,) with one for each."""
        return replace(self, precision=self.precision.scaled(factor))

    def group_names(self) -> list[str]:
        """Each tensor's prior group, which is tuned as one: its pattern, or else its layer."""
        return list(self.patterns) or [part.module for part in self.precision.parts]

    def penalties(self, theta: Tensor) -> Tensor:
        """(θ − mean)ᵀ diag(precision) (θ − mean) within each tensor, (tensors,)."""
        sums = [
            (theta[part.columns].double() - mean).square_().mul_(precision).sum()
            for (part, precision), mean in zip(self.precision, self.mean.values, strict=True)
        ]
        return torch.stack(sums)


def check_prior_values(name: str, value: PriorValues, model: nn.Module) -> None:
    """Refuse a value of the argument `name` that is wrong for any subnet."""
    check_values(name, _without_buffers(value, model) if isinstance(value, Mapping) else value)


def per_weight(name: str, value: PriorValues, subnet: Subnet) -> PerWeight:
    """Read the argument `name`, which is one number or one for each of the subnet's weights."""
    check_values(name, value)
    values = host_values(name, value)
    if values.numel() == 1:
        values = values.reshape(())
    elif values.shape != (len(subnet),):
        raise SubnetlapError(
            f"{name} has shape {tuple(values.shape)}; give one number, one for each of the "
            f"subnet's {len(subnet)} weights or of all the model's, or a mapping from names."
        )
    return PerWeight.of(parts_of(subnet), values)


def _read(
    name: str, value: PriorValues, model: nn.Module, subnet: Subnet
) -> tuple[PerWeight, tuple[str, ...]]:
    """The values, and for a mapping the key that each tensor took."""
    check_prior_values(name, value, model)
    if isinstance(value, Mapping):
        values = _without_buffers(value, model)
        parts = parts_of(subnet)
        keys = _keys(name, values, model, subnet)
        pairs = zip(keys, parts, strict=True)
        return PerWeight(parts, [_of_part(name, key, values[key], p) for key, p in pairs]), keys
    flat = host_values(name, value)
    if flat.shape == (weight_count(model),) != (len(subnet),):
        flat = flat[subnet.indices]
    return per_weight(name, flat, subnet), ()


@locked()
def _without_buffers(values: Mapping[str, Numbers], model: nn.Module) -> Mapping[str, Numbers]:
    """A state dict holds more than the weights."""
    if not any(isinstance(value, Tensor) and value.ndim for value in values.values()):
        return values
    buffers = {bare_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    return {
        key: value
        for key, value in values.items()
        if bare_name(key) not in buffers and key.rpartition(".")[2] != "_extra_state"
    }


@locked()
def _keys(
    name: str, values: Mapping[str, Numbers], model: nn.Module, subnet: Subnet
) -> tuple[str, ...]:
    """A tensor's own name counts first, and then the first pattern for it or for its modules."""
    # A shared weight answers to each of its names, with or without a wrapper's prefix.
    by_weight: defaultdict[int, list[str]] = defaultdict(list)
    for alias, weight in model.named_parameters(remove_duplicate=False):
        by_weight[id(weight)] += [alias, bare_name(alias)]
    by_position = list(by_weight.values())
    known = {alias for aliases in by_position for alias in aliases}
    patterns = [key for key in values if key not in known]
    keys = []
    for part in parts_of(subnet):
        aliases = by_position[part.position]
        matches = [alias for alias in aliases if alias in values]
        matches += [key for key in patterns if any(_matches(alias, key) for alias in aliases)]
        if not matches:
            raise SubnetlapError(f"{name} has no value for {part.name}; add it, or a '*' entry.")
        keys.append(matches[0])
    for key in patterns:
        if not any(_matches(alias, key) for alias in known):
            raise SubnetlapError(f"{name} names {key!r}, but the model has no such tensor.")
    return tuple(keys)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _of_part(name: str, key: str, value: Numbers, part: TensorPart) -> Tensor:
    values = host_values(name, value)
    if values.numel() == 1:
        return values.reshape(())
    if values.shape != part.shape:
        raise SubnetlapError(
            f"{name}[{key!r}] must be one number, or have the shape of {part.name}, {part.shape}."
        )
    return one_if_equal(part.pick(values.flatten()))
