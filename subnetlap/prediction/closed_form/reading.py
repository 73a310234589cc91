"""What one forward pass shows of an input: the last layer's features, and the layers' scores."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...model.layout import OutputLayout
from ...model.unwrapping import innermost
from ...novelty.features import is_flat
from .layer_scores import LayerScorer, Use
from .products import product_of
from .tail import Tail


class Reading:
    """A handler for one pass. It changes no result, and holds nothing that another pass sees."""

    def __init__(
        self,
        last: Sequence[Tensor],
        layers: Sequence[tuple[Tensor, LayerScorer]] = (),
        examples: int = 1,
        real: Tensor | None = None,
        vetted: bool = False,
    ) -> None:
        """`last` are the last layer's selected tensors, if any; `layers` have their weights.

        Those are `vetted` once calibration has seen that the examples come first in their inputs.
        """
        self.tail = Tail(last) if last else None
        self.layers, self.examples, self.real, self.vetted = layers, examples, real, vetted
        self.uses: list[list[Use]] = [[] for _ in layers]
        # A call that is not the examples' here would pass for theirs at another batch size.
        self._unscored = [False] * len(layers)
        quick = last and not layers and not torch.compiler.is_compiling()
        self._watched = set(map(id, last)) if quick else None

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result = func(*args, **kwargs)
        if self._watched is not None and self._is_bystander(args, kwargs):
            return result
        name = getattr(func, "__name__", "")
        product = product_of(name, args, kwargs)
        if self.tail is not None:
            self.tail.see(name, args, kwargs, result, product)
        if product is not None:
            for index, (weight, scorer) in enumerate(self.layers):
                if weight is not product.weight:
                    continue
                if found := scorer(product, self.examples, self.vetted):
                    self.uses[index].append(found)
                else:
                    self._unscored[index] = True
        elif name == "embedding" and self.layers and self.real is None:
            tokens, padding = args[0], kwargs.get("padding_idx")
            if isinstance(padding, int) and tokens.ndim == 2 and tokens.shape[0] == self.examples:
                self.real = tokens != padding % args[1].shape[0]
        return result

    def _is_bystander(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Most calls are, and a small model's time would go into seeing that the long way."""
        assert self._watched is not None and self.tail is not None
        if self.tail.product is not None:
            return False
        for each in (*args, *kwargs.values()) if kwargs else args:
            if id(each) in self._watched:
                return False
            if type(each) in (list, tuple) and not self._watched.isdisjoint(map(id, each)):
                return False
        return True

    def beyond_mask(self) -> list[int]:
        """The layers, by index, that have other positions than the padding's."""
        if self.real is None:
            return []
        counts = ([use.whitened.shape[1] for use in uses] for uses in self.uses)
        return [index for index, own in enumerate(counts) if self.real.shape[1] not in own]

    def lengths(self, layout: OutputLayout, beyond_mask: Sequence[int] = ()) -> list[Tensor | None]:
        """For each layer (n, 2), with a row for each novelty. None where it has no such rows."""
        found: list[Tensor | None] = []
        for index, uses in enumerate(self.uses):
            flat, real = is_flat(layout), None if index in beyond_mask else self.real
            sums = [use.by_example(real) if flat else use.by_position(layout) for use in uses]
            own = [] if self._unscored[index] else [each for each in sums if each is not None]
            found.append(torch.stack(own).mean(dim=0) if len(own) > 1 else own[0] if own else None)
        return found


class Watching(TorchFunctionMode):
    """Unlike a hook it belongs to one thread, and sees a weight wherever it is used."""

    def __init__(self, reading: Callable[..., Any]) -> None:
        super().__init__()
        self.reading = reading

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self.reading(func, args, kwargs or {})


def argument_names(model: nn.Module) -> tuple[str, ...]:
    """Of those that its forward takes by position or by keyword."""
    try:
        parameters = inspect.signature(innermost(model).forward).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def by_name(names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's inputs, and those in any dict among them, in an order that is not the caller's."""
    named = {**dict(zip(names, args, strict=False)), **kwargs}
    for value in (*args, *kwargs.values()):
        if isinstance(value, dict):
            named.update({key: item for key, item in value.items() if isinstance(key, str)})
    order = [name for name in names if name in named] + sorted(named)
    return {name: named[name] for name in order}
