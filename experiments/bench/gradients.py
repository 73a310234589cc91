"""Per-example loss gradients, beside Opacus and vmap(grad)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import subnetlap as sl
from experiments.bench.measure import Measurement, Meter, Options, isolated
from experiments.bench.report import Report
from experiments.bench.workloads import Loaded, Workload

# Opacus refuses BatchNorm, which rules out ResNet-18.
BATCHES = {"lenet": 256, "mlp": 64}
CHECKED = 4
# Returns pieces (batch, ...) which, flattened and joined, are the gradients (batch, S).
Run = Callable[[], list[Tensor]]


def row(options: Options) -> Report:
    peers = {
        "Opacus, hooks": partial(_opacus, mode="hooks"),
        "Opacus, expanded weights": partial(_opacus, mode="ew"),
        "vmap(grad)": _vmap,
    }
    report = Report("Per-example gradients of one batch")
    for model, batch in options.size(BATCHES, {"lenet": CHECKED}).items():
        for size in (None, 1000):
            task = f"{model}, {'whole' if size is None else f'S = {size:,}'}"
            arguments = Workload(model, size), batch, options
            ours = isolated(_measure, _ours, *arguments)
            report.add(task, "subnetlap", ours)
            # The peers' set-up is outside their time, and so is our plan; this line includes it.
            once = isolated(_measure, partial(_ours, planned=False), *arguments)
            report.add(task, "subnetlap, planning anew", once, **{"time / ours": once.ms / ours.ms})
            for name, prepare in {} if options.ours_only else peers.items():
                theirs = isolated(_measure, prepare, *arguments)
                report.check_same(task, ours.values["gradients"], theirs.values["gradients"])
                report.add(task, name, theirs, **{"time / ours": theirs.ms / ours.ms})
    return report


def _measure(
    prepare: Callable[[Loaded], Run], workload: Workload, batch: int, options: Options
) -> Measurement:
    loaded = workload.load(batch, options)
    meter = Meter(options)
    run = prepare(loaded)
    values = {"gradients": torch.cat([piece[:CHECKED].flatten(1) for piece in run()], 1).cpu()}
    return Measurement(meter.best(run), batch, meter.peak_mb(), f"batch {batch}", values)


def _ours(loaded: Loaded, planned: bool = True) -> Run:
    subnet = sl.Subnet.from_indices(loaded.model, loaded.indices)
    arguments = loaded.model, loaded.x, loaded.y, "classification", subnet
    engine = sl.plan(loaded.model, subnet, loaded.x) if planned else "auto"
    return lambda: [sl.gradients.per_example(*arguments, engine=engine)]


def _opacus(loaded: Loaded, mode: str) -> Run:
    from opacus.grad_sample import wrap_model

    loaded.freeze_untouched()
    selected = loaded.selected()
    parameters = {name: loaded.model.get_parameter(name) for name in selected}
    # Its hooks record in training mode only, which changes nothing else in these models.
    model = wrap_model(loaded.model.train(), mode, loss_reduction="sum")

    def run() -> list[Tensor]:
        model.zero_grad(set_to_none=True)
        cross_entropy(model(loaded.x), loaded.y, reduction="sum").backward()
        return [_take(parameters[name].grad_sample, own) for name, own in selected.items()]

    return run


def _vmap(loaded: Loaded) -> Run:
    selected = loaded.selected()
    loaded.model.requires_grad_(False)
    parameters = {name: loaded.model.get_parameter(name).detach() for name in selected}

    def loss(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(torch.func.functional_call(loaded.model, parameters, x[None]), y[None])

    def run() -> list[Tensor]:
        per_example = torch.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
        gradients = per_example(parameters, loaded.x, loaded.y)
        return [_take(gradients[name], own) for name, own in selected.items()]

    return run


def _take(gradients: Tensor, indices: Tensor) -> Tensor:
    """A whole tensor stays as it is, so that a peer pays for no copy that it does not need."""
    return gradients if len(indices) == gradients[0].numel() else gradients.flatten(1)[:, indices]
