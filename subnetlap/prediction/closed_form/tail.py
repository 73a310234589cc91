"""Following a layer's results to the model's outputs, to know that it really is the last layer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...activations.products import Product
from ...errors import UnsupportedModelError
from ...jacobians.engines.provenance import CONVERSIONS, FACTORIES
from ...model.interceptor import Args, Kwargs
from .mixing import MIXING, mixed
from .steps import ADDITIONS, CURVED, Trace, follow, tensors_in

_IN_PLACE = ("__setitem__", "setitem", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class NotLastLayer(UnsupportedModelError):
    """The closed form does not hold for these weights or this input. The message says why."""


class LastLayerPass(NamedTuple):
    """What a forward pass showed of its last layer."""

    rows: Tensor  # (positions of all examples, inputs + 1): its inputs, and then a 1
    trace: Trace  # of the outputs


class Tail:
    """Sees each torch function of one forward pass. `selected` are tensors of the layer."""

    def __init__(self, selected: Sequence[Tensor]) -> None:
        self.selected = selected
        self.product: Product | None = None
        self.is_curved = False  # whether the steps so far include one that is not affine
        self.has_steps = False  # whether anything at all was done with the layer's results
        self._rows: Tensor | None = None
        self._traces: list[Trace] = []
        self._derived: list[Tensor] = []  # all that depends on the layer, traced or not
        self._other_use = ""  # these two name torch functions
        self._unknown_step = ""

    def see(
        self, name: str, args: Args, kwargs: Kwargs, result: object, product: Product | None
    ) -> None:
        """Take note of one call of a torch function, which made this `product` if any."""
        if isinstance(result, (bool, int, torch.Size)):
            return
        inputs = tensors_in((*args, *kwargs.values()))
        if name in CONVERSIONS:  # `x.to(weight)` reads no weight
            inputs = inputs[:1]
        elif name in FACTORIES:
            inputs = inputs[1:]
        selected = _among(inputs, self.selected)
        derived = _among(inputs, self._derived)
        if not selected and not derived:
            return
        self.has_steps = self.has_steps or bool(derived)
        in_place = name in _IN_PLACE or (name[-1:] == "_" and name[-2:] != "__")
        in_place = in_place or "out" in kwargs or kwargs.get("inplace") is True
        results = tensors_in([result])
        if not results and not in_place:
            return
        if selected:
            starts = product is not None and self._start(product, selected, results[0])
            if not starts and not self._add_bias(name, selected[0], inputs, results):
                self._other_use = name
            return
        trace = self._trace(derived[0])
        traces = []
        if trace is not None and len(derived) == 1 and args:
            step = mixed if name in MIXING else follow
            traces = step(trace, name, args, kwargs, result)
        self.is_curved = self.is_curved or name in CURVED
        if not traces:
            self._unknown_step = self._unknown_step or name
        if in_place:  # which changes all views of it too
            self._traces = []
            results += inputs[:1]
        self._traces += traces
        self._derived += results

    def finish(self, outputs: Tensor) -> LastLayerPass:
        """What the pass showed; or NotLastLayer, if the layer does not give these outputs."""
        if self._other_use:
            raise NotLastLayer(f"its weights are also used by {self._other_use}")
        if self.product is None or self._rows is None:
            raise NotLastLayer("it is not called as a Linear or a convolution")
        trace = self._trace(outputs)
        if trace is None:
            raise NotLastLayer(f"{self._unknown_step or 'another layer'} comes after it")
        used = tensors_in([self.product.weight, self.product.bias])
        if len(_among(self.selected, used)) < len(self.selected):
            raise NotLastLayer("it is called without one of the selected tensors")
        return LastLayerPass(self._rows, trace)

    @property
    def rounding(self) -> float:
        """The epsilon of the least precise tensor from the layer on."""
        return max(torch.finfo(t.dtype).eps for t in self._derived if t.is_floating_point())

    def _start(self, product: Product, selected: list[Tensor], result: Tensor) -> bool:
        """Begin at the layer's one product, if this can be it."""
        if self.product is not None or not product.can_be_last:
            return False
        units = result.shape[1] if product.is_convolution else result.shape[-1]
        bias_fits = product.bias is None or product.bias.shape == (units,)
        if not bias_fits or _among([product.inputs], selected):
            return False
        self.product = product
        padded = torch.constant_pad_nd(product.by_position(), (0, 1), 1.0)  # which is also a copy
        self._rows = padded.reshape(-1, padded.shape[-1])
        self._traces = [Trace.of_results(result, self._rows, 1 if product.is_convolution else -1)]
        self._derived = [result]
        return True

    def _add_bias(self, name: str, bias: Tensor, inputs: list[Tensor], sums: list[Tensor]) -> bool:
        """Count a bias as the product's, if it is added to that at once."""
        product = self.product
        if product is None or product.bias is not None or product.is_convolution:
            return False
        is_first_step = len(self._derived) == 1 and bool(_among(inputs, self._derived))
        if name not in ADDITIONS or len(inputs) != 2 or not is_first_step:
            return False
        if bias.shape != sums[0].shape[-1:] or not self._traces:
            return False
        self.product = product._replace(bias=bias)
        self._traces = [self._traces[0]._replace(tensor=sums[0])]
        self._derived += sums
        return True

    def _trace(self, tensor: Tensor) -> Trace | None:
        for trace in self._traces[::-1]:
            if trace.tensor is tensor:
                return trace
        return None


def _among(tensors: Sequence[Tensor], known: Sequence[Tensor]) -> list[Tensor]:
    """By identity, which torch.compile can follow where it cannot follow `id`."""
    return [tensor for tensor in tensors if any(tensor is other for other in known)]
