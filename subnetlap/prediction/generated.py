"""The prediction for each token that a model has generated."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..likelihoods.links.base import Fields
from ..likelihoods.links.quadrature import Quadrature
from ..model.unwrapping import innermost
from ..posterior.state import FitState
from ..support.devices import CPU
from .calibration import Calibration
from .collect import Collector
from .exact import Linearised
from .result import Prediction

_TOKEN_INPUTS = ("input_ids", "attention_mask")


def predict_generated(
    state: FitState,
    calibration: Calibration | None,
    session: Session,
    read: Callable[[Any], Iterable[Batch]],
    result: Any,
    prompt: Any,
    samples: int | None,
) -> Prediction:
    if not state.likelihood.labels.are_shifted:
        raise SubnetlapError('predict_generated needs a fit with the likelihood "next_token".')
    generated = Generated.of(session.sandbox.model, result, prompt)
    collector = AnswerCollector(generated, session.dtype, session.sandbox.device)
    link = Quadrature(session.dtype, samples=samples)
    reader = Linearised(session, state, link, collector, None, False, calibration, adjusts=True)
    # The guarantees speak of text like the calibration data's, which the model's own is not.
    return Prediction(reader.predict(read(generated.inputs)))


@dataclass(frozen=True, eq=False)
class Generated:
    """Prompts with their answers, as the model saw them while it generated."""

    inputs: Any  # for one call of the model
    tokens: Tensor  # (sequences, new), on the CPU
    is_real: Tensor  # the same: up to and with the end token

    @classmethod
    def of(cls, model: nn.Module, result: Any, prompt: Any) -> "Generated":
        model, sequences = (
            innermost(model),
            _tokens(getattr(result, "sequences", result), "generated"),
        )
        given = dict(prompt) if isinstance(prompt, Mapping) else {"input_ids": prompt}
        if others := [name for name in given if name not in _TOKEN_INPUTS]:
            raise SubnetlapError(
                f"predict_generated cannot extend {others[0]} over the answer. Pass a prompt of "
                "input_ids and attention_mask, or build the whole inputs and call predict."
            )
        ids = _tokens(given.get("input_ids"), "prompt")
        if given.get("attention_mask") is None:
            given["attention_mask"] = _implied_mask(model, ids)
        mask, length = _tokens(given["attention_mask"], "attention_mask") != 0, ids.shape[1]
        copies = len(sequences) // len(ids)  # with num_return_sequences, they follow one another
        ids, mask = (each.repeat_interleave(copies, dim=0) for each in (ids, mask))
        if sequences.shape[1] <= length or not torch.equal(sequences[:, :length], ids):
            raise SubnetlapError(
                f"The generated sequences {tuple(sequences.shape)} do not each begin with their "
                "prompt and go on; pass all that generate returned, and the prompt that it got."
            )
        if not mask[:, -1].all():
            raise SubnetlapError(
                "The prompt is padded on the right, so its answer continues the padding; generate "
                'again with tokenizer.padding_side = "left".'
            )
        tokens = sequences[:, length:]
        is_end = torch.isin(tokens, _special(model, "eos"))
        mask = torch.cat([mask, torch.ones_like(is_end)], dim=1)[:, :-1].long()
        inputs = _inputs(model, sequences[:, :-1], mask)
        return cls(inputs, tokens, is_end.cumsum(dim=1) - is_end.long() == 0)


class AnswerCollector(Collector):
    """Keeps of each position the token that came next."""

    def __init__(self, generated: Generated, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device, covariance=False)
        self._generated, self._done = generated, 0

    def add(self, fields: Fields) -> None:
        place = slice(self._done, self._done + len(fields["mean"]))
        tokens, is_real = self._generated.tokens[place], self._generated.is_real[place]
        self._done, kept = place.stop, {"classes": tokens.masked_fill(~is_real, -1)}
        for name, values in fields.items():
            values = values[:, -tokens.shape[1] :]
            if values.ndim == 3:
                index = tokens.clamp(max=values.shape[2] - 1).to(values.device)
                values = values.gather(2, index.unsqueeze(2)).squeeze(2)
            kept[name] = values.masked_fill(~is_real.to(values.device), math.nan)
        super().add(kept)


def _tokens(value: Any, name: str) -> Tensor:
    value = torch.as_tensor(value) if isinstance(value, np.ndarray) else value
    if not isinstance(value, Tensor) or value.ndim != 2 or not value.numel():
        got = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise SubnetlapError(
            f"{name} must be token ids shaped (sequences, positions), as from a tokeniser with "
            f'return_tensors="pt"; got {got}.'
        )
    return value.to(CPU).long()


def _special(model: nn.Module, name: str) -> Tensor:
    """No, one or several ids."""
    configs = (getattr(model, each, None) for each in ("generation_config", "config"))
    found = (getattr(config, f"{name}_token_id", None) for config in configs)
    ids: Any = next((each for each in found if each is not None), [])
    return torch.as_tensor(ids, dtype=torch.long, device=CPU).flatten()


def _implied_mask(model: nn.Module, ids: Tensor) -> Tensor:
    """As `generate` infers it: by the padding token, unless that also ends a text."""
    padding = _special(model, "pad")
    return ~torch.isin(ids, padding[~torch.isin(padding, _special(model, "eos"))])


def _inputs(model: nn.Module, ids: Tensor, mask: Tensor) -> Any:
    """`generate` counts positions from the first real token, which a plain call does not."""
    base = getattr(model, "get_base_model", lambda: model)()
    names = inspect.signature(base.forward).parameters
    if "attention_mask" not in names:
        if not mask.all():
            raise SubnetlapError("The model takes no attention_mask; pass prompts without padding.")
        return ids
    inputs = {
        "input_ids" if "input_ids" in names else next(iter(names)): ids,
        "attention_mask": mask,
    }
    if "position_ids" in names and not mask.all():
        inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)
    return inputs
