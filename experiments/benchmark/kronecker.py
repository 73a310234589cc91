"""Kronecker factors over all layers, beside laplace-torch's, with the exact GGN in both."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from experiments.benchmark import ours
from experiments.benchmark.measure import Measurement, Meter, Options, fastest
from experiments.benchmark.peer import Backend, Setting, settings, timed_fit
from experiments.benchmark.report import OURS, Report
from experiments.benchmark.workloads import Loaded, Network, Workload

if TYPE_CHECKING:
    from laplace import BaseLaplace

CHECKED = 8


@dataclass(frozen=True)
class Case:
    """One row. Its settings are the winners of a wider search on two cores, and runners-up."""

    title: str
    workload: Workload
    fitted: int
    predicted: int
    peer_fit: tuple[Setting, ...]
    peer_predict: tuple[Setting, ...]


CASES = {
    "kron-lenet": Case(
        "LeNet-5 (62k weights), Kronecker factors for all layers",
        Workload(Network.LENET),
        fitted=8192,
        predicted=1024,
        peer_fit=settings(Backend.DEFAULT, 128, 256, 512) + settings(Backend.BACKPACK, 128, 256),
        peer_predict=settings(Backend.DEFAULT, 4, 16) + settings(Backend.BACKPACK, 8, 32),
    ),
    "kron-mlp": Case(
        "MLP 784-512-512-10 (670k weights), Kronecker factors for all layers",
        Workload(Network.MLP),
        fitted=8192,
        predicted=2048,
        peer_fit=settings(Backend.DEFAULT, 512, 2048) + settings(Backend.BACKPACK, 512, 2048),
        peer_predict=settings(Backend.DEFAULT, 1, 4) + settings(Backend.BACKPACK, 4),
    ),
    "kron-resnet": Case(
        "ResNet-20 (272k weights) at 32×32, Kronecker factors for all layers",
        Workload(Network.RESNET20, shape=(3, 32, 32)),
        fitted=512,
        predicted=128,
        peer_fit=settings(Backend.DEFAULT, 16, 32, 64),  # BackPACK does not know residual blocks.
        peer_predict=settings(Backend.DEFAULT, 1, 2, 4),
    ),
}


def row(case: Case, options: Options) -> Report:
    """Measure both libraries on this case, and check that their factors agree."""
    report = Report(case.title)
    if options.quick:
        tiny = settings(Backend.DEFAULT, 4)
        case = replace(case, fitted=4, predicted=2, peer_fit=tiny, peer_predict=tiny)
    our_results = options.run(_ours, case)
    for task, result in our_results.items():
        report.add(task, OURS, result)
    if options.ours_only:
        return report
    # Its bias is a block of its own, so the factors are compared through our backend for it.
    wanted = options.run(_peer_fit, case.workload, Setting(Backend.OURS, options.size(256, 4)))
    report.add_rival("fit", "laplace-torch, SubnetGGN", wanted, our_results["fit"])
    tasks = {"fit": (_peer_fit, case.peer_fit), "predict": (_peer_predict, case.peer_predict)}
    for task, (measure, tried) in tasks.items():
        trials = [options.run(measure, case.workload, setting) for setting in tried]
        for setting, trial in zip(tried, trials, strict=True):
            report.add_trial(task, trial)
            if trial.values and setting.backend is Backend.DEFAULT:  # BackPACK scales them apart
                report.check_same("factors", wanted.values["factors"], trial.values["factors"])
        best = fastest(trials)
        report.add_rival(task, "laplace-torch", best, our_results[task])
        for name, result in our_results.items():
            if name.startswith(task):
                report.figures[f"{name}, speed-up over laplace-torch"] = best.ms / result.ms
    return report


def _ours(case: Case, options: Options) -> dict[str, Measurement]:
    """Time a whole `sl.fit`, guards included. Like the peer's loop, it decomposes no factor."""
    loaded = case.workload.load(max(case.fitted, case.predicted), options)
    meter = Meter(options)
    setting = f"batch {ours.BATCH}"
    laplace = ours.posterior(loaded, 2, structure="kron")
    seconds = meter.best(lambda: ours.posterior(loaded, case.fitted, structure="kron"))
    results = {"fit": Measurement(seconds, case.fitted, meter.peak_mb(), setting)}
    laplace = ours.posterior(loaded, min(case.fitted, 256), structure="kron")
    seconds, _ = meter.once(laplace.log_evidence)
    results["decompose, once"] = Measurement(seconds, 1, meter.peak_mb(), "float64")
    x = loaded.x[: case.predicted]
    for name, link in ("predict", "probit"), ("predict with our default link", "sobol"):
        results[name] = ours.warm_predict(laplace, x, meter, f"{link}, {setting}", link=link)
    return results


def _peer_fit(workload: Workload, setting: Setting, options: Options) -> Measurement:
    loaded, meter, laplace = _fitted_peer(workload, setting, options)
    factors = [factor for block in laplace.H_facs.kfacs for factor in block]
    values = {"factors": torch.cat([factor.flatten() / factor.norm() for factor in factors]).cpu()}
    del factors  # They must not count towards the timed fits' peak.
    batches = loaded.batches(setting.batch)
    seconds = min(timed_fit(laplace, batches, meter) for _ in meter.repeats())
    return Measurement(seconds, len(loaded.x), meter.peak_mb(), str(setting), values)


def _peer_predict(workload: Workload, setting: Setting, options: Options) -> Measurement:
    loaded, meter, laplace = _fitted_peer(workload, setting, options)
    inputs = loaded.x[: max(4, setting.batch)].split(setting.batch)
    laplace(inputs[0])
    meter.reset_peak()
    seconds = meter.best(lambda: [laplace(x, link_approx="probit") for x in inputs])
    return Measurement(seconds, sum(map(len, inputs)), meter.peak_mb(), str(setting))


def _fitted_peer(
    workload: Workload, setting: Setting, options: Options
) -> tuple[Loaded, Meter, "BaseLaplace"]:
    """Fit laplace-torch on the examples that are checked, which also warms it up."""
    from laplace import Laplace

    loaded = workload.load(max(CHECKED, 2 * setting.batch), options)
    for module in loaded.model.modules():
        if isinstance(module, nn.BatchNorm2d):  # It refuses them, so it has less to do than we.
            module.requires_grad_(False)
    backend = setting.backend.load()
    meter = Meter(options)
    laplace = Laplace(loaded.model, "classification", "all", "kron", backend=backend)
    timed_fit(laplace, loaded.batches(CHECKED, CHECKED), meter)
    return loaded, meter, laplace
