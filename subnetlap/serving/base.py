"""What every served module has: its own copy of the model, which stays in eval mode."""

import inspect
from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import chain
from types import MethodType
from typing import Any, Self

from torch import Tensor, nn

from ..errors import SubnetlapError, UnsupportedModelError
from ..model.interceptor import intercepting
from ..model.output_reader import OutputReader
from ..model.unwrapping import innermost
from ..support.torch_internals import MODULE_BOOKKEEPING, Convertible, tree_flatten

FIELDS = ("mean", "variance", "probs", "total_variance", "novelty")


class ServedModule(Convertible):
    exportable: bool

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.register_load_state_dict_pre_hook(_require_whole_state)
        self._take_signature()

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in super().__getstate__().items() if name != "forward"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_signature()

    def _take_signature(self) -> None:
        """The model's, by which torch.export names the inputs and matches `dynamic_shapes`."""

        def forward(self: ServedModule, *args: Any, **kwargs: Any) -> Any:
            return type(self).forward(self, *args, **kwargs)

        with suppress(TypeError, ValueError):  # TorchScript has none
            given = inspect.signature(self.model.forward).parameters.values()
            own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
            vars(forward)["__signature__"] = inspect.Signature([own, *given])
            vars(self)["forward"] = MethodType(forward, self)

    def train(self, mode: bool = True) -> Self:
        """The posterior is of the model in eval mode, so that is where the model stays."""
        self.training = mode
        return self


def private_copy(model: nn.Module) -> nn.Module:
    """Frozen and in eval mode, so that nothing done to either reaches the other."""
    model = innermost(model)
    held = [
        value
        for module in model.modules()
        for name, value in vars(module).items()
        if name not in MODULE_BOOKKEEPING
    ]
    # `deepcopy` refuses a tensor with a graph, as weight norm and caches leave on a module.
    tensors = (
        leaf for leaf in tree_flatten([*held, *model.buffers()])[0] if isinstance(leaf, Tensor)
    )
    memo: dict[int, Any] = {id(each): each.detach().clone() for each in tensors if not each.is_leaf}
    # Of a buffer it copies the whole storage, which not every kind of device can do.
    elsewhere = (each for each in model.buffers() if type(each) is Tensor and not each.is_cpu)
    memo |= {id(each): each.detach().clone() for each in elsewhere}
    with suppress(Exception):
        return _frozen(deepcopy(model, dict(memo)))
    own = {id(each): each for each in chain(model.modules(), model.parameters(), model.buffers())}
    memo |= {id(value): value for value in held if not _can_copy(value, own | memo)}
    try:
        return _frozen(deepcopy(model, memo))
    except Exception as error:
        raise UnsupportedModelError(
            f"to_module runs its own copy of the model, but copy.deepcopy fails on it ({error}). "
            "Remove the hook or attribute that cannot be copied, or use predict."
        ) from error


def require_no_use_of(
    originals: Collection[int],
    model: nn.Module,
    output: OutputReader,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """Run the copy, and see that it reaches none of the tensors with these ids."""

    def check(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(id(each) in originals for each in (*args, *kwargs.values())):
            raise UnsupportedModelError(
                "to_module runs its own copy of the model, but the copy still reaches the "
                "original's weights, through a lambda, a hook, an output function or a global. "
                "Make that a method of the module, which is copied with it, or use predict."
            )
        return func(*args, **kwargs)

    intercepting(check, lambda: output.run(model, args, kwargs))


def _frozen(model: nn.Module) -> nn.Module:
    model.eval()  # a model's own `train` often returns nothing
    model.requires_grad_(False)
    return model


def _can_copy(value: Any, memo: dict[int, Any]) -> bool:
    """Locks, files and connections cannot be, and the copy shares them."""
    try:
        deepcopy(value, memo)
    except Exception:
        return False
    return True


def _require_whole_state(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Other weights under this posterior, or the reverse, would give numbers that mean nothing."""
    given = {key[len(prefix) :] for key in state if key.startswith(prefix)}
    own = set(module.state_dict())
    if given & own and (missing := sorted(own - given)):
        raise SubnetlapError(
            f"The state dict lacks {missing[0]}, and a posterior holds only with its own model's "
            "weights. Load the whole state dict of a module that to_module made in the same way."
        )
