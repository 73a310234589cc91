"""Selectors that look at the model's structure, not at its values."""

import difflib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..jacobians.engines.provenance import Call, tensors_in
from ..model.calling import ModelCall
from ..model.fingerprint import bare_name
from ..model.interceptor import Args, Kwargs, TorchFunction
from ..model.sandbox import Sandbox, sandboxed
from ..subnet import Subnet, of_tensors, parameter_shapes, quantised_hint, weight_count
from ..support.lock import locked
from ..support.randomness import Seed, generator
from .base import SelectionTask, Selector, SizedSelector
from .ranking import to_count


@dataclass(frozen=True)
class Random(SizedSelector):
    """`n` weights drawn uniformly, without repeats.

    >>> len(sl.select.Random(0.2)(nn.Linear(4, 3)))
    3
    """

    seed: Seed = 0

    @locked()
    def _select(self, task: SelectionTask) -> Subnet:
        total = weight_count(task.model)
        drawn = generator(self.seed).choice(total, to_count(self.n, total), replace=False)
        return Subnet.from_indices(task.model, np.sort(drawn))


@dataclass(frozen=True, init=False)
class Named(Selector):
    """Whole tensors, by a parameter's name, a module's name, or a pattern such as `"*.bias"`.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> sl.select.Named("0.bias", "2")(model).counts
    {'0.bias': 8, '2.weight': 24, '2.bias': 3}
    """

    patterns: tuple[str, ...]

    def __init__(self, *patterns: str) -> None:
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise SubnetlapError(
                f'Named takes one or more names, as in Named("fc"); got {patterns}.'
            )
        object.__setattr__(self, "patterns", patterns)

    @locked()
    def _select(self, task: SelectionTask) -> Subnet:
        model = task.model
        parameter_shapes(model)
        positions = {id(weight): position for position, weight in enumerate(model.parameters())}
        # A shared weight answers to each of its names, with or without a wrapper's prefix.
        names = {
            alias: positions[id(weight)]
            for name, weight in model.named_parameters(remove_duplicate=False)
            for alias in (bare_name(name), name)
        }
        chosen: set[int] = set()
        for pattern in self.patterns:
            hits = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, pattern + ".*")]
            if not hits:
                near = difflib.get_close_matches(pattern, names, n=5, cutoff=0)
                raise SubnetlapError(
                    f"The pattern {pattern!r} matches no parameter; the nearest names are {near}."
                    + quantised_hint(model)
                )
            chosen.update(names[name] for name in hits)
        return of_tensors(model, sorted(chosen))


@dataclass(frozen=True)
class Trainable(Selector):
    """The whole tensors that require gradients, such as a LoRA adapter's.

    >>> model = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.ReLU(), nn.Linear(8, 3))
    >>> sl.select.Trainable()(model).counts
    {'2.weight': 24, '2.bias': 3}
    """

    @locked()
    def _select(self, task: SelectionTask) -> Subnet:
        parameter_shapes(task.model)
        positions = trainable_positions(task.model)
        if not positions:
            raise SubnetlapError(
                "No weight of the model requires gradients; call requires_grad_(True) on those "
                "that were trained, or select them with Named."
            )
        return of_tensors(task.model, positions)


def trainable_positions(model: nn.Module) -> list[int]:
    """The positions in `model.parameters()` of the tensors that require gradients."""
    weights = enumerate(model.parameters())
    return [position for position, weight in weights if weight.requires_grad and weight.numel()]


@dataclass(frozen=True)
class LastLayer(Selector):
    """All weights of the last layer that the forward pass uses.

    The order comes from a batch of the data, or else from tracing, or else from registration.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> sl.select.LastLayer()(model).counts
    {'2.weight': 24, '2.bias': 3}
    """

    @locked()
    def _select(self, task: SelectionTask) -> Subnet:
        parameter_shapes(task.model)
        batch = None if task.open_stream is None else task.stream.peek()
        return of_tensors(task.model, last_layer(task.call, batch))


def last_layer(call: ModelCall, batch: Batch | None) -> list[int]:
    """The positions in `model.parameters()` of the last layer's tensors, or of each head's."""
    model = call.model
    positions = {id(weight): position for position, weight in enumerate(model.parameters())}
    layers = [sorted({positions[id(w)] for w in layer.parameters()}) for layer in _layers(model)]
    layer_of = {position: layer for layer in layers for position in layer}
    lasts = [] if batch is None else _last_weights(call, batch, layer_of)
    if lasts:
        return sorted({position for last in lasts for position in layer_of[last]})
    with sandboxed(call) as sandbox:
        order = _traced_order(sandbox) if batch is None else observed_order(sandbox, batch)
    used = [layer_of[position] for position in order if position in layer_of]
    return (used or layers)[-1]


def _layers(module: nn.Module) -> list[nn.Module]:
    """The innermost modules with parameters. A parametrisation belongs to its layer."""
    children = [child for name, child in module.named_children() if name != "parametrizations"]
    inner = [layer for child in children for layer in _layers(child)]
    if inner or next(module.parameters(), None) is None:
        return inner
    return [module]


def observed_order(sandbox: Sandbox, batch: Batch) -> list[int]:
    """The weights' positions, in the order in which a pass on two examples uses them."""
    positions = {id(weight): position for position, weight in enumerate(sandbox.constants)}
    order: list[int] = []

    def watch(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        result = func(*args, **kwargs)
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            for value in (*args, *kwargs.values()):
                items = value if type(value) is list else [value]
                order.extend(positions[id(item)] for item in items if id(item) in positions)
        return result

    sandbox.run(batch[:2].to(sandbox.device), watch)
    return order


def _traced_order(sandbox: Sandbox) -> list[int]:
    """`observed_order` with no data, or nothing if the model cannot be traced."""
    positions = {id(weight): position for position, weight in enumerate(sandbox.constants)}
    named = list(sandbox.model.named_parameters(remove_duplicate=False))
    with suppress(Exception), torch.random.fork_rng([]):  # symbolic tracing fails in many ways
        nodes = torch.fx.Tracer().trace(sandbox.model).nodes
        used = [f"{node.target}." for node in nodes if node.op in ("call_module", "get_attr")]
        weights = [w for path in used for name, w in named if f"{name}.".startswith(path)]
        return [positions[id(weight)] for weight in weights]
    return []


def _last_weights(call: ModelCall, batch: Batch, among: Collection[int]) -> list[int]:
    """The position of each head's last weight, out of those `among`.

    The list is empty if the model's whole result is the output, as the order of use then tells.
    """
    if call.output.source is None and call.output.form is None:
        return []
    calls = [call] if call.output.form is None else map(call.for_view, call.output.views())
    positions = [_last_weight(head, batch, among) for head in calls]
    return [position for position in positions if position is not None]


def _last_weight(call: ModelCall, batch: Batch, among: Collection[int]) -> int | None:
    latest = WeakIdKeyDictionary()  # for a tensor: when its last weight was used, and which
    step = 0
    with sandboxed(call) as sandbox:
        positions = {id(sandbox.constants[position]): position for position in among}

        def watch(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
            nonlocal step
            result = func(*args, **kwargs)
            step += 1
            operands = tensors_in((*args, *kwargs.values()))
            uses = [(step, positions[id(t)]) for t in operands if id(t) in positions]
            uses += [latest[tensor] for tensor in operands if tensor in latest]
            if uses:
                for tensor in Call(func, args, kwargs).made(result):
                    latest[tensor] = max(uses)
            return result

        outputs = sandbox.run(batch[:2].to(sandbox.device), watch)
    return latest[outputs][1] if outputs in latest else None
