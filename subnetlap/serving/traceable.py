"""The module that is plain tensor code: one forward pass, and formulas on what that shows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..activations.reference import Reference
from ..activations.watcher import Watcher
from ..data.batches import Batch
from ..data.padding import padding_mask
from ..errors import SubnetlapError, UnsupportedModelError
from ..likelihoods.axes import require_same_class_axis
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.adjustment import Adjustment
from ..likelihoods.links.base import Fields
from ..likelihoods.links.quadrature import Quadrature
from ..model.interceptor import Args, Kwargs
from ..model.isolation import modules_restored
from ..model.layout import OutputLayout, with_absent
from ..model.signature import signature_of
from ..novelty.combined import Novelty
from ..posterior.state import FitState
from ..prediction.calibration import Calibration
from ..prediction.closed_form.calibration import ForwardOnly
from ..prediction.closed_form.last_layer import LastLayerReader
from ..prediction.closed_form.reading import Reading
from ..prediction.closed_form.summary import Summary
from ..prediction.closed_form.tail import LastLayerPass, NotLastLayer
from ..support.buffers import Constants, Settings
from ..support.devices import at_least_float32, convert, is_out_of_memory
from ..support.lock import locked
from ..support.saved import Saved
from ..support.torch_internals import own_children, own_parameters
from .base import READ_FIELDS, ServedModule
from .checks import (
    ExampleShapes,
    first_tensor,
    refuse_older_exporter,
    replaced_layers_error,
    require_examples,
)
from .factor_scores import FactorReading, LayerScorer, guess_real, ignored_masks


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
        reads_variance: bool,
    ) -> None:
        super().__init__()
        self.likelihood = likelihood
        self.reads_variance = reads_variance
        self.reader = reader
        self.novelty = None
        if calibrated is not None:  # a copy, which `load_state_dict` may write to
            self.novelty = Novelty.restore(calibrated.novelty.saved(), device)
        by = calibrated.adjustment.saved() if calibrated else Saved({}, {})
        self.adjustment = Settings(list(by.header.values()))
        self.adjustment.keep(**{name: tensor.to(device) for name, tensor in by.tensors.items()})
        self.number_names = list(by.header)
        self.tensor_names = list(by.tensors)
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
        values = dict(zip(self.number_names, self.adjustment.numbers, strict=True))
        learnt = {name: getattr(self.adjustment, name) for name in self.tensor_names}
        adjustment = Adjustment(**{**values, **learnt})
        summary = Summary(self.likelihood, link, adjustment, self.novelty, self.reader)
        return summary._replace(reads_variance=self.reads_variance, is_served=True)


class TraceableModule(ServedModule):
    """Runs the model under a `Reading`, and hands what that showed to a `Summary`.

    `last` names the last layer's selected tensors, if any, by their positions in
    `model.parameters()`. Novelty reads distances from the `reference`; or for a version-2 file, the
    scores of the layers in `factors`, which go by their weights' positions too.
    """

    exportable = True

    def __init__(
        self,
        model: nn.Module,
        state: FitState,
        summary: SummaryTensors,
        last: Sequence[int],
        *,
        example: Batch,
        layout: OutputLayout,
        reference: Reference | None,
        factors: dict[int, LayerScorer],
    ) -> None:
        super().__init__(model)
        names = [name for name, _ in model.named_parameters()]
        self.output = state.output
        self.class_dim = state.spec.class_dim
        self.has_token_classes = layout.has_token_classes(example)
        self.shapes = ExampleShapes.of(example, layout.shape)
        self.argument_names = signature_of(model).positional
        self.last_paths = [names[at].split(".") for at in last]
        watched = () if reference is None else reference.projections.watched.layers
        self.watched_paths = [names[layer.position].split(".") for layer in watched]
        self.reference = reference
        self.layer_paths = [names[at].split(".") for at in factors]
        self.layers = nn.ModuleDict({str(at): scorer for at, scorer in factors.items()})
        self.summary = summary
        # A request's lengths may be equal by chance, so the example shows what a mask belongs to.
        example = example.clone()
        args, kwargs = example.arguments()
        self.ignored_masks = ignored_masks(self._by_name(args, kwargs), example.tensors)
        with modules_restored(model) as loan:
            reading, _ = self._read(args, kwargs, len(example))
            self.beyond_mask = reading.beyond_mask() if isinstance(reading, FactorReading) else []
            # Another thread's call would replace any values that the model keeps on itself.
            self.takes_turns = bool(loan.inventory.snapshot.traces())

    def forward(self, *args: object, **kwargs: object) -> Fields:
        if "labels" in kwargs:  # as in `predict`, so that no loss is computed
            kwargs = {name: value for name, value in kwargs.items() if name != "labels"}
        first = first_tensor((*args, *kwargs.values()))
        if first is None:
            raise SubnetlapError("The module takes the model's own inputs, as tensors.")
        if self.model.training:
            raise SubnetlapError("The module's model was put in train mode; call .model.eval().")
        refuse_older_exporter()
        require_examples(first)
        if self.shapes.axes in (None, first.ndim):
            return self._serve(args, kwargs, first)
        return self._serve_other_axes(args, kwargs, first)

    def _serve_other_axes(self, args: Args, kwargs: Kwargs, first: Tensor) -> Fields:
        """As in `predict`, they pass only if the model takes them for a batch."""
        one_example = self.shapes.with_batch_axis((args, kwargs))
        if one_example is not None:
            return self._serve(*one_example, first[None])
        has_more = first.ndim > (self.shapes.axes or 0)
        if has_more and (self.has_own_link or not self.summary.reads_variance):
            raise self.shapes.axes_error(first)  # its novelty is of whole examples like the fit's
        try:
            answer = self._serve(args, kwargs, first)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise self.shapes.axes_error(first) from error
        shape = answer["mean"].shape
        if shape[:1] != first.shape[:1] or shape == self.shapes.output:
            raise self.shapes.axes_error(first)
        require_same_class_axis(self.shapes.output, shape[1:], self.class_dim)
        return answer

    def _serve(self, args: Args, kwargs: Kwargs, first: Tensor) -> Fields:
        if torch.compiler.is_exporting():
            self.restore_attributes()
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
        if self.layer_paths or not self.summary.reads_variance:
            return "with no backward pass"
        return "a last layer, as tensor code"

    def _predict(self, args: Args, kwargs: Kwargs, examples: int) -> Fields:
        if self.takes_turns and not torch.compiler.is_compiling():
            with locked():
                reading, outputs = self._read(args, kwargs, examples)
        else:
            reading, outputs = self._read(args, kwargs, examples)
        if outputs.ndim <= len(self.shapes.output) and outputs.shape[:1] != (examples,):
            with reading:
                outputs = outputs.unsqueeze(0)  # a final .squeeze() took the batch axis too
        if not torch.compiler.is_compiling() and not outputs.numel():
            raise SubnetlapError("The model's output is empty; pass at least one position.")
        summary: Summary = self.summary()
        layout = summary.likelihood.layout(tuple(outputs.shape[1:]), None, self.class_dim)
        distances = None
        if self.reference is not None and reading.watcher is not None:
            distances = self.reference(reading.watcher.finish(outputs, layout))
        scores = None
        if isinstance(reading, FactorReading):
            scores = reading.scores(outputs, layout, self.beyond_mask)
        shown = _last_layer_pass(reading, outputs) if self.last_paths else None
        mask = padding_mask(self._by_name(args, kwargs)) if self.has_token_classes else None
        if mask is not None:
            outputs = with_absent(outputs, layout.by_class(mask == 0))
        fields = summary.fields(outputs, layout, shown, distances=distances, layer_scores=scores)
        dtype = at_least_float32(outputs.dtype)
        names = [name for name in READ_FIELDS[1:] if name in fields]
        rounded = {name: convert(fields[name], outputs.device, dtype) for name in names}
        return self.answer({"mean": outputs, **rounded})

    def _read(self, args: Args, kwargs: Kwargs, examples: int) -> tuple[Reading, Tensor]:
        reading = self._reading(args, kwargs, examples)
        with reading:
            outputs = self.output.read(self.model, args, kwargs)
        return reading, outputs

    def _reading(self, args: Args, kwargs: Kwargs, examples: int) -> Reading:
        last = [_weight(self.model, path) for path in self.last_paths]
        if self.reference is not None:
            mask = padding_mask(self._by_name(args, kwargs))
            real = self.output.mask_as_run(self.model, None if mask is None else mask != 0)
            weights = [_weight(self.model, path) for path in self.watched_paths]
            return Reading(last, Watcher(self.reference.projections, weights, real))
        if not self.layer_paths:
            return Reading(last)
        real = guess_real(self._by_name(args, kwargs), examples, self.ignored_masks)
        real = self.output.mask_as_run(self.model, real)
        weights = [_weight(self.model, path) for path in self.layer_paths]
        layers = list(zip(weights, self.layers.values(), strict=True))
        return FactorReading(last, layers, examples, real)  # type: ignore[arg-type]

    def _by_name(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """A call's inputs, and those in any dict among them, in a fixed order."""
        names = self.argument_names
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        for value in (*args, *kwargs.values()):
            if isinstance(value, dict):
                named.update({key: item for key, item in value.items() if isinstance(key, str)})
        order = [name for name in names if name in named] + sorted(named)
        return {name: named[name] for name in order}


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
    if path[-1] not in own_parameters(model):
        raise replaced_layers_error()
    weight: Tensor = own_parameters(model)[path[-1]]
    return weight


def _is_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
