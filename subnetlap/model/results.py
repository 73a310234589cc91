"""Finding tensors in whatever a model returns."""

from collections.abc import Mapping

from torch import Tensor

from ..data.values import UserValue
from ..errors import SubnetlapError

Key = str | int


def logits_of(result: UserValue) -> UserValue:
    """The one tensor in a result that has a usual name for it; or else the result itself."""
    if isinstance(result, Mapping):
        result = result.get("logits", result.get("out", result))  # "out": torchvision's segmenters
    elif isinstance(result, tuple | list) and len(result) == 1:
        result = result[0]
    return getattr(result, "logits", result)


def entries_of(result: UserValue) -> dict[Key, UserValue]:
    """What the result holds, by key, name or index. A tensor holds nothing."""
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    if isinstance(result, Tensor):
        return {}
    names = getattr(result, "__dataclass_fields__", None) or getattr(result, "__dict__", ())
    return {name: getattr(result, name) for name in names if not name.startswith("_")}


def items_of(result: UserValue) -> UserValue:
    """Hugging Face's result as the tuple that it stands for; any other as it is."""
    return result.to_tuple() if hasattr(result, "to_tuple") else result


def entry(result: UserValue, key: Key) -> UserValue:
    """The part of the result that `key` names.

    An index counts a mapping's values too, as it does for Hugging Face's results.
    """
    entries = entries_of(result)
    if entries.get(key) is not None:
        return entries[key]
    if isinstance(key, int) and -len(entries) <= key < len(entries):
        return list(entries.values())[key]
    value = getattr(result, str(key), None)  # a property, say
    if isinstance(value, Tensor) and not isinstance(result, Tensor):
        return value
    cure = "Choose among those" if entries else "For a part of it, pass output=lambda f: f[:, 0]"
    raise SubnetlapError(f"The model's result has no {key!r}: it is {described(result)}. {cure}.")


def described(result: UserValue) -> str:
    """What kind of value the result is and what it holds, for an error."""
    if isinstance(result, Tensor):
        return f"one {result.dtype} tensor"
    kind = type(result).__name__
    keys = list(entries_of(result))
    if isinstance(result, tuple | list) and not hasattr(result, "_fields"):
        return f"a {kind} of {len(keys)}"
    return f"a {kind} with {keys}" if keys else f"a {kind}"
