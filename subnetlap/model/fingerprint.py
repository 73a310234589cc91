"""Telling whether a model still has the weights and buffers that a posterior was fitted on.

Version counters miss edits through `.data`, so this reads the values. They are summed on their own
device, as integers, which gives the same digest everywhere. Saved posteriors hold these digests:
the arithmetic here must never change. Once a model has matched them, a quicker hash of the same
values shows that it still does.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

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
    """Digests of a model's parameters and buffers, which are the same on every device."""

    architecture: str  # names and shapes of the parameters
    values: str  # dtypes and contents of the parameters and buffers
    # A digest by name, with the size too for a non-persistent buffer. Older files have none.
    tensors: Mapping[str, str] = field(default_factory=dict, compare=False)
    # The names and the fast hash of the model that last matched.
    _matched: list[tuple[list[str], bytes]] = field(default_factory=list, compare=False)

    @classmethod
    def of(cls, model: nn.Module) -> "Fingerprint":
        """Read every value of the model."""
        layout = [(bare_name(name), list(p.shape)) for name, p in model.named_parameters()]
        state = _dense_values(model.named_parameters(), model.named_buffers())
        checksums = sums_of_blocks(list(state.values()))
        values = hashlib.sha256(" ".join(str(tensor.dtype) for tensor in state.values()).encode())
        values.update(b"".join(checksums))
        transient = _non_persistent(model)
        tensors = {}
        for (name, tensor), checksum in zip(state.items(), checksums, strict=True):
            digest = hashlib.sha256(str(tensor.dtype).encode() + checksum).hexdigest()[:12]
            key = bare_name(name)
            while key in tensors:  # a module of the user's own may be named like a wrapper's
                key += "'"
            tensors[key] = f"{digest} {tensor.numel()}" if name in transient else digest
        return cls(hashlib.sha256(repr(layout).encode()).hexdigest(), values.hexdigest(), tensors)

    def changed_since(self, inventory: Inventory) -> str | None:
        """Say what has changed in a live model, or None. If nothing has, one fast hash tells."""
        state = _dense_values(inventory.named_parameters, inventory.named_buffers)
        hashed = list(state), fast_hash(list(state.values()))
        if hashed in self._matched:
            return None
        changed = self.changed_in(Fingerprint.of(inventory.model))
        if changed is None:
            self._matched[:] = [hashed]
        return changed

    def changed_in(self, now: "Fingerprint") -> str | None:
        """Say which tensors differ in a later fingerprint; None if none do, or only caches.

        A module's non-persistent buffers are taken for a cache if one of them has changed size.
        """
        if self == now:
            return None
        if not self.tensors:
            return "its file does not say which"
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
        names = [name for name in names if transient_modules.get(name) not in caching_modules]
        if len(names) > 3:
            return f"{', '.join(names[:3])} and {len(names) - 3} more"
        if names:
            return ", ".join(names)
        return None if self.architecture == now.architecture else "the parameters' shapes"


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
