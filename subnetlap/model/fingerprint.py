"""Telling whether a model still has the weights and buffers that a posterior was fitted on.

Version counters miss edits through `.data`, so this reads the values. They are summed on their own
device, as integers, which gives the same digest everywhere. Saved posteriors hold these digests:
the arithmetic here must never change. Once a model has matched them, a quicker hash of the same
values shows that it still does.
"""

import hashlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import SubnetlapError, in_brief
from ..support.checksums import sums_of_blocks
from ..support.devices import require_values
from ..support.fast_hash import fast_hash
from ..support.torch_internals import COMPILED_CHILD, non_persistent_buffers
from .inventory import Inventory

_WRAPPERS = (COMPILED_CHILD, "module")


class Match(NamedTuple):
    """A live model that has passed for the one that was fitted."""

    model: int  # its id
    digest: Hashable  # from `quick_digest`
    attributes: int  # the signature of its snapshot
    unread: tuple[str, ...]  # tensors that differ, which is no change so long as nothing reads them


@dataclass(frozen=True)
class Fingerprint:
    """Digests of a model's parameters and buffers, which are the same on every device.

    Tensors go by the names of `named_tensors`. Older files lack all but the first two fields.
    """

    architecture: str  # names and shapes of the parameters
    values: str  # dtypes and contents of the parameters and buffers
    # A digest by name, with the size too for a non-persistent buffer.
    tensors: Mapping[str, str] = field(default_factory=dict, compare=False)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict, compare=False)  # parameters'
    # Those that the fit does not depend on: it never read them, or they are caches that it set.
    idle: frozenset[str] = field(default=frozenset(), compare=False)
    # The model that last passed for this one, once there is any. A changed copy begins without.
    matched: list[Match] = field(default_factory=list, compare=False, init=False)

    @classmethod
    def of(cls, model: nn.Module) -> "Fingerprint":
        """Read every value of the model."""
        state = _dense_values(model.named_parameters(), model.named_buffers())
        checksums = sums_of_blocks(list(state.values()))
        values = hashlib.sha256(" ".join(str(tensor.dtype) for tensor in state.values()).encode())
        values.update(b"".join(checksums))
        transient = _non_persistent(model)
        tensors = {}
        for key, name, checksum in zip(_keys(state), state, checksums, strict=True):
            digest = hashlib.sha256(str(state[name].dtype).encode() + checksum).hexdigest()[:12]
            tensors[key] = f"{digest} {state[name].numel()}" if name in transient else digest
        shapes = _parameter_shapes(model)
        return cls(architecture_of(shapes), values.hexdigest(), tensors, shapes)

    def with_idle(self, idle: frozenset[str]) -> "Fingerprint":
        """The same digests, for a fit that does not depend on these tensors."""
        return self if idle == self.idle else replace(self, idle=idle)

    def is_transient(self, name: str) -> bool:
        """Whether this names a non-persistent buffer."""
        return " " in self.tensors.get(name, "")

    def differing(self, now: "Fingerprint") -> list[str]:
        """The tensors that differ in a later fingerprint, or that only one of the two has.

        A module's non-persistent buffers are taken for a cache if one of them has changed size.
        """
        names = []
        transient_modules = {}  # by the name of a non-persistent buffer that differs
        caching_modules = set()
        for name in {**self.tensors, **now.tensors}:
            digests = {self.tensors.get(name), now.tensors.get(name)}
            if len(digests) == 1:
                continue
            names.append(name)
            sizes = {digest and digest.partition(" ")[2] for digest in digests}
            if "" not in sizes:
                transient_modules[name] = name.rpartition(".")[0]
                if len(sizes) > 1:
                    caching_modules.add(transient_modules[name])
        return [name for name in names if transient_modules.get(name) not in caching_modules]

    def changed_in(self, now: "Fingerprint") -> str | None:
        """Say which tensors differ in a later fingerprint; None if none do, or only caches."""
        if self == now:
            return None
        if not self.tensors:
            return "its file does not say which"
        names = self.differing(now)
        if names:
            return in_brief(names)
        return None if self.architecture == now.architecture else "the parameters' shapes"


def architecture_of(shapes: Mapping[str, Sequence[int]]) -> str:
    """The digest of the parameters' shapes by name, in their order."""
    layout = [(key.rstrip("'"), list(shape)) for key, shape in shapes.items()]
    return hashlib.sha256(repr(layout).encode()).hexdigest()


def architecture_of_model(model: nn.Module) -> str:
    """The `architecture` of the model's fingerprint, for which no value is read."""
    return architecture_of(_parameter_shapes(model))


def quick_digest(inventory: Inventory) -> Hashable:
    """What stays equal, within one process, while the model's tensors and their names do."""
    state = _dense_values(inventory.named_parameters, inventory.named_buffers)
    return tuple(state), fast_hash(list(state.values()))


def named_tensors(inventory: Inventory) -> dict[str, Tensor]:
    """The parameters and then the buffers, each under a bare name of its own."""
    named = dict(chain(inventory.named_parameters, inventory.named_buffers))
    return dict(zip(_keys(named), named.values(), strict=True))


def _parameter_shapes(model: nn.Module) -> dict[str, list[int]]:
    named = dict(model.named_parameters())
    return {key: list(named[name].shape) for key, name in zip(_keys(named), named, strict=True)}


def _keys(names: Iterable[str]) -> list[str]:
    keys: dict[str, None] = {}
    for key in map(bare_name, names):
        while key in keys:  # a module of the user's own may be named like a wrapper's
            key += "'"
        keys[key] = None
    return list(keys)


def bare_name(name: str) -> str:
    """A tensor's name without what torch.compile and the data-parallel wrappers add."""
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def check_finite_weights(model: nn.Module) -> None:
    """Refuse NaN anywhere, and infinity in a parameter. A buffer may be a mask that holds −∞."""
    state = _dense_values(model.named_parameters(), model.named_buffers())
    floats = [(name, t) for name, t in state.items() if t.is_floating_point() and t.itemsize > 1]
    if not floats:
        return
    device = floats[0][1].device
    finite = torch.stack([tensor.sum().isfinite().to(device) for _, tensor in floats]).tolist()
    buffers = {name for name, _ in model.named_buffers()}
    for (name, tensor), sum_is_finite in zip(floats, finite, strict=True):
        if sum_is_finite:
            continue
        refused = tensor.isnan() if name in buffers else ~tensor.isfinite()
        if refused.any():
            raise SubnetlapError(f"The model's {name} holds NaN or infinity; load finite weights.")


def _non_persistent(model: nn.Module) -> set[str]:
    return {
        f"{path}.{name}" if path else name
        for path, module in model.named_modules()
        for name in non_persistent_buffers(module)
    }


def _dense_values(*named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors by name, with sparse and quantised ones written out."""
    values = {}
    for name, tensor in chain(*named):
        require_values(name, tensor)
        tensor = tensor.detach()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if tensor.is_quantized or (type(tensor) is not Tensor and hasattr(tensor, "dequantize")):
            tensor = tensor.dequantize()
        values[name] = tensor
    return values
