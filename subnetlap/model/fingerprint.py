"""Telling whether a model still has the weights and buffers that a posterior was fitted on.

Version counters miss edits through `.data`, so this reads the values. They are summed on their own
device, as integers, which gives the same digest everywhere. Saved posteriors hold these digests:
the arithmetic here must never change. Once a model has matched them, a quicker hash of the same
values shows that it still does.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..errors import SubnetlapError
from ..support.checksums import sums_of_blocks
from ..support.devices import require_values
from ..support.fast_hash import fast_hash
from ..support.torch_internals import COMPILED_CHILD, non_persistent_buffers
from .inventory import Inventory

_WRAPPERS = (COMPILED_CHILD, "module")


@dataclass(frozen=True)
class Fingerprint:
    architecture: str  # names and shapes of the parameters
    values: str  # dtypes and contents of the parameters and buffers
    # A digest by name, with the size too for a non-persistent buffer. Older files have none.
    tensors: Mapping[str, str] = field(default_factory=dict, compare=False)
    # The names and the glance of the model that last matched.
    _matched: list[tuple[list[str], bytes]] = field(default_factory=list, compare=False)

    @classmethod
    def of(cls, model: nn.Module) -> "Fingerprint":
        layout = [(bare_name(name), list(p.shape)) for name, p in model.named_parameters()]
        state = dict(_state(model))
        sums = sums_of_blocks(list(state.values()))
        values = hashlib.sha256(" ".join(str(tensor.dtype) for tensor in state.values()).encode())
        values.update(b"".join(sums))
        transient, tensors = _non_persistent(model), {}
        for (name, tensor), own in zip(state.items(), sums, strict=True):
            digest = hashlib.sha256(str(tensor.dtype).encode() + own).hexdigest()[:12]
            key = bare_name(name)
            while key in tensors:  # a module of the user's own may be named like a wrapper's
                key += "'"
            tensors[key] = f"{digest} {tensor.numel()}" if name in transient else digest
        return cls(hashlib.sha256(repr(layout).encode()).hexdigest(), values.hexdigest(), tensors)

    def changed_since(self, found: Inventory) -> str | None:
        """`changed_in` for the model as it is now. Every value is read, once if all is well."""
        state = dict(_values([*found.named_parameters, *found.named_buffers]))
        if (seen := (list(state), fast_hash(list(state.values())))) in self._matched:
            return None
        if (changed := self.changed_in(Fingerprint.of(found.model))) is None:
            self._matched[:] = [seen]
        return changed

    def changed_in(self, now: "Fingerprint") -> str | None:
        """What has changed, in words; None if nothing has, or only caches.

        A module's non-persistent buffers are taken for a cache if one of them has changed size.
        """
        if self == now:
            return None
        if not self.tensors:
            return "its file does not say which"
        pairs = {name: (self.tensors.get(name), now.tensors.get(name)) for name in self.tensors}
        pairs |= {name: (None, own) for name, own in now.tensors.items() if name not in pairs}
        differing = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        sizes = {
            name: {digest and digest.partition(" ")[2] for digest in pair}
            for name, pair in differing.items()
            if all(digest is None or " " in digest for digest in pair)
        }
        grown = {name.rpartition(".")[0] for name, both in sizes.items() if len(both) > 1}
        names = [n for n in differing if n not in sizes or n.rpartition(".")[0] not in grown]
        if not names:
            return None if self.architecture == now.architecture else "the parameters' shapes"
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def bare_name(name: str) -> str:
    """A tensor's name without what torch.compile and the data-parallel wrappers add."""
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def check_finite_weights(model: nn.Module) -> None:
    """Refuse NaN anywhere, and infinity in a parameter. A buffer may be a mask that holds −∞."""
    floats = [(name, tensor) for name, tensor in _state(model) if tensor.is_floating_point()]
    floats = [(name, tensor) for name, tensor in floats if tensor.element_size() > 1]
    if not floats:
        return
    device = floats[0][1].device
    finite = torch.stack([tensor.sum().isfinite().to(device) for _, tensor in floats]).tolist()
    buffers = {name for name, _ in model.named_buffers()}
    for (name, tensor), fine in zip(floats, finite, strict=True):
        if not fine and (tensor.isnan() if name in buffers else ~tensor.isfinite()).any():
            raise SubnetlapError(f"The model's {name} holds NaN or infinity; load finite weights.")


def _non_persistent(model: nn.Module) -> set[str]:
    return {
        f"{path}.{name}" if path else name
        for path, module in model.named_modules()
        for name in non_persistent_buffers(module)
    }


def _state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return _values([*model.named_parameters(), *model.named_buffers()])


def _values(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in named:
        require_values(name, tensor)
        tensor = tensor.detach()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if tensor.is_quantized or (type(tensor) is not Tensor and hasattr(tensor, "dequantize")):
            tensor = tensor.dequantize()
        yield name, tensor
