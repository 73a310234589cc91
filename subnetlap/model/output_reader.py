"""`output=`: from a call of the model to the tensor that the likelihood speaks of."""

import hashlib
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Self, TypeAlias

from torch import Tensor, nn

from ..data.values import UserValue, has_items
from ..errors import SubnetlapError, UnsupportedModelError
from ..support.torch_internals import tree_flatten
from .answer_tokens import AnswerTokens, answer_logits, mask_for_answers
from .heads import HeadForm
from .interceptor import Args, Kwargs
from .results import Key, described, entry, logits_of

_OneOutput: TypeAlias = Key | Callable[[UserValue], UserValue]
OutputLike: TypeAlias = _OneOutput | AnswerTokens | Sequence[_OneOutput] | Mapping[str, _OneOutput]

_FORMS = (
    "output must be a key, an index or a function of the model's result, a tuple or dict of "
    "those, or sl.AnswerTokens"
)
_MEAN_AND_VARIANCE = (
    ' For (mean, variance), use "heteroscedastic" with '
    "output=lambda r: torch.column_stack([r[0], r[1].log()])."
)


@dataclass(frozen=True)
class OutputReader:
    """Calls the model, and takes from its result what `output=` and the likelihood ask for."""

    source: OutputLike | None = None  # None takes the tensor, or its usual name
    # These follow from the likelihood.
    form: HeadForm | None = None
    head: int | None = None  # the one that is read, by its place in the form's keys; None for all
    pairs: bool = False  # whether the arguments hold two inputs, each of which gets a reward

    @classmethod
    def of(cls, output: "OutputLike | Self | None") -> Self:
        """The reader for the user's `output=`, which is checked."""
        if isinstance(output, cls):
            return output
        if output is None or isinstance(output, AnswerTokens):
            return cls(output)
        if isinstance(output, Mapping) and output:
            return cls({key: _checked(value) for key, value in output.items()})
        if isinstance(output, tuple | list) and output:
            return cls(tuple(map(_checked, output)))
        return cls(_checked(output))

    def read(self, model: nn.Module, args: Args, kwargs: Kwargs) -> Tensor:
        """Call the model, and return the one tensor. This is plain code, which can be traced."""
        if self.form is not None:
            assert self.head is not None
            return self.form.outputs(self.run(model, args, kwargs))[self.head]
        result = logits_of(self.run(model, args, kwargs))
        if isinstance(result, Tensor) and result.is_floating_point():
            return result
        giver = "The model returned" if self.source is None else "output= gave"
        hint = _MEAN_AND_VARIANCE if has_items(result, 2) else ""
        raise UnsupportedModelError(
            f"{giver} {described(result)}, not a floating-point tensor or an object with .logits. "
            "Say which tensor to predict with output=: a key, an index, or a function of the "
            f"model's result. fit also takes a likelihood for each of several.{hint}"
        )

    def mask_as_run(self, model: nn.Module, real: Tensor | None) -> Tensor | None:
        """Where the real positions of the user's inputs lie in those that the model gets."""
        if real is not None and isinstance(self.source, AnswerTokens):
            return mask_for_answers(model, real)
        return real

    def views(self) -> list[Self]:
        """A reader for each head; or for pairs, this one and one for single inputs."""
        if self.form is not None:
            return [replace(self, head=head) for head in range(len(self.form.keys))]
        return [self, replace(self, pairs=False)] if self.pairs else []

    def saved(self) -> dict[str, UserValue] | None:
        """The JSON for a file; None for the default. Of a function it holds only a digest."""
        return None if self.source is None else _saved(self.source)

    @classmethod
    def restored(cls, saved: Mapping[str, UserValue] | None) -> Self | None:
        """Read what `saved` wrote. None if that had a function, which the user must pass again."""
        try:
            return cls.of(None if saved is None else _restored(saved))
        except _HoldsCode:
            return None

    def run(self, model: nn.Module, args: Args, kwargs: Kwargs) -> UserValue:
        """Call the model, and return what `output=` gives, unchecked."""
        if isinstance(self.source, AnswerTokens):
            return answer_logits(self.source, model, args, kwargs)
        result = model(*args, **kwargs)
        return result if self.source is None else _part(result, self.source)


class _HoldsCode(Exception):
    """A saved output has a function."""


def _checked(output: object) -> _OneOutput:
    if isinstance(output, numbers.Integral) and not isinstance(output, bool):
        return int(output)
    if isinstance(output, str) or (callable(output) and not isinstance(output, type)):
        return output
    raise SubnetlapError(f"{_FORMS}; got {output!r}.")


def _part(result: UserValue, source: UserValue) -> UserValue:
    if isinstance(source, dict):
        return {key: _part(result, part) for key, part in source.items()}
    if isinstance(source, tuple):
        return tuple(_part(result, part) for part in source)
    return source(result) if callable(source) else entry(result, source)


def _saved(source: UserValue) -> dict[str, UserValue]:
    if isinstance(source, AnswerTokens):
        return {"answer_tokens": list(source.tokens)}
    if isinstance(source, dict):
        return {"names": list(source), "parts": list(map(_saved, source.values()))}
    if isinstance(source, tuple):
        return {"parts": list(map(_saved, source))}
    if not callable(source):
        return {"key": source}
    name = getattr(source, "__name__", type(source).__name__)
    return {"function": name, "digest": _digest(source)}


def _restored(saved: Mapping[str, UserValue]) -> UserValue:
    if "function" in saved:
        raise _HoldsCode
    if "answer_tokens" in saved:
        return AnswerTokens(saved["answer_tokens"])
    if "key" in saved:
        return saved["key"]
    parts = tuple(map(_restored, saved["parts"]))
    return dict(zip(saved["names"], parts, strict=True)) if "names" in saved else parts


def _digest(function: Callable[..., object]) -> str:
    """Of its bytecode and the values that it uses; empty unless all of those are plain."""
    if not inspect.isfunction(function):
        return ""
    code = function.__code__
    used = inspect.getclosurevars(function)
    outside = {**used.globals, **used.nonlocals}
    values = code.co_consts, function.__defaults__, function.__kwdefaults__, outside
    leaves = [a.__name__ if inspect.ismodule(a) else a for a in tree_flatten(values)[0]]
    plain = int | float | str | slice | EllipsisType | None
    if not all(isinstance(leaf, plain) for leaf in leaves):
        return ""
    return hashlib.sha256(code.co_code + repr((leaves, code.co_names)).encode()).hexdigest()[:16]
