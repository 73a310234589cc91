"""What `choose` costs, in predictions of the same pool by the same posterior."""

from dataclasses import dataclass

import torch
from torch import nn

import subnetlap as sl
from experiments.benchmark.measure import Measurement, Meter, Options
from experiments.benchmark.report import OURS, Report
from experiments.shared import models, training


@dataclass(frozen=True)
class Case:
    """An untrained network with its default posterior, fitted on so many `examples` of noise."""

    build: training.Build
    shape: tuple[int, ...]  # of one input
    examples: int
    likelihood: str


def _small_regressor() -> nn.Module:
    return nn.Sequential(*models.dense(8, 50, 1))


def _large_regressor() -> nn.Module:
    return nn.Sequential(*models.dense(8, 128, 128, 1))


CASES = {
    "8-50-1, 100 examples": Case(_small_regressor, (8,), 100, "regression"),
    "8-50-1, 1,000 examples": Case(_small_regressor, (8,), 1000, "regression"),
    "8-128-128-1, 4,000 examples": Case(_large_regressor, (8,), 4000, "regression"),
    "784-96-64-10, 2,000 examples": Case(models.relu_mlp, (1, 28, 28), 2000, "classification"),
    "LeNet-5, 2,000 examples": Case(models.lenet, (1, 28, 28), 2000, "classification"),
}


def row(options: Options) -> Report:
    """Time each case. A classifier is calibrated first, which makes its `predict` cheapest."""
    pool, picks = options.size((10_000, 100), (20, 3))
    report = Report(f"Choosing {picks} of {pool:,}")
    for name, case in CASES.items():
        predict, choose = options.run(_measure, case, pool, picks)
        report.add(name, "one predict", predict, seconds=predict.seconds)
        ratio = {"choose / predict": choose.seconds / predict.seconds}
        report.add(name, OURS, choose, seconds=choose.seconds, **ratio)
    return report


def _measure(case: Case, count: int, picks: int, options: Options) -> list[Measurement]:
    model = training.seeded(case.build, 0).to(options.device).eval()
    x = torch.randn(options.size(case.examples, 8), *case.shape, device=options.device)
    pool = torch.randn(count, *case.shape, device=options.device)
    laplace = sl.fit(model, x, case.likelihood, progress=False)
    if case.likelihood == "classification" and not options.quick:
        validation = pool[:500]
        laplace = laplace.calibrate((validation, laplace.sample_targets(validation, 1, seed=0)[0]))
    results = []
    for call in lambda: laplace.predict(pool), lambda: laplace.choose(pool, picks):
        meter = Meter(options)
        call()
        results.append(Measurement(meter.best(call), count, meter.peak_mb(), laplace.structure))
    return results
