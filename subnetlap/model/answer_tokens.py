"""A language model as a classifier: the logits of a few tokens, after the last real one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.padding import DECODER_MASK, MASK
from ..errors import SubnetlapError
from ..types import Array
from .hugging_face import is_encoder_decoder, special_token, vocabulary_layer
from .interceptor import Args, Kwargs, TorchFunction, intercepting
from .results import logits_of
from .signature import signature_of
from .unwrapping import innermost

_BY_TOKEN = ("_ids", "_mask", "inputs_embeds")  # how the names of such inputs end
_KEPT_LOGITS = ("logits_to_keep", "num_logits_to_keep")  # count from the end; 0 keeps all

_Inputs = Kwargs  # all of a call's arguments, by name


@dataclass(frozen=True)
class AnswerTokens:
    """An `output=` for a causal language model: these tokens' logits at the last real position.

    The result is (batch, len(tokens)), so label i stands for `tokens[i]`. It is that of each prompt
    alone, whichever side `attention_mask` pads. An encoder-decoder answers after its
    `decoder_input_ids`, or without any, in its first token.

    If the model was trained on shifted positions, pass its `position_ids`, and they are kept.
    Without a mask, the config's `pad_token_id` marks the end, or else the last position is read. A
    Hugging Face model's vocabulary layer runs at that one position alone. A model that itself keeps
    only its last logits is refused on padded prompts.

    >>> model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    >>> prompts, y = torch.randint(50, (20, 6)), torch.randint(2, (20,))
    >>> answers = sl.AnswerTokens([17, 42])
    >>> sl.fit(model, [(prompts, y)], "classification", output=answers).predict(prompts).probs.shape
    torch.Size([20, 2])
    """

    tokens: Sequence[int] | Array

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", _token_ids(self.tokens))


def answer_logits(answers: AnswerTokens, model: nn.Module, args: Args, kwargs: Kwargs) -> Tensor:
    """Call the model, and return (batch, answers) logits. A prompt of padding alone gets NaN."""
    inner = innermost(model)
    names = _argument_names(inner, len(args))
    inputs = dict(zip(names, args, strict=True)) | kwargs
    # The last positions are padding once that has moved to the right.
    inputs |= {name: 0 for name in _KEPT_LOGITS if name in inputs}
    inputs, mask = _prepared(inner, inputs)
    trailing = None if mask is None else (mask.flip(1).ne(0).cumsum(1) == 0).sum(1)
    args = tuple(inputs.pop(name) for name in names)
    result, positions = _with_one_position(inner, trailing, lambda: model(*args, **inputs))
    logits = logits_of(result)
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise SubnetlapError(
            f"AnswerTokens needs logits shaped (batch, positions, vocabulary), but the model "
            f"returned {got}. Pass a language model, or a function of its result as output=."
        )
    if max(answers.tokens) >= logits.shape[2]:
        raise SubnetlapError(
            f"AnswerTokens has the token {max(answers.tokens)}, but the model's vocabulary has "
            f"only {logits.shape[2]}; take the ids from the model's own tokeniser."
        )
    tokens = torch.tensor(answers.tokens, device=logits.device)
    chosen = _last_real(logits, trailing)[:, 0].index_select(1, tokens)
    if mask is None or trailing is None:
        return chosen
    positions = positions or logits.shape[1]
    is_unread = trailing >= positions
    if not torch.compiler.is_compiling() and positions < mask.shape[1] and bool(is_unread.any()):
        raise SubnetlapError(
            f"AnswerTokens reads the last real position, but the model keeps logits for only the "
            f"last {positions} of {mask.shape[1]}, as with logits_to_keep. Let it keep all, or pad "
            "on the left and pass output=lambda result: result.logits[:, -1, tokens]."
        )
    is_unread = is_unread | (mask == 0).all(1)
    return chosen.masked_fill(is_unread.unsqueeze(1).to(chosen.device), torch.nan)


def mask_for_answers(model: nn.Module, real: Tensor) -> Tensor:
    """The real positions after `answer_logits` has moved the padding. An encoder's stay."""
    if is_encoder_decoder(innermost(model)):
        return real
    return _padded_on_the_right({MASK: real}, MASK, [MASK])[MASK]


def _token_ids(tokens: object) -> tuple[int, ...]:
    """A tokeniser gives each word as a list of ids, which will do if it holds just one."""
    try:
        ids = np.asarray(tokens.tolist() if isinstance(tokens, Tensor) else tokens)
    except ValueError:
        ids = np.empty(0)
    are_ids = ids.dtype.kind in "iu" and ids.ndim and ids.size == len(ids) > 0
    if not are_ids or ids.min() < 0 or len(np.unique(ids)) < ids.size:
        raise SubnetlapError(
            f"AnswerTokens takes one distinct token id for each answer; got {tokens!r}. For words, "
            'pass [tokenizer.encode(" yes", add_special_tokens=False)[0], ...].'
        )
    return tuple(ids.flatten().tolist())


def _argument_names(model: nn.Module, count: int) -> list[str]:
    names = signature_of(model).positional if count else ()
    return [*names, *(f"argument {place}" for place in range(len(names), count))][:count]


def _prepared(model: nn.Module, inputs: _Inputs) -> tuple[_Inputs, Tensor | None]:
    """The inputs with the answering side's padding on the right, and that side's mask."""
    if not is_encoder_decoder(model):
        if inputs.get(MASK) is None:
            return inputs, _implied_mask(model, inputs)
        inputs = _padded_on_the_right(inputs, MASK, list(inputs))
        return inputs, inputs[MASK]
    names = [name for name in inputs if name.startswith("decoder_") and inputs[name] is not None]
    if DECODER_MASK in names:
        inputs = _padded_on_the_right(inputs, DECODER_MASK, names)
    elif not names:
        first = next(value for value in inputs.values() if isinstance(value, Tensor))
        start = special_token(model, "decoder_start")
        if start is None:
            raise SubnetlapError("The model has no decoder_start_token_id; pass decoder_input_ids.")
        inputs["decoder_input_ids"] = torch.full((first.shape[0], 1), start, device=first.device)
    return inputs, inputs.get(DECODER_MASK)


def _implied_mask(model: nn.Module, inputs: _Inputs) -> Tensor | None:
    """By the padding token, as Hugging Face's sequence classifiers find the last real one."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    first, *further = tensors
    for name in further:
        if not name.endswith("_ids"):
            raise SubnetlapError(
                f"AnswerTokens cannot tell whether {name} marks padding. Give the model an input "
                "named attention_mask, or pass a function of its result as output=."
            )
    ids = tensors.get("input_ids", tensors[first])
    pad = special_token(model, "pad")
    return ids != pad if pad is not None and ids.ndim == 2 else None


def _padded_on_the_right(inputs: _Inputs, mask_name: str, names: list[str]) -> _Inputs:
    """The inputs, with each row of those in `names` turned until it starts with a real token.

    No causal model looks at padding that comes later. Padding that comes first shifts the position
    ids, which each architecture counts in its own way, and runs through any recurrent state.
    """
    mask = inputs[mask_name]
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise SubnetlapError(
            "AnswerTokens needs an attention_mask shaped (batch, positions), with 0 for padding."
        )
    length = mask.shape[1]
    moved = {}
    leading = (mask.ne(0).cumsum(1) == 0).sum(1, keepdim=True)
    order = (torch.arange(length, device=mask.device) + leading) % length
    for name in names:
        value = inputs[name]
        if not isinstance(value, Tensor) or value.ndim < 2 or value.shape[1] != length:
            continue
        if name.endswith(_BY_TOKEN) or (name == names[0] and not value.is_floating_point()):
            moved[name] = _take(value.expand(mask.shape[0], *value.shape[1:]), order)
        elif not name.startswith("pixel_values"):
            raise SubnetlapError(
                f"AnswerTokens cannot tell whether {name} has a value for each token. If it has, "
                f"end its name in _ids; if not, pad the prompts to another length than {length}."
            )
    return inputs | moved


def _take(values: Tensor, places: Tensor) -> Tensor:
    """(batch, positions, ...) at `places` (batch, n)."""
    index = places.to(values.device).reshape(*places.shape, *[1] * (values.ndim - 2))
    return values.gather(1, index.expand(-1, -1, *values.shape[2:]))


def _last_real(values: Tensor, trailing: Tensor | None) -> Tensor:
    """(batch, 1, ...), from before each row's `trailing` positions of padding.

    They are counted from the end, as a tuned prompt or an image may add positions in front.
    """
    if trailing is None or values.shape[1] == 1:
        return values[:, -1:]
    return _take(values, (values.shape[1] - 1 - trailing).clamp(min=0).unsqueeze(1))


def _with_one_position(
    model: nn.Module, trailing: Tensor | None, call: Callable[[], object]
) -> tuple[object, int | None]:
    """`call`, with a Hugging Face model's vocabulary layer applied at the last real position only.

    What follows that layer treats each position alone. A hook would be seen by other threads.
    It also returns how many positions that layer was given, if it was seen.
    """
    layer = vocabulary_layer(model)
    if layer is None or torch.compiler.is_compiling():
        return call(), None
    weight = layer.weight
    positions = None

    def route(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        nonlocal positions
        if func is F.linear and len(args) > 1 and args[1] is weight and args[0].ndim == 3:
            positions = args[0].shape[1]
            args = (_last_real(args[0], trailing), *args[1:])
        return func(*args, **kwargs)

    result = intercepting(route, call)
    return result, positions
