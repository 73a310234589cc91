"""One request through `Laplace.to_module`, beside the model's own forward pass."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from experiments.benchmark.measure import Measurement, Meter, Options
from experiments.benchmark.report import Report
from experiments.benchmark.workloads import Network, Workload

FORWARD = "the model alone"
PEER = "laplace-torch's default"
FITTED = 12  # examples, and as many to calibrate on; a request's cost depends on neither


@dataclass(frozen=True)
class Case:
    """One row, in which every contender takes `rounds` turns."""

    title: str
    workload: Workload
    rounds: int
    structures: tuple[str, ...] = ("kron", "full")  # of the last layer
    with_default: bool = False  # whether to serve the default subnet too
    with_peer: bool = False


_RESNET = Workload(Network.RESNET18, 1, shape=(3, 224, 224))
CASES = {
    "serve-distilbert": Case(
        "DistilBERT, one request of 32 tokens",
        Workload(Network.DISTILBERT, 1),
        rounds=15,
        with_default=True,
    ),
    "serve-resnet": Case(
        "ResNet-18, one request at 224×224", _RESNET, rounds=25, with_default=True
    ),
    "serve-imagenet": Case(
        "ResNet-18 with 1,000 classes, one request at 224×224",
        replace(_RESNET, classes=1000),
        rounds=15,
        structures=("kron",),
    ),
    "serve-embedding": Case(
        "A 100,000 × 512 embedding and a last layer, one request of 32 tokens",
        Workload(Network.EMBEDDING, 1),
        rounds=30,
        structures=("kron",),
    ),
    "serve-mlp": Case(
        "MLP 784-16-16-10, one request",
        Workload(Network.MLP, 1, width=16),
        rounds=500,
        with_peer=True,
    ),
}


def row(case: Case, options: Options) -> Report:
    """Time each way to answer a request, and check the modules against `predict`."""
    report = Report(case.title)
    results = options.run(_measure, case)
    for name, result in results.items():
        passes = result.seconds / results[FORWARD].seconds
        report.add("one request", name, result, **{"forward passes": passes})
        if result.values:
            report.check_same("probabilities", result.values["module"], result.values["predict"])
        if PEER in results and name.startswith("module"):
            report.figures[f"{name}: speed-up over {PEER}"] = results[PEER].ms / result.ms
    return report


def _measure(case: Case, options: Options) -> dict[str, Measurement]:
    """Let the contenders take turns, so that all meet the same machine.

    A turn is two calls, as a server's second request finds the caches as its first left them.
    """
    loaded = case.workload.load(2 * FITTED + 1, options)
    x = loaded.x[-1:]
    train, validation = loaded.batches(FITTED, 2 * FITTED)
    fit = partial(sl.fit, loaded.model, [train], "classification", progress=False)
    structures = case.structures
    if options.quick and case.with_default:  # The MLP's row tries the other structure.
        structures = ("kron",)
    last = {name: fit(sl.select.LastLayer(), structure=name) for name in structures}
    last |= {f"{name}, calibrated": last[name].calibrate([validation]) for name in structures}
    calls: dict[str, Callable[..., object]] = {FORWARD: loaded.model}
    values = {}
    for name, laplace in last.items():
        module = laplace.to_module()
        calls[f"module, last layer, {name}"] = module
        calls[f"predict, last layer, {name}"] = laplace.predict
        probs = {"module": module(x)["probs"].cpu(), "predict": laplace.predict(x).probs.cpu()}
        values[f"module, last layer, {name}"] = probs
    if case.with_default:
        # A miniature is small enough for an exact posterior, which needs backward passes.
        default = fit(structure=options.size("auto", "kron")).calibrate([validation])
        calls["module, default, calibrated, backward=False"] = default.to_module(backward=False)
    if case.with_peer and not options.ours_only:
        calls[PEER] = _peer(loaded.model, *train)
    meter = Meter(options)
    times = defaultdict(list)
    with torch.no_grad():
        for _ in range(options.size(case.rounds, 1)):
            for name, call in calls.items():
                times[name] += [meter.once(partial(call, x))[0] for _ in range(2)]
    return {
        name: Measurement(min(seconds), 1, meter.peak_mb(), "batch 1", values.get(name, {}))
        for name, seconds in times.items()
    }


def _peer(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Callable[..., object]:
    """A last layer, Kronecker factors and the probit link. It hooks its model, hence the copy."""
    from laplace import Laplace

    with warnings.catch_warnings(action="ignore"):
        laplace = Laplace(deepcopy(model), "classification")
        laplace.fit(DataLoader(TensorDataset(x, y), batch_size=len(x)))
    return laplace
