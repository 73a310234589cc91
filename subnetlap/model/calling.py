"""How a model is called, and how its output is read."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import UNCOUNTED, Adapter, Batch
from ..data.graphs import as_arguments, is_graph
from ..data.labelling import Labelling
from ..data.streams import Stream
from ..support.devices import send
from ..support.memory import limit_for_chunks
from ..support.torch_internals import script_argument_counts
from .decoder_inputs import with_decoder_inputs
from .heads import SPANS, SeenHeads
from .known_inputs import input_names
from .output_reader import OutputReader
from .pairs import Arguments, one_reward, paired, sides_of, singles
from .roles import Examiner, InputRoles, OtherRowsError
from .unwrapping import innermost


@dataclass(frozen=True, eq=False)
class ModelCall:
    """Everything between a user's batch and the one tensor of outputs that is differentiated."""

    model: nn.Module
    adapter: Adapter | None = None
    arity: int = 0  # positional inputs in the training data, which tells [x1, x2] from two batches
    roles: InputRoles = field(default_factory=InputRoles)
    output: OutputReader = field(default_factory=OutputReader)
    labelling: Labelling = field(default_factory=Labelling)
    seen_heads: SeenHeads = field(default_factory=SeenHeads)

    def __call__(self, batch: Batch) -> Tensor:
        """The outputs (examples, ...)."""
        args, kwargs = batch.arguments()
        output, model = self.output, self.model
        joins = output.form is not None and output.head is None
        if output.pairs:
            found = [output.read(model, *self._opened(*side)) for side in sides_of(args, kwargs)]
        else:
            found = (
                output.read_heads(model, args, kwargs)
                if joins
                else [output.read(model, args, kwargs)]
            )
        found = [_examples_of(each, batch) for each in found]
        if output.pairs:
            return torch.stack(list(map(one_reward, found)), dim=1)
        return self.seen_heads.join(found, batch) if joins else found[0]

    def shape_for(self, batch: Batch, outputs: Tensor) -> tuple[int, ...]:
        """That of one example's output, as a likelihood takes it, from a pass on such a batch."""
        return self.seen_heads.shape_for(batch) or tuple(outputs.shape[1:])

    def for_view(self, output: OutputReader) -> "ModelCall":
        """The user's adapter and the labelling speak of the fit's batches alone."""
        view = ModelCall(self.model, roles=InputRoles(self.roles.known), output=output)
        return self if output == self.output else view

    def stream(
        self,
        data: Any,
        memory_limit: int,
        progress: bool | None = False,
        stop_after: int | None = None,
    ) -> Stream:
        """`data`, to be read as arguments for this model."""
        if isinstance(data, Mapping):  # one input, which no adapter sees
            data = self._with_labels_apart(
                with_decoder_inputs(innermost(self.model), data, self.arity)
            )
        least, most = _positional_arguments(self.model)
        if self.output.pairs:
            least, most = 2 * least, 2 * most
            is_pair = type(data) is tuple and len(data) == 2
            if is_pair and all(isinstance(side, Mapping) for side in data):
                data = paired(*data)
        arity = self.arity or least
        reading = self._adapt, stop_after, arity, most, self.adapter is None
        devices = (weight.device for weight in self.model.parameters())
        chunk_limit = limit_for_chunks(memory_limit, devices)
        examiner = self.examiner(memory_limit)
        return Stream(data, memory_limit, progress, *reading, examiner, chunk_limit, self.labelling)

    def examiner(self, memory_limit: int) -> Examiner:
        parameters = partial(_named_parameters, self.model)
        names = () if self.output.pairs else tuple(each.name for each in parameters())
        return Examiner(self, self.roles, memory_limit, parameters, self.input_names, names)

    def input_names(self, batch: Batch) -> list[str]:
        """For each leaf, by forward's parameters. A pair's two sides have the same."""
        parameters = [parameter.name for parameter in _named_parameters(self.model)]
        batches = singles(batch) if self.output.pairs else [batch]
        return [name for each in batches for name in input_names(each, parameters)]

    def tensor_named(self, batch: Batch, name: str) -> Tensor | None:  # SHIM
        """That input, whether it is passed by name or by position."""
        found = dict(zip(self.input_names(batch), batch.leaves, strict=False)).get(name)
        return found if isinstance(found, Tensor) else None

    def _opened(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """A side that is a graph, as the arguments that the model takes of it."""
        if len(args) == 1 and not kwargs and is_graph(args[0]):
            return as_arguments(args[0], _named_parameters(self.model)) or (args, kwargs)
        return args, kwargs

    def _with_labels_apart(self, item: Mapping[str, Any]) -> Mapping[str, Any]:
        """A head's targets or a noise go under `labels`, unless the model has such an input."""
        if self.adapter is not None or self.output.pairs:
            return item
        adapted = self.labelling.adapt(item, self.arity)
        if not (taken := item.keys() - adapted.keys() - set(SPANS.values())):
            return adapted
        return item if taken & {p.name for p in _named_parameters(self.model)} else adapted

    def _adapt(self, item: Any) -> Any:
        item = item if self.adapter is None else self.adapter(item)
        return with_decoder_inputs(innermost(self.model), item, self.arity)


def repeats_inputs(batch: Batch) -> bool:
    """Whether the labels are the input tokens, which a causal model's own loss would shift."""
    tokens, labels = batch.arguments()[1].get("input_ids"), batch.targets
    if not isinstance(tokens, Tensor) or labels is None or labels.shape != tokens.shape:
        return False
    return labels.ndim == 2 and bool(((labels == tokens.to(labels.device)) | (labels < 0)).all())


def _positional_arguments(model: nn.Module) -> tuple[int, float]:
    """The least and the most that the model's forward takes."""
    model = innermost(model)
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):
        least, most = script_argument_counts(model)
        return max(1, least), most or math.inf
    named = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    endless = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return max(1, sum(p.default is p.empty for p in named)), math.inf if endless else len(named)


def _named_parameters(model: nn.Module) -> list[inspect.Parameter]:
    """Those of the model's forward, without *args and **kwargs."""
    try:
        parameters = inspect.signature(innermost(model).forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _examples_of(result: Tensor, batch: Batch) -> Tensor:
    if not batch.is_whole:
        return _read_outputs(result, len(batch))
    count, rows = batch.output_rows, batch.origin[:, 1]
    if count == UNCOUNTED:
        return torch.atleast_1d(result)
    if count == 1:
        result = _read_outputs(result, 1)
    elif result.shape[:1] != (count,):
        raise OtherRowsError(
            f"Batch {batch.origin[0, 0]} has {count} targets, but the model returned shape "
            f"{tuple(result.shape)}. A batch that cannot be cut needs a target for each row of the "
            "output; to leave rows out, give the graph a train_mask, or label them −100."
        )
    if rows.tolist() == list(range(len(result))):
        return result
    return result[send(torch.from_numpy(rows.copy()), result.device)]


def _read_outputs(result: Tensor, examples: int) -> Tensor:
    if examples == 1 and result.shape[:1] != (1,):
        return result.unsqueeze(0)  # a final .squeeze() took the batch axis too
    if result.shape[:1] != (examples,):
        raise OtherRowsError(
            f"The model returned shape {tuple(result.shape)} for {examples} examples; "
            "inputs and outputs must both have the examples on axis 0."
        )
    return result
