"""What one forward pass shows of an input: the last layer's features, and the activations."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...activations.products import name_of, product_of
from ...activations.watcher import Watcher
from ...model.interceptor import Args, Kwargs, TorchFunction
from .tail import Tail


class Reading(TorchFunctionMode):
    """Watches one pass, as a context or as a sandbox's handler, and changes no result.

    Unlike a hook it belongs to one thread, and sees a weight wherever it is used. `last` are the
    last layer's selected tensors, if any.
    """

    def __init__(self, last: Sequence[Tensor], watcher: Watcher | None = None) -> None:
        super().__init__()
        self.tail = Tail(last)
        self.watcher = watcher
        self._known: set[int] | None = None
        if not torch.compiler.is_compiling():  # which cannot follow `id`
            self._known = set(map(id, [*last, *(watcher.weights if watcher else ())]))

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self.handle(func, args, kwargs or {})

    def handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        """Call a torch function, and take note of it."""
        result = func(*args, **kwargs)
        if self._is_bystander(args, kwargs):
            return result
        name = name_of(func)
        product = product_of(name, args, kwargs)
        if self.tail.selected:
            self.tail.see(name, args, kwargs, result, product)
        if self.watcher is not None and product is not None:
            self.watcher.see(product)
        return result

    def _is_bystander(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether a call concerns no known layer. Most do not, and a longer look would be felt."""
        if self._known is None or self.tail.product is not None:
            return False
        for value in (*args, *kwargs.values()) if kwargs else args:
            if id(value) in self._known:
                return False
            if isinstance(value, (list, tuple)) and not self._known.isdisjoint(map(id, value)):
                return False
        return True
