"""subnetlap's fit and predict, with default settings unless a row names others."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

import subnetlap as sl
from experiments.benchmark.measure import Measurement, Meter, Options
from experiments.benchmark.workloads import Loaded, Workload

BATCH = 256
WARM_UP = 8


class Reference(NamedTuple):
    """What a peer must reproduce under this prior precision, by the name of each matrix."""

    prior: float
    values: dict[str, Tensor]


def posterior(loaded: Loaded, examples: int | None = None, **arguments: object) -> sl.Laplace:
    """Run a whole `sl.fit`, set-up and guards included, on the first `examples` examples."""
    arguments.setdefault("structure", "full")
    data = loaded.batches(BATCH, examples)
    return sl.fit(loaded.model, data, "classification", loaded.indices, progress=False, **arguments)


def warm_predict(
    laplace: sl.Laplace, x: Tensor, meter: Meter, setting: str, **arguments: object
) -> Measurement:
    """Time the class probabilities of `x`, after a first call has factorised the posterior."""
    _probabilities(laplace, x[:2], **arguments)
    meter.reset_peak()
    seconds = meter.best(lambda: _probabilities(laplace, x, **arguments))
    return Measurement(seconds, len(x), meter.peak_mb(), setting)


def reference(workload: Workload, checked: int, options: Options) -> Reference:
    """Compute the curvature (S, S) and the output covariance (checked, C, C)."""
    loaded = workload.load(checked, options)
    curvature = _curvature(posterior(loaded))
    # Weak enough that a few examples shape the covariance, strong enough for a float32 Cholesky.
    prior = float(curvature.trace()) / 100
    covariance = posterior(loaded, prior_precision=prior).predict(loaded.x).covariance
    return Reference(prior, {"curvature": curvature.cpu(), "output covariance": covariance.cpu()})


def fit(
    workload: Workload, examples: int, curvature: str, unseen: int, options: Options
) -> Measurement:
    """Time a fit. With `unseen`, also return its curvature, and the variance on new inputs."""
    loaded = workload.load(examples + unseen, options)
    meter = Meter(options)
    if not options.quick:
        posterior(loaded, WARM_UP, curvature=curvature)
    times = []
    for _ in meter.repeats():
        laplace = None  # The last run's matrix must not count towards this run's peak.
        seconds, laplace = meter.once(lambda: posterior(loaded, examples, curvature=curvature))
        times.append(seconds)
    measurement = Measurement(min(times), examples, meter.peak_mb(), f"{curvature}, batch {BATCH}")
    if unseen:
        variance = laplace.predict(loaded.x[examples:]).variance
        measurement.values = {"curvature": _curvature(laplace).cpu(), "variance": variance.cpu()}
    return measurement


def predict(workload: Workload, examples: int, options: Options) -> Measurement:
    """Time class probabilities from the default link, with the posterior already factorised."""
    loaded = workload.load(examples, options)
    meter = Meter(options)
    return warm_predict(posterior(loaded, WARM_UP), loaded.x, meter, f"batch {BATCH}")


def fit_and_predict(
    workload: Workload, examples: int, inputs: int, structure: str, options: Options
) -> dict[str, Measurement]:
    """Time one run of each, as a user would see it: predict includes the factorisation."""
    loaded = workload.load(max(examples, inputs), options)
    meter = Meter(options)
    # One weight is enough to load the code, and costs nothing when the subnet is large.
    small = Loaded(loaded.model, loaded.x[:2], loaded.y[:2], loaded.indices[-1:])
    _probabilities(posterior(small, structure=structure), small.x)
    setting = f"{structure}, S = {len(loaded.indices):,}"
    seconds, laplace = meter.once(lambda: posterior(loaded, examples, structure=structure))
    results = {"fit": Measurement(seconds, examples, meter.peak_mb(), setting)}
    meter.reset_peak()
    seconds, _ = meter.once(lambda: _probabilities(laplace, loaded.x[:inputs]))
    return results | {"first predict": Measurement(seconds, inputs, meter.peak_mb(), setting)}


def many_classes(workload: Workload, examples: int, options: Options) -> dict[str, Measurement]:
    """Time a Monte Carlo fit, and the ten likeliest classes of a quarter as many inputs."""
    loaded = workload.load(examples, options)
    meter = Meter(options)
    laplace = posterior(loaded, 2, curvature="mc")
    seconds = meter.best(lambda: posterior(loaded, curvature="mc"))
    results = {"fit": Measurement(seconds, examples, meter.peak_mb(), 'curvature="mc"')}
    x = loaded.x[: max(examples // 4, 2)]
    return results | {"predict": warm_predict(laplace, x, meter, "top_k=10", top_k=10)}


def select_and_fit(
    workload: Workload, examples: int, size: int, options: Options
) -> dict[str, Measurement]:
    """Time one run of `Greedy(size)`, and one fit of the weights that it chose."""
    loaded = workload.load(examples, options)
    posterior(loaded, 2)  # loads the code
    meter = Meter(options)
    selector = sl.select.Greedy(size)
    data = loaded.batches(BATCH)
    seconds, subnet = meter.once(lambda: selector(loaded.model, data, "classification"))
    selecting = Measurement(seconds, examples, meter.peak_mb(), f"{len(subnet.counts)} tensors")
    meter.reset_peak()
    seconds, _ = meter.once(lambda: posterior(replace(loaded, indices=subnet.indices)))
    fitting = Measurement(seconds, examples, meter.peak_mb(), "full, ggn")
    return {"select": selecting, "fit": fitting}


def _probabilities(laplace: sl.Laplace, x: Tensor, **arguments: object) -> list[Tensor]:
    return [laplace.predict(batch, **arguments).probs for batch in x.split(BATCH)]


def _curvature(laplace: sl.Laplace) -> Tensor:
    precision = laplace.precision()
    return precision - laplace.prior_precision * torch.eye(len(precision)).to(precision)
