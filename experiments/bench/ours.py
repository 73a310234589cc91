"""subnetlap's fit and predict, with default settings unless a row names others."""

from typing import Any

import torch
from torch import Tensor

import subnetlap as sl
from experiments.bench.measure import Measurement, Meter, Options
from experiments.bench.workloads import Loaded, Workload

BATCH = 256
WARM_UP = 8


def posterior(loaded: Loaded, examples: int | None = None, **arguments: Any) -> "sl.Laplace":
    """A whole `sl.fit`, set-up and guards included, on the first `examples` examples."""
    arguments.setdefault("structure", "full")
    data = loaded.batches(BATCH, examples)
    return sl.fit(loaded.model, data, "classification", loaded.indices, progress=False, **arguments)


def probabilities(laplace: "sl.Laplace", x: Tensor, **arguments: Any) -> list[Tensor]:
    return [laplace.predict(batch, **arguments).probs for batch in x.split(BATCH)]


def reference(workload: Workload, checked: int, options: Options) -> dict[str, Any]:
    """The curvature (S, S) and output covariance (checked, C, C) that a peer must reproduce."""
    loaded = workload.load(checked, options)
    curvature = _curvature(posterior(loaded))
    # Weak enough that a few examples shape the covariance, strong enough for a float32 Cholesky.
    prior = float(curvature.trace()) / 100
    covariance = posterior(loaded, prior_precision=prior).predict(loaded.x).covariance
    return {"prior": prior, "curvature": curvature.cpu(), "output covariance": covariance.cpu()}


def fit(
    workload: Workload, examples: int, curvature: str, probes: int, options: Options
) -> Measurement:
    """With `probes`, also returns the curvature, and the variance on that many new inputs."""
    loaded = workload.load(examples + probes, options)
    meter = Meter(options)
    posterior(loaded, min(WARM_UP, examples), curvature=curvature)
    times = []
    for _ in meter.repeats():
        laplace = None  # The last run's matrix must not count towards this run's peak.
        seconds, laplace = meter.once(lambda: posterior(loaded, examples, curvature=curvature))
        times.append(seconds)
    measurement = Measurement(min(times), examples, meter.peak_mb(), f"{curvature}, batch {BATCH}")
    if probes:
        variance = laplace.predict(loaded.x[examples:]).variance
        measurement.values = {"curvature": _curvature(laplace).cpu(), "variance": variance.cpu()}
    return measurement


def predict(workload: Workload, examples: int, options: Options) -> Measurement:
    """Class probabilities from the default link, with the posterior already factorised."""
    loaded = workload.load(examples, options)
    meter = Meter(options)
    laplace = posterior(loaded, WARM_UP)
    probabilities(laplace, loaded.x[:2])
    meter.reset_peak()
    seconds = meter.best(lambda: probabilities(laplace, loaded.x))
    return Measurement(seconds, examples, meter.peak_mb(), f"batch {BATCH}")


def fit_and_predict(
    workload: Workload, examples: int, inputs: int, structure: str, options: Options
) -> dict[str, Measurement]:
    """One run of each, as a user would see it: predict includes factorising the posterior."""
    loaded = workload.load(max(examples, inputs), options)
    meter = Meter(options)
    # One weight is enough to load the code, and costs nothing when the subnet is large.
    small = Loaded(loaded.model, loaded.x[:2], loaded.y[:2], loaded.indices[-1:])
    probabilities(posterior(small, structure=structure), small.x)
    setting = f"{structure}, S = {len(loaded.indices):,}"
    seconds, laplace = meter.once(lambda: posterior(loaded, examples, structure=structure))
    results = {"fit": Measurement(seconds, examples, meter.peak_mb(), setting)}
    meter.reset_peak()
    seconds, _ = meter.once(lambda: probabilities(laplace, loaded.x[:inputs]))
    return results | {"first predict": Measurement(seconds, inputs, meter.peak_mb(), setting)}


def many_classes(workload: Workload, examples: int, options: Options) -> dict[str, Measurement]:
    """A Monte Carlo fit, and a warm predict of the ten likeliest classes on a quarter as many."""
    loaded = workload.load(examples, options)
    meter = Meter(options)
    laplace = posterior(loaded, 2, curvature="mc")
    seconds = meter.best(lambda: posterior(loaded, curvature="mc"))
    results = {"fit": Measurement(seconds, examples, meter.peak_mb(), 'curvature="mc"')}
    x = loaded.x[: max(examples // 4, 2)]
    probabilities(laplace, x[:2], top_k=10)
    meter.reset_peak()
    seconds = meter.best(lambda: probabilities(laplace, x, top_k=10))
    return results | {"predict": Measurement(seconds, len(x), meter.peak_mb(), "top_k=10")}


def _curvature(laplace: "sl.Laplace") -> Tensor:
    precision = laplace.precision()
    return precision - laplace.prior_precision * torch.eye(len(precision)).to(precision)
