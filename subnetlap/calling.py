"""How a model expects to be called: its positional arguments, and Hugging Face's conventions."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .batches import Adapter, Batch


def positional_arguments(model: nn.Module) -> tuple[int, float]:
    """The least and the most that the model's forward takes."""
    wrapped = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    if (inner := model._modules.get("module" if wrapped else "_orig_mod")) is not None:
        return positional_arguments(inner)
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):
        schema = getattr(model.forward, "schema", None)  # TorchScript
        arguments = schema.arguments[1:] if schema else []
        return max(1, sum(not a.has_default_value() for a in arguments)), len(arguments) or math.inf
    named = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    endless = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return max(1, sum(p.default is p.empty for p in named)), math.inf if endless else len(named)


def with_decoder_inputs(model: nn.Module, adapter: Adapter | None) -> Adapter | None:
    """Hugging Face's encoder-decoders make these from `labels`, which they are not given here."""
    prepare = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    if prepare is None:
        return adapter

    def complete(item: Any) -> Any:
        item = item if adapter is None else adapter(item)
        if isinstance(item, Mapping) and "labels" in item and "decoder_input_ids" not in item:
            return {**item, "decoder_input_ids": prepare(item["labels"])}
        return item

    return complete


def repeats_inputs(batch: Batch) -> bool:
    """Whether the labels are the input tokens, which a causal model's own loss would shift."""
    tokens, labels = batch.arguments()[1].get("input_ids"), batch.targets
    if not isinstance(tokens, Tensor) or labels is None or labels.shape != tokens.shape:
        return False
    return labels.ndim == 2 and bool(((labels == tokens.to(labels.device)) | (labels < 0)).all())
