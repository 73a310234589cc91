"""The Gramian J Jᵀ of a batch's outputs, beside TorchJD's autogram."""

import torch
from torch import Tensor, nn

import subnetlap as sl
from experiments.benchmark.measure import Options
from experiments.benchmark.one_batch import Call, contests
from experiments.benchmark.report import Report
from experiments.benchmark.workloads import Loaded, Network

# autogram's batched mode refuses BatchNorm, which rules out ResNet-18.
BATCHES = {Network.LENET: 32, Network.MLP: 16}


def row(options: Options) -> Report:
    """Time the Gramian (batch · classes, batch · classes) of one batch, and check all of it."""
    report = Report("Gramian of one batch")
    for contest in contests(report, BATCHES, checked=None, options=options):
        ours = contest.add_ours(_ours)
        if contest.workload.size is None:
            contest.add_peer("autogram", _autogram, ours)
        else:
            # It takes whole tensors, so this is another matrix; the next line is the same one.
            contest.add_peer("autogram, all of each touched tensor", _autogram, ours, check=False)
            contest.add_peer("autogram", _autogram_on_entries, ours)
    return report


def _ours(loaded: Loaded, planned: bool) -> Call:
    subnet = sl.Subnet.from_indices(loaded.model, loaded.indices)
    engine = sl.plan(loaded.model, subnet, loaded.x) if planned else "auto"
    return lambda: [sl.gramian(loaded.model, subnet, loaded.x, engine=engine).flatten(0, 1)]


def _autogram(loaded: Loaded) -> Call:
    loaded.freeze_untouched()
    return _engine(loaded.model, loaded.x)


def _autogram_on_entries(loaded: Loaded) -> Call:
    selected = loaded.selected()
    layers = []
    for name, layer in loaded.model.requires_grad_(False).named_children():
        keys = [key for key, _ in layer.named_parameters() if f"{name}.{key}" in selected]
        indices = {key: selected[f"{name}.{key}"] for key in keys}
        layers.append(_Entries(layer, indices) if indices else layer)
    return _engine(nn.Sequential(*layers), loaded.x)


def _engine(model: nn.Module, x: Tensor) -> Call:
    from torchjd.autogram import Engine

    engine = Engine(model, batch_dim=0)
    return lambda: [engine.compute_gramian(model(x))]


class _Entries(nn.Module):
    """A frozen layer whose only parameters are offsets to the selected entries."""

    def __init__(self, layer: nn.Module, indices: dict[str, Tensor]) -> None:
        super().__init__()
        self.layer = layer
        self.indices = indices
        for key, entries in indices.items():
            offsets = torch.zeros(len(entries), device=entries.device)
            self.register_parameter(key, nn.Parameter(offsets))

    def forward(self, x: Tensor) -> Tensor:
        tensors = {}
        for key, entries in self.indices.items():
            frozen = self.layer.get_parameter(key)
            offsets = getattr(self, key)  # autogram swaps it for a plain tensor
            tensors[key] = frozen.flatten().index_add(0, entries, offsets).view_as(frozen)
        return torch.func.functional_call(self.layer, tensors, x)
