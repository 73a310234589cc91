"""The layer-wise engine's handler of torch functions, which taps each use of a selected tensor.

Methods that try one way to run a call return NotImplemented where that way does not cover it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...model.interceptor import Args, Handler, Kwargs, TorchFunction, intercepting
from ...model.sandbox import Sandbox
from ...subnet import TensorPart
from ...support.torch_internals import in_function_transform, own_parameters
from ..guards.coverage import CoverageGuard
from ..guards.faults import faults_for
from ..guards.graph import leaves_behind
from .attention import attention
from .broadcasts import is_elementwise, rewritten, run_on_copies
from .derived import DerivedUse, Origin
from .provenance import Call, Provenance
from .rules import SIGNATURES, Signature
from .rules.elementwise import copies_reducer, whole_gradient
from .rules.reducer import LayerCall, NoRule, Reducer, Rule
from .rules.registry import LAYER_RULES, layer_reducer
from .rules.views import as_part, through_view
from .taps import new_slot, tap
from .uses import Use

# Functions of each position's features alone, for which the examples may lie on axis 1.
_POSITIONWISE = frozenset({"linear", "layer_norm", "rms_norm", "embedding", "matmul", "__matmul__"})


@dataclass(frozen=True, eq=False)
class TappedOutput:
    """A tapped tensor with the examples on axis 0, and the uses that read its cotangent."""

    direct: Sequence[Use]
    derived: Sequence[DerivedUse]  # autograd sums over all that lead to one selected tensor

    @property
    def uses(self) -> list[Use]:
        """The uses whose slots the tap fills, the direct ones first."""
        return [*self.direct, *(use for derived in self.derived for use in derived.uses)]

    def derived_readings(self, cotangent: Tensor) -> list[Tensor | None]:
        """What the slots after those of the direct uses get."""
        return [reading for derived in self.derived for reading in derived.readings(cotangent)]


# From a tapped tensor and its cotangent, to the readings of its `uses`, or to None for none.
Visit = Callable[[TappedOutput, Tensor], list[Tensor | None] | None]


class Visitor:
    """What the taps of one pass do. In a backward pass of the user's own, that is nothing."""

    visit: Visit | None = None

    def tap(self, tensor: Tensor, tapped: TappedOutput) -> Tensor:
        """The tensor, with a tap that hands its cotangent to whatever `visit` is at the time."""
        slots = [use.slot for use in tapped.uses]

        def read(cotangent: Tensor) -> Sequence[Tensor | None]:
            readings = self.visit(tapped, cotangent) if self.visit else None
            return readings or [None] * len(slots)

        return tap(tensor, read, slots)


@dataclass(eq=False)
class Recorder:
    """The `Handler` for one forward pass. It collects the `uses` that a rule took."""

    sandbox: Sandbox
    coverage: CoverageGuard
    provenance: Provenance
    execute: Handler  # runs a function on the batch
    differentiable: bool
    by_layer: bool

    def __post_init__(self) -> None:
        self._selected = self.coverage.parts_by_id
        self._examples = self.provenance.examples
        self.visitor = Visitor()
        self.uses: list[Use] = []
        self.derived_uses: list[DerivedUse] = []
        self.origins: dict[int, Origin] = {}  # by their leaves' ids

    def __call__(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        call = Call(func, args, kwargs)
        provenance = self.provenance
        from_examples = any(map(provenance.from_examples, call.tensors))
        result: object = NotImplemented
        if any(map(provenance.from_weights, call.tensors)) and _is_recorded():
            if from_examples or provenance.has_grown(call):
                result = self._run_on_batch(call)
            if result is NotImplemented and not from_examples:
                return self._derive(call)
        if result is NotImplemented:
            result = self.execute(func, args, kwargs)
        if from_examples:
            provenance.note_from_examples(call, result)
        return result

    # Calls in which weights meet the batch

    def _run_on_batch(self, call: Call) -> object:
        if call.func is F.multi_head_attention_forward:
            return intercepting(self, partial(attention, call.args, call.kwargs))
        equivalent = rewritten(call, self.provenance)
        if equivalent is not None:
            return intercepting(self, equivalent)
        if call.func in SIGNATURES:
            result = self._run_by_rule(call, SIGNATURES[call.func])
            if result is not NotImplemented:
                return result
        return run_on_copies(call, self.provenance, self._copies)

    def _run_by_rule(self, call: Call, signature: Signature) -> Any:
        if is_elementwise(call) and self.provenance.is_time_first(call):
            return NotImplemented
        arguments = signature.bind(call.args, call.kwargs)
        names = [n for n in signature.rules if self.provenance.from_weights(arguments.get(n))]
        if not names:
            return NotImplemented
        rules = [(arguments[name], signature.rules[name]) for name in names]
        output = self._run_on_constants(call, signature, arguments, names)
        if call.name not in _POSITIONWISE or not self.provenance.is_time_first(call):
            return self._tap(output, arguments, rules)
        first = signature.parameters[0]
        if arguments[first].ndim < (2 if call.name == "embedding" else 3):
            return NotImplemented
        arguments[first] = arguments[first].transpose(0, 1)
        tapped = self._tap(output.transpose(0, 1), arguments, rules)
        return tapped if tapped is NotImplemented else tapped.transpose(0, 1)

    def _run_on_constants(
        self, call: Call, signature: Signature, arguments: Kwargs, names: Iterable[str]
    ) -> Any:
        """Run the call with constants for the named weights, which also go into `arguments`."""
        for name in names:
            weight = arguments[name]
            part = self._selected.get(id(weight))
            arguments[name] = self.sandbox.constants[part.position] if part else weight.detach()
        return self.execute(call.func, *signature.unbind(arguments, call.args, call.kwargs))

    def _tap(self, output: object, arguments: Kwargs, rules: Sequence[tuple[Tensor, Rule]]) -> Any:
        """The output with a tap for each weight's rule, unless one of them declines."""
        direct = []
        derived = []
        try:
            if not isinstance(output, Tensor) or not output.is_floating_point():
                raise NoRule("its layer does not return one real tensor")
            if not output.numel():
                return output
            for weight, rule in rules:
                part, rule = through_view(weight, rule, self._selected)
                if part is not None:
                    reducer = self._reducer(rule, arguments, output, part, by_layer=self.by_layer)
                    direct.append(self._new_use(part, reducer, output))
                    continue
                origins = self._origins_of(weight)
                if not origins:
                    raise NoRule("it is changed by the examples before it is used")
                reducer = self._reducer(rule, arguments, output, as_part(weight), by_layer=False)
                derived.append(DerivedUse(reducer, weight, origins))
        except NoRule as reason:
            leaves = [leaf for weight, _ in rules for leaf in leaves_behind(weight)]
            parts = [self._selected[leaf] for leaf in leaves if leaf in self._selected]
            self.coverage.declined |= faults_for(parts, str(reason))
            return NotImplemented
        self.uses += direct
        self.derived_uses += derived
        return self.visitor.tap(output, TappedOutput(direct, derived))

    def _reducer(
        self, rule: Rule, arguments: Kwargs, output: Tensor, part: TensorPart, *, by_layer: bool
    ) -> Reducer:
        # A rule's closure lives in the graph, so it must not hold the activations.
        stand_in = output.new_empty(()).expand(output.shape)
        channels_last = output.stride()[1:2] == (1,)
        call = LayerCall(dict(arguments), stand_in, part, self._examples, by_layer, channels_last)
        with torch.set_grad_enabled(self.differentiable):
            reducer = rule(call)
        call.arguments.clear()
        return reducer

    def _new_use(self, part: TensorPart, reducer: Reducer, output: Tensor) -> Use:
        return Use.of(part, reducer, output, self._examples, call=len(self.uses))

    def _copies(self, weight: Tensor, count: int) -> Tensor:
        origins = self._origins_of(weight)
        if not origins:  # left to the coverage guard
            return weight.expand(count, *weight.shape)
        copies = weight.detach().expand(count, *weight.shape)
        use = DerivedUse(copies_reducer(copies, self._examples), weight, origins)
        self.derived_uses.append(use)
        return self.visitor.tap(copies, TappedOutput([], [use]))

    def _origins_of(self, weight: Tensor) -> list[Origin]:
        """Empty if the weight has come to depend on anything else, as through a view of it."""
        self._note_origins([weight])
        leaves = leaves_behind(weight)
        if any(leaf not in self.origins for leaf in leaves):
            return []
        return [self.origins[leaf] for leaf in leaves]

    # Calls on weights and constants alone

    def _derive(self, call: Call) -> object:
        signature = SIGNATURES.get(call.func)
        if signature is not None and signature.parameters[0] == "input":
            result = self._run_layer_once(call, signature)
            if result is not NotImplemented:
                self.provenance.note_derived(Call(call.func, (), {}), result)
                return result
        result = call.func(*call.args, **call.kwargs)
        if self.provenance.note_derived(call, result):
            self._note_origins(call.tensors)
        return result

    def _run_layer_once(self, call: Call, signature: Signature) -> object:
        """As for a table of positions. Its rule is told that each example had the same input."""
        arguments = signature.bind(call.args, call.kwargs)
        weights = {
            n: arguments[n] for n in signature.rules if id(arguments.get(n)) in self._selected
        }
        if not weights:
            return NotImplemented
        output = self._run_on_constants(call, signature, arguments, weights)
        inputs = arguments["input"]
        # A table that is looked up for every pair of positions is small, and its positions are
        # many. That does not suit Kronecker factors.
        by_pairs = call.name == "embedding" and sum(size > 1 for size in inputs.shape[-2:]) > 1
        by_layer = self.by_layer and not by_pairs
        arguments["input"], outputs = (self._repeated(call, t) for t in (inputs, output))
        uses = []
        for name, weight in weights.items():
            part = self._selected[id(weight)]
            rule = signature.rules[name]
            try:
                reducer = self._reducer(rule, arguments, outputs, part, by_layer=by_layer)
            except NoRule:
                return NotImplemented
            uses.append(self._new_use(part, reducer, outputs))
        leaves = [new_slot(output.shape, output.dtype, output.device) for _ in uses]
        for leaf, use in zip(leaves, uses, strict=True):
            self.origins[id(leaf)] = Origin(leaf, use, outputs.shape)
        self.uses += uses
        self._note_origins(t for t in call.tensors if all(t is not w for w in weights.values()))
        return tap(output, lambda cotangent: [cotangent] * len(leaves), leaves)

    def _repeated(self, call: Call, tensor: Tensor) -> Tensor:
        """A layer's input or output for every example. Some layers have a batch axis already."""
        tensor = tensor.detach().expand(self._examples, *tensor.shape)
        return tensor if call.name in _POSITIONWISE else tensor.flatten(0, 1)

    def _note_origins(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            part = self._selected.get(id(tensor))
            if part is not None and id(tensor) not in self.origins:
                gradients = tensor.detach().expand(self._examples, *tensor.shape)
                use = self._new_use(part, whole_gradient(part, self._examples), gradients)
                self.uses.append(use)
                self.origins[id(tensor)] = Origin(tensor, use, gradients.shape)

    # Layers with a user's rule

    @contextmanager
    def registered_layers(self) -> Iterator[None]:
        """Within the block, the layers that have a user's rule run through that."""
        with ExitStack() as stack:
            for layer in self.sandbox.modules:
                if type(layer) in LAYER_RULES and "forward" not in vars(layer):
                    vars(layer)["forward"] = partial(self._call_layer, layer, layer.forward)
                    stack.callback(vars(layer).pop, "forward")
            yield

    def _call_layer(
        self, layer: nn.Module, forward: TorchFunction, *args: Any, **kwargs: Any
    ) -> Any:
        parameters = own_parameters(layer)
        selected = {name: w for name, w in parameters.items() if id(w) in self._selected}
        if not selected or kwargs or not _is_recorded():
            return forward(*args, **kwargs)
        with torch.set_grad_enabled(self.differentiable):
            inputs = tuple(item.clone() if isinstance(item, Tensor) else item for item in args)
        try:
            for name, weight in selected.items():
                parameters[name] = self.sandbox.constants[self._selected[id(weight)].position]
            output = forward(*args)
        finally:
            parameters.update(selected)
        rules = [(w, partial(layer_reducer, layer, name, inputs)) for name, w in selected.items()]
        tapped = self._tap(output, {}, rules)
        return forward(*args) if tapped is NotImplemented else tapped


def _is_recorded() -> bool:
    return torch.is_grad_enabled() and not in_function_transform()
