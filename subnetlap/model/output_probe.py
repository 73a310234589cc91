"""Noticing that a model with the same weights now computes another function.

An adapter can be switched off, or an activation replaced, without touching a tensor. So a fit keeps
the outputs for one made-up example, which has the shapes of the data but none of its values.

It is run again on first use after `load`, and after any attribute, hook or module has been set.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import warn
from ..support.devices import CPU
from ..support.torch_internals import tree_flatten, version_of
from .comparison import finite_on_host, gap
from .interceptor import Args, Kwargs
from .sandbox import Sandbox

_KEPT_OUTPUTS = 32
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly over (0, 1)
_LARGEST_INPUT = 2**28  # elements, so that no file can ask for all the memory
_TOLERANCES = ((1e-10, 1e-6), (1e-5, 3e-4))  # between devices, by the machine epsilon
_FILLS: dict[str, Callable[[Tensor], Tensor]] = {  # of 1, 2, 3, ...; files depend on these
    "fractions": lambda steps: steps * _GOLDEN % 1,
    "alternating": lambda steps: steps % 2,
    "ones": torch.ones_like,
    "zeros": torch.zeros_like,
}

Sketch = Any  # of an input, in JSON's types; "opaque" holds a value that a file must not


@dataclass(frozen=True, eq=False)
class OutputProbe:
    """A sketch of a made-up example, and some of the outputs that the model gave for it."""

    arguments: Sketch
    shape: list[int]  # of the example's output
    outputs: list[float]  # evenly spaced among them
    tolerance: float
    _passed: list[int] = field(default_factory=list)  # the signature of the model that last did

    @classmethod
    def of(cls, sandbox: Sandbox, arguments: Sketch, epsilon: float) -> "OutputProbe | None":
        """Run the example. None if the model does not take it; `epsilon` is of its precision."""
        if any(vars(module).get("cached") is True for module in sandbox.modules):
            return None  # PyG's layers then read the example's edges only if they have never run
        outputs = _run(sandbox, arguments)
        if outputs is None:
            return None
        tolerance = next((allowed for below, allowed in _TOLERANCES if epsilon < below), 0.2)
        shape = list(outputs.shape[1:])
        return cls(arguments, shape, _sample(outputs).tolist(), tolerance, [_signature(sandbox)])

    def matches(self, sandbox: Sandbox) -> bool:
        """Whether the model in the sandbox gives the outputs that were kept."""
        outputs = _run(sandbox, self.arguments)
        if outputs is None or list(outputs.shape[1:]) != self.shape:
            return False
        wanted = torch.tensor(self.outputs, dtype=torch.float64, device=CPU)
        return gap(wanted, _sample(outputs)) <= self.tolerance

    def check(self, sandbox: Sandbox) -> None:
        """Warn if the outputs have changed. The model runs only if an attribute has been set."""
        signature = _signature(sandbox)
        if signature in self._passed:
            return
        if self.matches(sandbox):
            self._passed[:] = [signature]
            return
        warn(
            "The model's weights are those of the fit, but it now computes another function, for "
            "which this posterior is not valid. Look for an adapter that was switched on or off, "
            "or an added or replaced layer, activation or hook. Undo that, or fit again."
        )

    def made_up_call(self) -> tuple[Args, Kwargs]:
        """The example's positional and keyword arguments, on the CPU."""
        return _make_up(self.arguments, CPU)

    def saved(self) -> dict[str, object] | None:
        """The entry of a file's header, or None if the sketch holds a value of the user's."""
        if _is_opaque(self.arguments):
            return None
        return {key: vars(self)[key] for key in ("arguments", "shape", "outputs", "tolerance")}

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> "OutputProbe":
        """Rebuild a probe from the entry that `saved` gave."""
        _make_up(saved["arguments"], torch.device("meta"))  # a damaged sketch fails here
        shape = list(map(int, saved["shape"]))
        outputs = list(map(float, saved["outputs"]))
        return cls(saved["arguments"], shape, outputs, float(saved["tolerance"]))


def sketch_of(batch: Batch) -> Sketch:
    """Describe one example by shapes and dtypes, and by whether 0 and 1 are safe as indices."""
    example = batch[:1]
    pairs = zip(example.leaves, batch.leaves, strict=True)
    uncut = {id(leaf): whole for leaf, whole in pairs if isinstance(leaf, Tensor)}

    def sketch(value: Sketch) -> Sketch:
        if value is None or isinstance(value, bool):
            return value
        if type(value) in (int, float):
            return type(value)(1)
        if type(value) in (list, tuple):
            return {type(value).__name__: [sketch(item) for item in value]}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {"dict": {key: sketch(item) for key, item in value.items()}}
        if type(value) is not Tensor or value.layout != torch.strided:
            return {"opaque": value}
        dtype = str(value.dtype).removeprefix("torch.")
        fill = _fill(uncut.get(id(value), value))
        return {"shape": list(value.shape), "dtype": dtype, "fill": fill}

    return sketch(example.arguments())


def _fill(tensor: Tensor) -> str:
    if tensor.is_floating_point() or tensor.is_complex() or not tensor.numel():
        return "fractions"
    if tensor.dtype == torch.bool:  # a mask's first entry is seldom padding
        return "ones" if tensor.flatten()[0] else "zeros"
    largest = int(tensor.long().max())
    if largest > 1 and tensor.ndim > 1:
        return "alternating"
    return "ones" if largest > 0 else "zeros"


def _make_up(sketch: Sketch, device: torch.device) -> Any:
    match sketch:
        case {"list": items}:
            return [_make_up(item, device) for item in items]
        case {"tuple": items}:
            return tuple(_make_up(item, device) for item in items)
        case {"dict": items}:
            return {key: _make_up(item, device) for key, item in items.items()}
        case {"opaque": value}:
            return value
        case {"shape": shape, "dtype": name, "fill": fill}:
            dtype = getattr(torch, name)
            if min(shape, default=0) < 0 or math.prod(shape) > _LARGEST_INPUT:
                raise ValueError(f"no input has the shape {shape}")
            steps = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device=device)
            return _FILLS[fill](steps).to(dtype=dtype).reshape(shape)
    return sketch


def _is_opaque(sketch: Sketch) -> bool:
    match sketch:
        case {"list": items} | {"tuple": items}:
            return any(map(_is_opaque, items))
        case {"dict": items}:
            return any(map(_is_opaque, items.values()))
    return isinstance(sketch, dict) and "opaque" in sketch


def _run(sandbox: Sandbox, arguments: Sketch) -> Tensor | None:
    with suppress(Exception):  # a model may object to made-up values in any way
        leaves, tree = tree_flatten(_make_up(arguments, CPU))
        example = Batch(tuple(leaves), tree, (False,) * len(leaves), None, np.zeros((1, 2), int))
        return sandbox.run_plainly(example.to(sandbox.device)).detach()
    return None


def _sample(outputs: Tensor) -> Tensor:
    places = np.linspace(0, outputs.numel() - 1, min(outputs.numel(), _KEPT_OUTPUTS))
    return finite_on_host(outputs.flatten().to(CPU)[places.astype(int).tolist()])


def _signature(sandbox: Sandbox) -> int:
    snapshot = sandbox.loan.inventory.snapshot
    versions = map(version_of, snapshot.holdings.tensors)
    return hash((snapshot.signature, *map(type, sandbox.modules), *versions))
