"""The Gramian J Jᵀ of a batch's outputs, beside TorchJD's autogram."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import subnetlap as sl
from experiments.bench.measure import Measurement, Meter, Options, isolated
from experiments.bench.report import Report
from experiments.bench.workloads import Loaded, Workload

# autogram's batched mode refuses BatchNorm, which rules out ResNet-18.
BATCHES = {"lenet": 32, "mlp": 16}


def row(options: Options) -> Report:
    report = Report("Gramian of one batch")
    for model, batch in options.size(BATCHES, {"lenet": 2}).items():
        for size in (None, 1000):
            task = f"{model}, {'whole' if size is None else f'S = {size:,}'}"
            arguments = Workload(model, size), batch, options
            ours = isolated(_measure, _ours, *arguments)
            report.add(task, "subnetlap", ours)
            # The peers' set-up is outside their time, and so is our plan; this line includes it.
            once = isolated(_measure, partial(_ours, planned=False), *arguments)
            report.add(task, "subnetlap, planning anew", once, **{"time / ours": once.ms / ours.ms})
            if options.ours_only:
                continue
            theirs = isolated(_measure, _autogram, *arguments)
            if size is not None:
                # It takes whole tensors, so this is another matrix; the next line is the same one.
                label = "autogram, all of each touched tensor"
                report.add(task, label, theirs, **{"time / ours": theirs.ms / ours.ms})
                theirs = isolated(_measure, _autogram_on_entries, *arguments)
            report.check_same(task, ours.values["gramian"], theirs.values["gramian"])
            report.add(task, "autogram", theirs, **{"time / ours": theirs.ms / ours.ms})
    return report


def _measure(
    prepare: Callable[[Loaded], Callable[[], Tensor]],
    workload: Workload,
    batch: int,
    options: Options,
) -> Measurement:
    loaded = workload.load(batch, options)
    meter = Meter(options)
    run = prepare(loaded)
    values = {"gramian": run().detach().cpu()}
    return Measurement(meter.best(run), batch, meter.peak_mb(), f"batch {batch}", values)


def _ours(loaded: Loaded, planned: bool = True) -> Callable[[], Tensor]:
    subnet = sl.Subnet.from_indices(loaded.model, loaded.indices)
    engine = sl.plan(loaded.model, subnet, loaded.x) if planned else "auto"
    return lambda: (
        sl.gramian(loaded.model, subnet, loaded.x, engine=engine).flatten(2).flatten(0, 1)
    )


def _autogram(loaded: Loaded) -> Callable[[], Tensor]:
    loaded.freeze_untouched()
    return _engine(loaded.model, loaded.x)


def _autogram_on_entries(loaded: Loaded) -> Callable[[], Tensor]:
    selected = loaded.selected()
    layers = []
    for name, layer in loaded.model.requires_grad_(False).named_children():
        own = {key: selected.get(f"{name}.{key}") for key, _ in layer.named_parameters()}
        own = {key: indices for key, indices in own.items() if indices is not None}
        layers.append(_Entries(layer, own) if own else layer)
    return _engine(nn.Sequential(*layers), loaded.x)


def _engine(model: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    from torchjd.autogram import Engine

    engine = Engine(model, batch_dim=0)
    return lambda: engine.compute_gramian(model(x))


class _Entries(nn.Module):
    """A frozen layer whose only parameters are offsets to the selected entries."""

    def __init__(self, layer: nn.Module, indices: dict[str, Tensor]) -> None:
        super().__init__()
        self.layer, self.indices = layer, indices
        for key, own in indices.items():
            self.register_parameter(key, nn.Parameter(torch.zeros(len(own), device=own.device)))

    def forward(self, x: Tensor) -> Tensor:
        tensors = {}
        for key, own in self.indices.items():
            frozen = getattr(self.layer, key)
            tensors[key] = frozen.flatten().index_add(0, own, getattr(self, key)).view_as(frozen)
        return torch.func.functional_call(self.layer, tensors, x)
