"""The covariances within many blocks of points, as BoTorch asks, beside their variances alone."""

import torch
from torch import Tensor, nn

import subnetlap as sl
from experiments.benchmark.measure import Measurement, Meter, Options
from experiments.benchmark.report import OURS, Report

WIDTHS = {"full": 32, "gram": 128, "diag": 128, "kron": 128}  # of two hidden layers, by structure


def row(options: Options) -> Report:
    """Time 512 blocks of 16 points in each structure, and check their diagonals."""
    report = Report("512 blocks of 16 points for BoTorch")
    for structure in WIDTHS:
        blocks = options.run(_measure, structure, True)
        alone = options.run(_measure, structure, False)
        report.add(structure, f"{OURS}, variances by predict", alone)
        report.add(
            structure, f"{OURS}, blocks", blocks, **{"time / variances": blocks.ms / alone.ms}
        )
        report.check_same("variances", blocks.values["variance"], alone.values["variance"])
    return report


def _measure(structure: str, in_blocks: bool, options: Options) -> Measurement:
    torch.manual_seed(0)
    width = options.size(WIDTHS[structure], 4)
    layers = nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    network = nn.Sequential(*layers).to(options.device)
    x = torch.randn(options.size(200, 8), 6, device=options.device)
    points = torch.randn(options.size(512, 2), 16, 6, device=options.device)
    subnet = sl.Subnet.whole(network)
    laplace = sl.fit(
        network, (x, x[:, :1]), "regression", subnet, structure=structure, progress=False
    )
    model = sl.botorch.LaplaceModel(laplace)

    def variances() -> Tensor:
        if in_blocks:
            return model.posterior(points).variance.flatten()
        return laplace.predict(points.flatten(0, 1)).variance.flatten()

    meter = Meter(options)
    values = {"variance": variances().cpu()}
    seconds = meter.best(variances)
    setting = f"{len(subnet):,} weights"
    return Measurement(seconds, len(values["variance"]), meter.peak_mb(), setting, values)
