"""Per-example loss gradients, beside Opacus and vmap(grad)."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import subnetlap as sl
from experiments.benchmark.measure import Options
from experiments.benchmark.one_batch import Call, contests
from experiments.benchmark.report import Report
from experiments.benchmark.workloads import Loaded, Network

# Opacus refuses BatchNorm, which rules out ResNet-18.
BATCHES = {Network.LENET: 256, Network.MLP: 64}


def row(options: Options) -> Report:
    """Time the gradients (batch, S) of one batch, and check those of its first examples."""
    report = Report("Per-example gradients of one batch")
    for contest in contests(report, BATCHES, checked=4, options=options):
        ours = contest.add_ours(_ours)
        contest.add_peer("Opacus, hooks", partial(_opacus, mode="hooks"), ours)
        contest.add_peer("Opacus, expanded weights", partial(_opacus, mode="ew"), ours)
        contest.add_peer("vmap(grad)", _vmap, ours)
    return report


def _ours(loaded: Loaded, planned: bool) -> Call:
    subnet = sl.Subnet.from_indices(loaded.model, loaded.indices)
    arguments = loaded.model, loaded.x, loaded.y, "classification", subnet
    engine = sl.plan(loaded.model, subnet, loaded.x) if planned else "auto"
    return lambda: [sl.gradients.per_example(*arguments, engine=engine)]


def _opacus(loaded: Loaded, mode: str) -> Call:
    from opacus.grad_sample import wrap_model

    loaded.freeze_untouched()
    selected = loaded.selected()
    parameters = {name: loaded.model.get_parameter(name) for name in selected}
    # Its hooks record in training mode only, which changes nothing else in these models.
    model = wrap_model(loaded.model.train(), mode, loss_reduction="sum")

    def run() -> list[Tensor]:
        model.zero_grad(set_to_none=True)
        cross_entropy(model(loaded.x), loaded.y, reduction="sum").backward()
        return [_take(parameters[name].grad_sample, entries) for name, entries in selected.items()]

    return run


def _vmap(loaded: Loaded) -> Call:
    selected = loaded.selected()
    loaded.model.requires_grad_(False)
    parameters = {name: loaded.model.get_parameter(name).detach() for name in selected}

    def loss(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(torch.func.functional_call(loaded.model, parameters, x[None]), y[None])

    def run() -> list[Tensor]:
        per_example = torch.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
        gradients = per_example(parameters, loaded.x, loaded.y)
        return [_take(gradients[name], entries) for name, entries in selected.items()]

    return run


def _take(gradients: Tensor, indices: Tensor) -> Tensor:
    """A whole tensor stays as it is, so that a peer pays for no copy that it does not need."""
    return gradients if len(indices) == gradients[0].numel() else gradients.flatten(1)[:, indices]
