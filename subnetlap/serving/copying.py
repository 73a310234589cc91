"""A served module's own copy of the model."""

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from itertools import chain

from torch import Tensor, nn

from ..errors import UnsupportedModelError
from ..model.comparison import gap, rounding_bounds
from ..model.interceptor import Args, Kwargs, TorchFunction, intercepting
from ..model.output_reader import OutputReader
from ..model.stand_ins import set_class
from ..model.unwrapping import innermost
from ..support.torch_internals import MODULE_BOOKKEEPING, tree_flatten


def private_copy(model: nn.Module) -> nn.Module:
    """Copy the model, frozen and in eval mode, so that nothing done to either reaches the other."""
    model = innermost(model)
    attributes = [
        value
        for owner in chain(model.modules(), model.parameters())
        for name, value in vars(owner).items()
        if name not in MODULE_BOOKKEEPING
    ]
    # `deepcopy` refuses a tensor with a graph, as weight norm and caches leave on a module.
    leaves = tree_flatten([*attributes, *model.buffers()])[0]
    by_hand = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_leaf]
    # Of a buffer it copies the whole storage, which not every kind of device can do.
    by_hand += [b for b in model.buffers() if type(b) is Tensor and not b.is_cpu]
    # It calls a parameter's class with the arguments of `nn.Parameter`, whatever that class takes.
    by_hand += [w for w in model.parameters() if type(w).__deepcopy__ is nn.Parameter.__deepcopy__]
    memo: dict[int, object] = {id(tensor): _bare_copy(tensor) for tensor in by_hand}
    with suppress(Exception):
        return _frozen(_copy_with_attributes(model, dict(memo)))
    parts = {id(part): part for part in chain(model.modules(), model.parameters(), model.buffers())}
    memo |= {id(value): value for value in attributes if not _can_copy(value, {**parts, **memo})}
    try:
        return _frozen(_copy_with_attributes(model, memo))
    except Exception as error:
        raise UnsupportedModelError(
            f"to_module runs its own copy of the model, but copy.deepcopy fails on it ({error}). "
            "Remove the hook or attribute that cannot be copied, or use predict."
        ) from error


def require_same_outputs(original: Tensor, copied: Tensor, rounding: float) -> None:
    """Refuse a copy whose outputs are not the original's, up to this machine epsilon's rounding."""
    if gap(original, copied) > rounding_bounds(rounding)[1]:
        raise UnsupportedModelError(
            "to_module runs its own copy of the model, but the copy gives other outputs. Look for "
            "state that copy.deepcopy loses: a __getstate__ or __deepcopy__ that leaves some out, "
            "or a table outside the model that knows its modules or weights. Or use predict."
        )


def require_no_use_of(
    originals: Iterable[Tensor], model: nn.Module, output: OutputReader, args: Args, kwargs: Kwargs
) -> None:
    """Run the copy of a model, and refuse it if it reaches any of the original's tensors."""
    forbidden = set(map(id, originals))

    def check(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if not forbidden.isdisjoint(map(id, (*args, *kwargs.values()))):
            raise UnsupportedModelError(
                "to_module runs its own copy of the model, but the copy still reaches the "
                "original's weights, through a lambda, a hook, an output function or a global. "
                "Make that a method of the module, which is copied with it, or use predict."
            )
        return func(*args, **kwargs)

    intercepting(check, lambda: output.run(model, args, kwargs))


def _bare_copy(tensor: Tensor) -> Tensor:
    """A copy of the values, in the tensor's class."""
    copy = tensor.detach().clone()
    set_class(copy, type(tensor))
    return copy


def _copy_with_attributes(model: nn.Module, memo: dict[int, object]) -> nn.Module:
    """A deep copy, with the attributes of its tensors too, which `deepcopy` drops."""
    copy = deepcopy(model, memo)
    for tensor in chain(model.parameters(), model.buffers()):
        if id(tensor) in memo:
            vars(memo[id(tensor)]).update(deepcopy(vars(tensor), memo))
    return copy


def _frozen(model: nn.Module) -> nn.Module:
    model.eval()  # a model's own `train` often returns nothing
    model.requires_grad_(False)
    return model


def _can_copy(value: object, memo: dict[int, object]) -> bool:
    """Locks, files and connections cannot be, and the copy shares them."""
    try:
        deepcopy(value, memo)
    except Exception:
        return False
    return True
