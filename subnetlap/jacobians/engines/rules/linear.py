"""Rules for matrix products: Linear, and `x @ W` or `addmm` as in GPT-2."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ....support.devices import widen
from ...outer import LayerUse, MatrixForm
from .reducer import LayerCall, NoRule, Reducer, Rule, sum_positions, take


def _product(call: LayerCall, operand: str, inputs_first: bool) -> Reducer:
    """The rule for a matrix that multiplies the argument named `operand`."""
    part = call.part
    if call.arguments.get("alpha", 1) != 1:
        raise NoRule("its product is scaled")
    if len(part.shape) != 2:
        raise NoRule("it is not a matrix")
    a = call.per_example(call.arguments[operand], 1)
    if call.wants_layer:
        return _matrix_layer(a.unsqueeze(1).clone(), MatrixForm(part.shape, inputs_first))
    positions = a.shape[1]
    if call.gathering_is_cheaper(positions, positions * sum(part.shape)):
        units, features = call.coordinates()[::-1] if inputs_first else call.coordinates()
        gathered = take(a, features)

        def gather_first(cotangent: Tensor) -> Tensor:
            return sum_positions(take(call.per_example(cotangent, 1), units).mul_(gathered))

        return Reducer(gather_first, held=gathered.numel(), scratch=2 * gathered.numel())

    a = a.clone()

    def multiply_first(cotangent: Tensor) -> Tensor:
        delta = call.per_example(cotangent, 1).to(a.dtype)
        left, right = (a, delta) if inputs_first else (delta, a)
        return part.pick((left.mT * right if positions == 1 else left.mT @ right).flatten(1))

    factor = a[:, 0] if positions == 1 and part.entries is None and not inputs_first else None
    scratch = len(a) * part.size
    return Reducer(multiply_first, a.numel(), scratch, factor, work=positions * part.size)


def _matrix_layer(inputs: Tensor, form: MatrixForm) -> Reducer:
    """For inputs (examples, 1, positions, features)."""

    def read(examples: slice, bias: float | None) -> Tensor:
        return inputs[examples] if bias is None else F.pad(inputs[examples], (0, 1), value=bias)

    def by_position(delta: Tensor) -> Tensor:
        return widen(delta).reshape(len(delta), *inputs.shape[:3], form.outputs)

    return Reducer.of_layer(LayerUse(form, inputs.shape[2], read, by_position), inputs.numel())


linear_weight: Rule = partial(_product, operand="input", inputs_first=False)
right_operand: Rule = partial(_product, operand="left", inputs_first=True)

# The rules for a weight whose transpose is passed.
TRANSPOSED: dict[Rule, Rule] = {
    linear_weight: partial(_product, operand="input", inputs_first=True),
    right_operand: partial(_product, operand="left", inputs_first=False),
}
