"""The prediction for each token that a model has generated."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..jacobians.differentiator import Session
from ..likelihoods.links.base import Fields
from ..model.signature import parameters_of
from ..model.unwrapping import innermost
from ..posterior.state import FitState
from ..support.devices import CPU
from ..types import Inputs
from .calibration import Calibration
from .choice import choose_predictor
from .collect import Collector
from .endings import Endings
from .predictor import Wanted
from .result import Prediction

_READ = ("input_ids", "attention_mask", "eos_token_id", "pad_token_id", "generation_config")
_TIED = 1e-4  # logits this close may swap places between a pass with a cache and one without


@dataclass(frozen=True, eq=False)
class Generated:
    """Prompts with their answers, as the model saw them while it generated."""

    inputs: Inputs  # for one call of the model
    tokens: Tensor  # (sequences, new), on the CPU
    endings: Endings

    @classmethod
    def of(cls, model: nn.Module, result: object, prompt: object) -> "Generated":
        """From what `model.generate` returned, and the tokens or mapping that it got."""
        model = innermost(model)
        sequences = _tokens(getattr(result, "sequences", result), "generated")
        given = dict(prompt) if isinstance(prompt, Mapping) else {"input_ids": prompt}
        setting = int | float | str | None  # such as max_new_tokens
        others = [k for k, v in given.items() if k not in _READ and not isinstance(v, setting)]
        if others:
            raise SubnetlapError(
                f"predict_generated cannot extend {others[0]} over the answer. Pass a prompt of "
                "input_ids and attention_mask, or build the whole inputs and call predict."
            )
        ids = _tokens(given.get("input_ids"), "prompt")
        ends, fillers = (_special(model, given, name) for name in ("eos", "pad"))
        if given.get("attention_mask") is None:  # as generate infers it
            given["attention_mask"] = ~torch.isin(ids, fillers[~torch.isin(fillers, ends)])
        mask = _tokens(given["attention_mask"], "attention_mask") != 0
        length = ids.shape[1]
        copies = len(sequences) // len(ids)  # with num_return_sequences, they follow one another
        ids = ids.repeat_interleave(copies, dim=0)
        mask = mask.repeat_interleave(copies, dim=0)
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
        are_given = any(given.get(key) is not None for key in ("eos_token_id", "generation_config"))
        endings = Endings(ends, torch.cat([fillers, ids[~mask].unique()]), are_given)
        mask = torch.cat([mask.long(), torch.ones_like(tokens)], dim=1)[:, :-1]
        return cls(_inputs(model, sequences[:, :-1], mask), tokens, endings)


def predict_generated(
    session: Session,
    state: FitState,
    calibration: Calibration | None,
    groups: Iterable[Batch],
    text: Generated,
    wanted: Wanted,
) -> Prediction:
    """Predict for the `groups` of the text's inputs, and keep what speaks of its new tokens."""
    predictor, groups = choose_predictor(session, state, calibration, groups, wanted)
    collector = Collector(session.dtype, session.device)
    start = 0
    for group, fields in predictor.predict(groups, wanted):
        place = slice(start, start + len(group.batch))
        collector.add(_at_tokens(fields, text.tokens[place]))
        start = place.stop
        del fields
    fields = collector.joined()
    is_real = text.endings.is_real(text.tokens, fields.pop("gap").to(CPU) <= _TIED)
    is_over = ~is_real.to(session.device)
    fields = {name: values.masked_fill(is_over, math.nan) for name, values in fields.items()}
    classes = text.tokens.to(session.device).masked_fill(is_over, -1)
    # The guarantees speak of text like the calibration data's, which the model's own is not.
    return Prediction({"classes": classes, **fields})


def _at_tokens(fields: Fields, tokens: Tensor) -> Fields:
    """Keep of each of the last positions the token that came next, and its gap to the likeliest."""
    kept = {}
    for name, values in fields.items():
        values = values[:, -tokens.shape[1] :]
        if values.ndim == 3:
            index = tokens.clamp(max=values.shape[2] - 1).to(values.device)
            values = values.gather(2, index.unsqueeze(2)).squeeze(2)
        kept[name] = values
    return kept | {"gap": fields["mean"][:, -tokens.shape[1] :].amax(dim=2) - kept["mean"]}


def _tokens(value: object, name: str) -> Tensor:
    value = torch.as_tensor(value) if isinstance(value, np.ndarray) else value
    if not isinstance(value, Tensor) or value.ndim != 2 or not value.numel():
        got = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise SubnetlapError(
            f"{name} must be token ids shaped (sequences, positions), as from a tokeniser with "
            f'return_tensors="pt"; got {got}.'
        )
    return value.to(CPU).long()


def _special(model: nn.Module, given: Mapping[str, object], name: str) -> Tensor:
    """The ids of a special token, such as "eos", as generate finds them: none, one or several."""
    key = f"{name}_token_id"
    configs = [getattr(model, config, None) for config in ("generation_config", "config")]
    defaults = [getattr(config, key, None) for config in (given.get("generation_config"), *configs)]
    for ids in given.get(key), *defaults:
        if ids is not None:
            return torch.as_tensor(ids, dtype=torch.long, device=CPU).flatten()
    return torch.empty(0, dtype=torch.long, device=CPU)


def _inputs(model: nn.Module, ids: Tensor, mask: Tensor) -> Inputs:
    """`generate` gives the first real token the position 0. A plain call, as RoBERTa's, may not."""
    base = getattr(model, "get_base_model", lambda: model)()
    names = {parameter.name for parameter in parameters_of(base.forward)}
    if "attention_mask" not in names:
        if not mask.all():
            raise SubnetlapError("The model takes no attention_mask; pass prompts without padding.")
        return ids
    inputs = {
        "input_ids" if "input_ids" in names else next(iter(names)): ids,
        "attention_mask": mask,
    }
    if "position_ids" in names and (hasattr(base, "generate") or not mask.all()):
        inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)
    return inputs
