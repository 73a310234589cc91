"""The module that is plain tensor code: a last layer, or Kronecker layers with no backward pass."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..data.padding import guess_real, ignored_masks
from ..errors import SubnetlapError, UnsupportedModelError
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.adjustment import Adjustment
from ..likelihoods.links.base import Fields
from ..likelihoods.links.quadrature import Quadrature
from ..model.interceptor import Args, Kwargs
from ..model.isolation import modules_restored
from ..model.layout import OutputLayout
from ..model.signature import signature_of
from ..novelty.combined import Novelty
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.closed_form.calibration import ForwardOnly
from ..prediction.closed_form.last_layer import LastLayerReader
from ..prediction.closed_form.layer_scores import LayerScorer
from ..prediction.closed_form.reading import Reading, by_name
from ..prediction.closed_form.summary import Summary
from ..prediction.closed_form.tail import LastLayerPass, NotLastLayer
from ..structures.kron.inputs import log_sizes
from ..support.buffers import Constants, Settings
from ..support.devices import at_least_float32, convert, to_float64
from ..support.lock import locked
from ..support.torch_internals import own_children, own_parameters
from .base import FIELDS, ServedModule


class SummaryTensors(Constants):
    """Holds all that a `Summary` reads, so that it moves with a module and is in its state dict."""

    points: Tensor | None  # of the plain link's quadrature

    def __init__(
        self,
        likelihood: FoldedLikelihood,
        reader: LastLayerReader | None,
        calibrated: Calibration | ForwardOnly | None,
        points: Tensor | None,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.likelihood = likelihood
        self.reader = reader
        self.novelty = None
        if calibrated is not None:  # a copy, which `load_state_dict` may write to
            self.novelty = Novelty.restore(calibrated.novelty.saved(), device)
        self.adjustment = Settings(astuple(calibrated.adjustment) if calibrated else ())
        tensors = {name: tensor.to(device) for name, tensor in likelihood.link.tensors().items()}
        self.link_names = list(tensors)
        self.keep(points=points, **tensors)

    def forward(self) -> Summary:
        """The summary that reads the tensors as they are now."""
        tensors = {name: getattr(self, name) for name in self.link_names}
        link = self.likelihood.link.with_tensors(tensors)
        if self.novelty is None:
            plain = Quadrature(torch.float64, may_wait=False, kept_points=self.points)
            return Summary(self.likelihood, link, plain, None, self.reader)
        adjustment = Adjustment(*self.adjustment.numbers)
        return Summary(self.likelihood, link, adjustment, self.novelty, self.reader)


class TraceableModule(ServedModule):
    """Runs the model under a `Reading`, and hands what that showed to a `Summary`.

    `last` and `layers` name the last layer's selected tensors and the weights of the layers that
    are scored, by their positions in `model.parameters()`. Without `layers`, the whole posterior is
    in the last layer, and the result is `predict`'s. `layout` is that of the `example`'s outputs.
    """

    exportable = True

    def __init__(
        self,
        model: nn.Module,
        state: FitState,
        summary: SummaryTensors,
        last: Sequence[int],
        layers: dict[int, LayerScorer],
        *,
        example: Batch,
        layout: OutputLayout,
    ) -> None:
        super().__init__(model)
        names = [name for name, _ in model.named_parameters()]
        self.output = state.output
        self.class_dim = state.spec.class_dim
        self.axes = len(layout.shape) + 1
        self.argument_names = signature_of(model).positional
        self.last_paths = [names[at].split(".") for at in last]
        self.layer_paths = [names[at].split(".") for at in layers]
        self.layers = nn.ModuleDict({str(at): scorer for at, scorer in layers.items()})
        self.summary = summary
        # A request's lengths may be equal by chance, so the example shows what a mask belongs to.
        example = example.clone()
        args, kwargs = example.arguments()
        inputs = by_name(self.argument_names, args, kwargs)
        self.ignored_masks = ignored_masks(inputs, example.tensors)
        with modules_restored(model) as loan:
            self.beyond_mask = self._read(args, kwargs, len(example))[0].beyond_mask()
            # Another thread's call would replace any values that the model keeps on itself.
            self.takes_turns = bool(loan.inventory.snapshot.traces())

    def forward(self, *args: object, **kwargs: object) -> Fields:
        if "labels" in kwargs:  # as in `predict`, so that no loss is computed
            kwargs = {name: value for name, value in kwargs.items() if name != "labels"}
        first = _first_tensor((*args, *kwargs.values()))
        if first is None:
            raise SubnetlapError("The module takes the model's own inputs, as tensors.")
        if self.model.training:
            raise SubnetlapError("The module's model was put in train mode; call .model.eval().")
        if torch.compiler.is_exporting():
            # ONNX's exporter names the first call of mean "mean", and writes an invalid file if an
            # output has that name too. This call takes the name, and is then folded away.
            one = torch.ones(2, device=first.device).mean()
            fields = self._predict(args, kwargs, first.shape[0])
            return {**fields, "novelty": fields["novelty"] * one}
        if not torch.compiler.is_compiling() and _is_autocast(first.device.type):
            with torch.autocast(first.device.type, enabled=False):
                return self._predict(args, kwargs, first.shape[0])
        return self._predict(args, kwargs, first.shape[0])

    def extra_repr(self) -> str:
        return "with no backward pass" if self.layer_paths else "a last layer, as tensor code"

    def _predict(self, args: Args, kwargs: Kwargs, examples: int) -> Fields:
        if self.takes_turns and not torch.compiler.is_compiling():
            with locked():
                reading, outputs = self._read(args, kwargs, examples)
        else:
            reading, outputs = self._read(args, kwargs, examples)
        if outputs.ndim < self.axes and outputs.shape[:1] != (examples,):
            with reading:
                outputs = outputs.unsqueeze(0)  # a final .squeeze() took the batch axis too
        if not torch.compiler.is_compiling() and not outputs.numel():
            raise SubnetlapError("The batch is empty; pass at least one example.")
        summary: Summary = self.summary()
        layout = summary.likelihood.layout(tuple(outputs.shape[1:]), None, self.class_dim)
        scores = self._layer_scores(reading, outputs, layout) if self.layer_paths else None
        shown = _last_layer_pass(reading, outputs) if self.last_paths else None
        fields = summary.fields(outputs, layout, shown, layer_scores=scores)
        dtype = at_least_float32(outputs.dtype)
        names = [name for name in FIELDS[1:] if name in fields]
        return {"mean": outputs, **{n: convert(fields[n], outputs.device, dtype) for n in names}}

    def _read(self, args: Args, kwargs: Kwargs, examples: int) -> tuple[Reading, Tensor]:
        real = None
        if self.layer_paths:
            inputs = by_name(self.argument_names, args, kwargs)
            real = guess_real(inputs, examples, self.ignored_masks)
            real = self.output.mask_as_run(self.model, real)
        last = [_weight(self.model, path) for path in self.last_paths]
        weights = [_weight(self.model, path) for path in self.layer_paths]
        layers = list(zip(weights, self.layers.values(), strict=True))
        reading = Reading(last, layers, examples=examples, real=real, trusts_axes=True)  # type: ignore[arg-type]
        with reading:
            outputs = self.output.read(self.model, args, kwargs)
        return reading, outputs

    def _layer_scores(self, reading: Reading, outputs: Tensor, layout: OutputLayout) -> Tensor:
        if outputs.shape[0] != reading.examples:
            raise UnsupportedModelError(
                "The model's first input does not have one row for each row of its output, so a "
                "forward pass cannot tell the examples apart inside it. Put such an input first; "
                "for graphs and packed sequences, fit a last layer or keep the backward pass."
            )
        by_layer = []
        measured = reading.lengths(layout, self.beyond_mask)
        for path, lengths in zip(self.layer_paths, measured, strict=True):
            if lengths is None:
                raise UnsupportedModelError(
                    f"This input does not pass through {'.'.join(path)} as all the calibration "
                    "data did, so its novelty cannot be compared; use to_module() with backward."
                )
            by_layer.append(lengths.to(outputs.device))
        return log_sizes(to_float64(torch.stack(by_layer, dim=1)))


def _last_layer_pass(reading: Reading, outputs: Tensor) -> LastLayerPass:
    try:
        return reading.tail.finish(outputs)
    except NotLastLayer as error:
        raise UnsupportedModelError(
            f"The module's last layer is not last for this input: {error}. "
            "Pass an input like this one as to_module(example=), or use predict."
        ) from None


def _weight(model: nn.Module, path: Sequence[str]) -> Tensor:
    """Looked up on each call, since export and `.to()` may put another tensor in its place."""
    for name in path[:-1]:
        model = own_children(model)[name]
    weight: Tensor = own_parameters(model)[path[-1]]
    return weight


def _first_tensor(values: Iterable[object]) -> Tensor | None:
    """The first with a batch axis, in sequences, mappings, graphs and objects of tensors too."""
    for value in values:
        if isinstance(value, Tensor):
            tensor = value if value.ndim else None
        elif isinstance(value, (tuple, list)):
            tensor = _first_tensor(value)
        elif callable(getattr(value, "values", None)):
            tensor = _first_tensor(value.values())  # type: ignore[attr-defined]
        else:
            attributes = getattr(value, "__dict__", {}).values()
            tensor = _first_tensor([item for item in attributes if isinstance(item, Tensor)])
        if tensor is not None:
            return tensor
    return None


def _is_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
