"""The module that is plain tensor code: a last layer, or Kronecker layers with no backward pass."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..errors import SubnetlapError, UnsupportedModelError
from ..likelihoods.links.base import Fields
from ..model.isolation import modules_restored
from ..model.output_reader import OutputReader
from ..prediction.closed_form.layer_scores import LayerScorer, mask_among, other_masks
from ..prediction.closed_form.reading import Reading, Watching, argument_names, by_name
from ..prediction.closed_form.tail import Trace
from ..support.lock import locked
from ..support.torch_internals import own_children, own_parameters
from .base import ServedModule
from .summary import Seen, Summary


class TraceableModule(ServedModule):
    """Without `layers`, the whole posterior is in the last layer, and the result is `predict`'s."""

    exportable = True

    def __init__(
        self,
        model: nn.Module,
        output: OutputReader,
        axes: int,
        summary: Summary,
        last_positions: Sequence[int],
        layers: Sequence[tuple[int, LayerScorer]] = (),
    ) -> None:
        """The outputs have `axes` with the batch's. Positions are in `model.parameters()`."""
        super().__init__(model)
        names = [name for name, _ in model.named_parameters()]
        self.output, self.axes, self.argument_names = output, axes, argument_names(model)
        self.last_paths = [names[at].split(".") for at in last_positions]
        self.layer_paths = [names[at].split(".") for at, _ in layers]
        self.layers = nn.ModuleDict({str(at): scorer for at, scorer in layers})
        self.summary = summary
        self.other_masks: list[str] = []
        self.beyond_mask: list[int] = []
        self.takes_turns = False

    def learn_from(self, example: Batch) -> None:
        """Which mask and layers the padding is of, as a request's lengths may be equal by chance.

        And whether the model keeps values on itself, which another thread's call would replace.
        """
        args, kwargs = (example := example.clone()).arguments()
        self.other_masks = other_masks(by_name(self.argument_names, args, kwargs), example.tensors)
        with modules_restored(self.model) as loan:
            self.beyond_mask = self._read(args, kwargs, len(example))[0].beyond_mask()
            self.takes_turns = bool(loan.theirs.traces())

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if "labels" in kwargs:  # as in `predict`, so that no loss is computed
            kwargs = {name: value for name, value in kwargs.items() if name != "labels"}
        first = _first_tensor((*args, *kwargs.values()))
        if first is None:
            raise SubnetlapError("The module takes the model's own inputs, as tensors.")
        if own_children(self)["model"].training:
            raise SubnetlapError("The module's model was put in train mode; call .model.eval().")
        if torch.compiler.is_compiling():
            return self._traced(args, kwargs, first)
        if _is_autocast(kind := first.device.type):
            with torch.autocast(kind, enabled=False):
                return self._predict(args, kwargs, first.shape[0])
        return self._predict(args, kwargs, first.shape[0])

    def extra_repr(self) -> str:
        return "with no backward pass" if self.layer_paths else "a last layer, as tensor code"

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any], first: Tensor) -> Fields:
        if not torch.compiler.is_exporting():
            return self._predict(args, kwargs, first.shape[0])
        # ONNX's exporter names the first call of mean "mean", and writes an invalid file if an
        # output has that name too. This call takes the name, and is then folded away.
        one = torch.ones(2, device=first.device).mean()
        found = self._predict(args, kwargs, first.shape[0])
        return {**found, "novelty": found["novelty"] * one}

    def _read(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], examples: int
    ) -> tuple[Reading, Tensor]:
        model, real = own_children(self)["model"], None
        layers: list[tuple[Tensor, Any]] = []
        if self.layer_paths:
            pairs = zip(self.layer_paths, self.layers.values(), strict=True)
            layers = [(_weight(model, path), scorer) for path, scorer in pairs]
            real = mask_among(
                by_name(self.argument_names, args, kwargs), examples, self.other_masks
            )
            real = self.output.mask_as_run(model, real)
        last = [_weight(model, path) for path in self.last_paths]
        reading = Reading(last, layers, examples, real, True)
        with Watching(reading):
            outputs = self.output.read(model, args, kwargs)
        return reading, outputs

    def _predict(self, args: tuple[Any, ...], kwargs: dict[str, Any], examples: int) -> Fields:
        if self.takes_turns and not torch.compiler.is_compiling():
            with locked():
                reading, outputs = self._read(args, kwargs, examples)
        else:
            reading, outputs = self._read(args, kwargs, examples)
        summary = own_children(self)["summary"]
        if outputs.ndim < self.axes and outputs.shape[:1] != (examples,):
            with Watching(reading):
                outputs = outputs.unsqueeze(0)  # a final .squeeze() took the batch axis too
        if not torch.compiler.is_compiling() and not outputs.numel():
            raise SubnetlapError("The batch is empty; pass at least one example.")
        return {"mean": outputs, **summary.forward(self._seen(reading, outputs))}

    def _seen(self, reading: Reading, outputs: Tensor) -> Seen:
        lengths = self._lengths(reading, outputs) if self.layer_paths else None
        if (tail := reading.tail) is None:
            return Seen(Trace(outputs), None, lengths)
        if (trace := tail.trace_of(outputs)) is None:
            raise UnsupportedModelError(
                f"The module's last layer is not last for this input: {tail.fault}. "
                "Pass an input like this one as to_module(example=), or use predict."
            )
        return Seen(trace, tail.rows, lengths)

    def _lengths(self, reading: Reading, outputs: Tensor) -> Tensor:
        if outputs.shape[0] != reading.examples:
            raise UnsupportedModelError(
                "The model's first input does not have one row for each row of its output, so a "
                "forward pass cannot tell the examples apart inside it. Put such an input first; "
                "for graphs and packed sequences, fit a last layer or keep the backward pass."
            )
        found, layout = [], self.summary.layout_of(outputs)
        lengths = reading.lengths(layout, self.beyond_mask)
        for path, own in zip(self.layer_paths, lengths, strict=True):
            if own is None:
                raise UnsupportedModelError(
                    f"This input does not pass through {'.'.join(path)} as all the calibration "
                    "data did, so its novelty cannot be compared; use to_module() with backward."
                )
            found.append(own.to(outputs.device))
        return torch.stack(found, dim=1)


def _weight(model: nn.Module, path: Sequence[str]) -> Tensor:
    """Looked up on each call, since export and `.to()` may put another tensor in its place."""
    for name in path[:-1]:
        model = own_children(model)[name]
    found: Tensor = own_parameters(model)[path[-1]]
    return found


def _first_tensor(values: Iterable[Any]) -> Tensor | None:
    for value in values:
        if isinstance(value, Tensor):
            found = value if value.ndim else None
        elif isinstance(value, (tuple, list)):
            found = _first_tensor(value)
        elif callable(getattr(value, "values", None)):  # a mapping or a graph
            found = _first_tensor(value.values())
        else:
            attributes = getattr(value, "__dict__", {}).values()
            found = _first_tensor([each for each in attributes if isinstance(each, Tensor)])
        if found is not None:
            return found
    return None


def _is_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
