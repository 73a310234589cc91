"""The novelty of `backward=False` in version-2 files: layers' inputs against Kronecker factors.

No calibration makes it any more. It stays so that those files give their own numbers.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activations.products import Product, name_of, product_of
from ..errors import UnsupportedModelError
from ..model.interceptor import Args, Kwargs, TorchFunction
from ..model.layout import OutputLayout
from ..novelty.features import is_flat
from ..prediction.closed_form.reading import Reading
from ..structures.kron.inputs import log_sizes
from ..structures.last_layer.kron import LayerInputs
from ..support.buffers import Constants
from ..support.devices import convert, to_float64

# A Linear's inputs are whitened exactly up to this width, and else along so many random signs.
_EXACT_WIDTH = 1025
_WIDE_COLUMNS = 512
# A convolution's many positions average out the error of far fewer: half its outputs, or these.
_FEWEST_COLUMNS = 32


class Use(NamedTuple):
    """The square lengths of the inputs of one call of a layer, (examples, positions) each."""

    whitened: Tensor
    lengths: Tensor
    is_convolution: bool

    @property
    def positions(self) -> int:
        """How many results the layer gave for each example and unit."""
        return self.whitened.shape[1]

    def by_example(self, real: Tensor | None) -> Tensor:
        """Their means over the positions that are no padding, (examples, 2)."""
        return torch.stack([_mean(self.whitened, real), _mean(self.lengths, real)], dim=1)

    def lines_up_with(self, layout: OutputLayout) -> bool:
        """Whether the layer has the outputs' positions, or those with their channels left out."""
        if self.lengths.shape[1] != self.positions:
            return False
        if self.positions == layout.positions:
            return True
        grid = layout.shape[1:] if self.is_convolution else layout.shape[:-1]
        return layout.axis is None and self.positions == math.prod(grid)

    def by_position(self, layout: OutputLayout) -> Tensor:
        """Both lengths as (examples × the outputs' positions, 2), where those line up."""
        both = torch.stack([self.whitened, self.lengths], dim=2)
        if self.positions == layout.positions:
            return both.flatten(0, 1)
        if self.is_convolution:
            return both[:, None].expand(-1, layout.shape[0], -1, -1).reshape(-1, 2)
        return both[:, :, None].expand(-1, -1, layout.shape[-1], -1).reshape(-1, 2)


class LayerScorer(Constants):
    """Measures a layer's inputs against its input factor, by one more product like its own."""

    beside_float64: ClassVar[bool] = False
    kernel: Tensor
    offset: Tensor | None
    gains: Tensor

    def __init__(self, layer: LayerInputs, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        form = layer.form
        has_bias = len(layer.positions) > 1
        order = form.inputs + has_bias
        window = form.shape[2:]
        columns = order if order <= _EXACT_WIDTH else _WIDE_COLUMNS
        if window:
            wanted = max(_FEWEST_COLUMNS, form.outputs * form.groups // 2)
            columns = min(columns, math.ceil(wanted / form.groups))
        matrices, weight = layer.whitener(columns)
        matrices = convert(matrices, device, dtype).flatten(0, 1)
        kernel = matrices[:, : form.inputs]
        if window:
            kernel = kernel.unflatten(1, (*window, -1)).movedim(-1, 1)
        # The length is that of the input itself, and not of a convolution's windows.
        gains = kernel.new_tensor([weight * math.prod(window), weight * form.groups * has_bias])
        self.keep(kernel=kernel, offset=matrices[:, -1] if has_bias else None, gains=gains)

    def forward(self, product: Product, examples: int) -> Use | None:
        """Measure one call; None if its inputs are not the examples'."""
        inputs = product.inputs.to(self.kernel.dtype)
        if inputs.shape[0] != examples and (inputs.shape[0] % examples or inputs.ndim == 1):
            return None
        if product.is_convolution:
            whitened = product.convolved(inputs, self.kernel, self.offset)
        else:
            whitened = F.linear(inputs, self.kernel, self.offset)
        axis = 1 if product.is_convolution else -1
        squares = whitened.square().sum(dim=axis).reshape(examples, -1)
        # The plain square lengths, in units of the input factor's size.
        lengths = inputs.square().sum(dim=axis) * self.gains[0] + self.gains[1]
        return Use(squares, lengths.reshape(examples, -1), product.is_convolution)


class FactorReading(Reading):
    """A reading that also measures the calls of `layers`, each a weight and its scorer."""

    def __init__(
        self,
        last: Sequence[Tensor],
        layers: Sequence[tuple[Tensor, LayerScorer]],
        examples: int,
        real: Tensor | None,
    ) -> None:
        super().__init__(last)
        self._layers = layers
        self._examples = examples
        self._real = real
        self._uses: list[list[Use]] = [[] for _ in layers]
        # A call that is not the examples' here would pass for theirs at another batch size.
        self._unscored = [False] * len(layers)

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        result = super().handle(func, args, kwargs)
        name = name_of(func)
        product = product_of(name, args, kwargs)
        if product is not None:
            self._measure(product)
        elif name == "embedding" and self._real is None:
            tokens, table = args[:2]
            padding = kwargs.get("padding_idx")
            if isinstance(padding, int) and tokens.ndim == 2 and tokens.shape[0] == self._examples:
                self._real = tokens != padding % table.shape[0]
        return result

    def beyond_mask(self) -> list[int]:
        """The indices of the layers whose positions are not those of the padding."""
        if self._real is None:
            return []
        counts = [[use.positions for use in uses] for uses in self._uses]
        return [index for index, known in enumerate(counts) if self._real.shape[1] not in known]

    def scores(self, outputs: Tensor, layout: OutputLayout, beyond_mask: Collection[int]) -> Tensor:
        """The layers' scores (n, layers, 2), with a row for each novelty."""
        if outputs.shape[0] != self._examples:
            raise UnsupportedModelError(
                "The model's first input does not have one row for each row of its output, so this "
                "file's calibration cannot tell the examples apart inside it; calibrate again."
            )
        by_layer = []
        for index, uses in enumerate(self._uses):
            real = None if index in beyond_mask else self._real
            if is_flat(layout):
                by_use = [use.by_example(real) for use in uses]
            else:
                by_use = [use.by_position(layout) for use in uses if use.lines_up_with(layout)]
            if not by_use or self._unscored[index]:
                raise UnsupportedModelError(
                    "This input does not pass through the layers as all the calibration data did, "
                    "so its novelty cannot be compared; use to_module() with backward."
                )
            by_layer.append(torch.stack(by_use).mean(dim=0).to(outputs.device))
        return log_sizes(to_float64(torch.stack(by_layer, dim=1)))

    def _measure(self, product: Product) -> None:
        for index, (weight, scorer) in enumerate(self._layers):
            if weight is not product.weight:
                continue
            use = scorer(product, self._examples)
            if use is None:
                self._unscored[index] = True
            else:
                self._uses[index].append(use)


def guess_real(
    inputs: Mapping[str, object], examples: int, ignored: Sequence[str]
) -> Tensor | None:
    """(examples, positions) booleans, false at padding, from the first input named as a mask.

    The file's calibration has compared this rule with what a backward pass shows. `ignored` comes
    from `ignored_masks`.
    """
    for name, value in inputs.items():
        if name not in ignored and _is_mask(value, name) and value.shape[0] == examples:
            return value == 0 if "pad" in name else value != 0
    return None


def ignored_masks(inputs: Mapping[str, object], batched: Sequence[Tensor]) -> list[str]:
    """The names of all masks but the first that is among the `batched` inputs.

    Lengths cannot tell, as a causal mask over T positions may come with T examples.
    """
    names = [name for name, value in inputs.items() if _is_mask(value, name)]
    per_example = [name for name in names if any(inputs[name] is tensor for tensor in batched)]
    return [name for name in names if name not in per_example[:1]]


def _is_mask(value: object, name: str) -> TypeGuard[Tensor]:
    return "mask" in name and isinstance(value, Tensor) and value.ndim == 2


def _mean(values: Tensor, real: Tensor | None) -> Tensor:
    if real is None or real.shape[1] != values.shape[1]:
        return values.mean(dim=1)
    real = real.to(values.device)
    return values.masked_fill(~real, 0).sum(dim=1) / real.to(values.dtype).sum(dim=1)
