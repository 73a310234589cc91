"""How a model is called, and how its output is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..data.batches import UNCOUNTED, Adapter, Batch
from ..data.forms import Parser
from ..data.graphs import as_arguments, is_graph, is_taken_apart, lone_graph
from ..data.labelling import Labelling
from ..data.streams import Stream
from ..data.values import Arguments, UserValue, has_items
from ..support.devices import send
from ..support.memory import limit_for_chunks
from .columns import Columns, Orders
from .heads import SPANS, SeenHeads
from .hugging_face import with_decoder_inputs
from .output_reader import OutputReader
from .pairs import one_reward, paired, sides_of
from .roles import Examiner, InputRoles, OtherRowsError
from .signature import signature_of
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
    columns: Orders | None = None  # after the fit, in place of those that its roles know

    def __call__(self, batch: Batch) -> Tensor:
        """Run the model, and return the outputs (examples, ...)."""
        args, kwargs = batch.arguments()
        if self.output.pairs:
            sides = [self._read_side(side, batch) for side in sides_of(args, kwargs)]
            return torch.stack([one_reward(side) for side in sides], dim=1)
        if self.output.form is not None and self.output.head is None:
            heads = self.output.form.outputs(self.output.run(self.model, args, kwargs))
            return self.seen_heads.join([_examples_of(head, batch) for head in heads], batch)
        return _examples_of(self.output.read(self.model, args, kwargs), batch)

    def shape_for(self, batch: Batch, outputs: Tensor) -> tuple[int, ...]:
        """One example's output shape as a likelihood takes it, from a pass on such a batch."""
        return self.seen_heads.shape_for(batch) or tuple(outputs.shape[1:])

    def for_view(self, output: OutputReader) -> "ModelCall":
        """The call that reads one head or side.

        It has no adapter and the usual labelling, as those speak of the fit's batches alone.
        """
        if output == self.output:
            return self
        return ModelCall(self.model, roles=InputRoles(self.roles.known), output=output)

    def stream(
        self,
        data: UserValue,
        memory_limit: int,
        progress: bool | None = False,
        stop_after: int | None = None,
    ) -> Stream:
        """Prepare `data` to be read as arguments for this model."""
        if isinstance(data, Mapping):  # one input, which no adapter sees
            data = with_decoder_inputs(innermost(self.model), data, self.arity)
            data = self._with_labels_apart(data)
        is_pair = self.output.pairs and type(data) is tuple and len(data) == 2
        if is_pair and all(isinstance(side, Mapping) for side in data):
            data = paired(*data)
        sides = 2 if self.output.pairs else 1
        examiner = self.examiner(memory_limit)
        parser = Parser(
            model=examiner,
            arity=self.arity or sides * examiner.signature.least,
            most_arguments=sides * examiner.signature.most,
            has_adapter=self.adapter is not None,
        )
        devices = (weight.device for weight in self.model.parameters())
        return Stream(
            data=data if self.adapter else examiner.columns.with_batch_axis(data),
            parser=parser,
            adapter=self._adapt,
            labelling=self.labelling,
            memory_limit=memory_limit,
            chunk_limit=limit_for_chunks(memory_limit, devices),
            progress=progress,
            stop_after=stop_after,
        )

    def examiner(self, memory_limit: int) -> Examiner:
        """What asks this model how a batch can be cut."""
        orders = self.roles.known.columns if self.columns is None else self.columns
        columns = Columns(orders, self.roles.latest_columns)
        signature = signature_of(self.model)
        return Examiner(
            self, self.roles, signature, memory_limit, self.output.pairs, columns, self._head_shapes
        )

    def _head_shapes(self, batch: Batch, outputs: Tensor) -> list[tuple[int, ...]]:
        joined = self.seen_heads.shape_for(batch)
        return [tuple(outputs.shape[1:])] if joined is None else list(joined.heads)

    def _read_side(self, side: Arguments, batch: Batch) -> Tensor:
        graph = lone_graph(side)
        if graph is not None:
            side = as_arguments(graph, signature_of(self.model).named)
        return _examples_of(self.output.read(self.model, *side), batch)

    def _with_labels_apart(self, item: Mapping[str, object]) -> Mapping[str, object]:
        """A head's targets or a noise go under `labels`, unless the model has such an input."""
        if self.adapter is not None or self.output.pairs:
            return item
        adapted = self.labelling.adapt(item, self.arity)
        moved = item.keys() - adapted.keys() - set(SPANS.values())
        if moved and any(parameter.name in moved for parameter in signature_of(self.model).named):
            return item
        return adapted

    def _adapt(self, item: UserValue) -> object:
        if self.adapter is not None:
            item = self.adapter(item)
        if has_items(item, 2) and is_graph(item[0]) and not is_graph(item[1]):
            parameters = signature_of(self.model).named
            if is_taken_apart(item[0], parameters):  # so (graph, y) is not two arguments
                item = (item[0],), item[1]
        return with_decoder_inputs(innermost(self.model), item, self.arity)


def repeats_inputs(batch: Batch) -> bool:
    """Whether the labels are the input tokens, which a causal model's own loss would shift."""
    tokens = batch.arguments()[1].get("input_ids")
    labels = batch.targets
    if not isinstance(tokens, Tensor) or labels is None or labels.shape != tokens.shape:
        return False
    return labels.ndim == 2 and bool(((labels == tokens.to(labels.device)) | (labels < 0)).all())


def _examples_of(outputs: Tensor, batch: Batch) -> Tensor:
    """The rows of the model's outputs that are the batch's examples."""
    count = batch.output_rows if batch.is_whole else len(batch)
    if count == UNCOUNTED:
        return torch.atleast_1d(outputs)
    if count == 1 and outputs.shape[:1] != (1,):
        outputs = outputs.unsqueeze(0)  # a final .squeeze() took the batch axis too
    if outputs.shape[:1] != (count,):
        raise _other_rows_error(outputs, batch)
    rows = batch.origin[:, 1]
    if not batch.is_whole or rows.tolist() == list(range(len(outputs))):
        return outputs
    return outputs[send(torch.from_numpy(rows.copy()), outputs.device)]


def _other_rows_error(outputs: Tensor, batch: Batch) -> OtherRowsError:
    if batch.is_whole:
        return OtherRowsError(
            f"Batch {batch.origin[0, 0]} has {batch.output_rows} targets, but the model returned "
            f"shape {tuple(outputs.shape)}. A batch that cannot be cut needs a target for each row "
            "of the output; to leave rows out, give the graph a train_mask, or label them -100."
        )
    return OtherRowsError(
        f"The model returned shape {tuple(outputs.shape)} for {len(batch)} examples; "
        "inputs and outputs must both have the examples on axis 0."
    )
