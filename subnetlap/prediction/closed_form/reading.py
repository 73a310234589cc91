"""What one forward pass shows of an input: the last layer's features, and the layers' scores."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...activations.products import name_of, product_of
from ...model.interceptor import Args, Kwargs, TorchFunction
from ...model.layout import OutputLayout
from ...novelty.features import is_flat
from .layer_scores import LayerScorer, Use
from .tail import Tail


class Reading(TorchFunctionMode):
    """Watches one pass, as a context or as a sandbox's handler, and changes no result.

    Unlike a hook it belongs to one thread, and sees a weight wherever it is used. `last` are the
    last layer's selected tensors, if any, and `layers` has the weights of those to be scored.
    """

    def __init__(
        self,
        last: Sequence[Tensor],
        layers: Sequence[tuple[Tensor, LayerScorer]] = (),
        *,
        examples: int = 1,
        real: Tensor | None = None,
        trusts_axes: bool = False,  # once calibration has seen that the examples come first
    ) -> None:
        super().__init__()
        self.tail = Tail(last)
        self.layers = layers
        self.examples = examples
        self.real = real
        self.trusts_axes = trusts_axes
        self.uses: list[list[Use]] = [[] for _ in layers]
        # A call that is not the examples' here would pass for theirs at another batch size.
        self._unscored = [False] * len(layers)
        is_quick = not layers and not torch.compiler.is_compiling()  # which cannot follow `id`
        self._watched = set(map(id, last)) if is_quick else None

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self.handle(func, args, kwargs or {})

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        """Call a torch function, and take note of it."""
        result = func(*args, **kwargs)
        if self._watched is not None and self._is_bystander(args, kwargs):
            return result
        name = name_of(func)
        product = product_of(name, args, kwargs)
        if self.tail.selected:
            self.tail.see(name, args, kwargs, result, product)
        if product is not None:
            for index, (weight, scorer) in enumerate(self.layers):
                if weight is not product.weight:
                    continue
                use = scorer(product, self.examples, self.trusts_axes)
                if use is None:
                    self._unscored[index] = True
                else:
                    self.uses[index].append(use)
        elif name == "embedding" and self.layers and self.real is None:
            tokens, table = args[:2]
            padding = kwargs.get("padding_idx")
            if isinstance(padding, int) and tokens.ndim == 2 and tokens.shape[0] == self.examples:
                self.real = tokens != padding % table.shape[0]
        return result

    def _is_bystander(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether a call comes before the last layer. Most do, and a longer look would be felt."""
        assert self._watched is not None
        if self.tail.product is not None:
            return False
        for value in (*args, *kwargs.values()) if kwargs else args:
            if id(value) in self._watched:
                return False
            if isinstance(value, (list, tuple)) and not self._watched.isdisjoint(map(id, value)):
                return False
        return True

    def beyond_mask(self) -> list[int]:
        """The indices of the layers whose positions are not those of the padding."""
        if self.real is None:
            return []
        counts = [[use.positions for use in uses] for uses in self.uses]
        return [index for index, known in enumerate(counts) if self.real.shape[1] not in known]

    def lengths(
        self, layout: OutputLayout, beyond_mask: Collection[int] = ()
    ) -> list[Tensor | None]:
        """For each layer (n, 2), with a row for each novelty. None where it has no such rows."""
        by_layer: list[Tensor | None] = []
        for index, uses in enumerate(self.uses):
            real = None if index in beyond_mask else self.real
            if is_flat(layout):
                by_use = [use.by_example(real) for use in uses]
            else:
                by_use = [use.by_position(layout) for use in uses if use.lines_up_with(layout)]
            is_scored = len(by_use) > 0 and not self._unscored[index]
            by_layer.append(torch.stack(by_use).mean(dim=0) if is_scored else None)
        return by_layer


def by_name(names: Sequence[str], args: Args, kwargs: Kwargs) -> Kwargs:
    """A call's inputs, and those in any dict among them, in an order that is not the caller's."""
    named = {**dict(zip(names, args, strict=False)), **kwargs}
    for value in (*args, *kwargs.values()):
        if isinstance(value, dict):
            named.update({key: item for key, item in value.items() if isinstance(key, str)})
    order = [name for name in names if name in named] + sorted(named)
    return {name: named[name] for name in order}
