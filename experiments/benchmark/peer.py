"""laplace-torch's fit and predict, under one of the settings that a user could choose."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

import subnetlap as sl
from experiments.benchmark.measure import Measurement, Meter, Options
from experiments.benchmark.workloads import Batch, Loaded, Network, Workload

if TYPE_CHECKING:  # It takes seconds to import, and `--ours-only` does without it.
    from laplace import BaseLaplace

# Small batches are repeated until a timed run is about this long.
TRIAL_SECONDS = 0.3
MAX_BATCHES = 32


class Backend(StrEnum):
    """What computes laplace-torch's curvature."""

    DEFAULT = "default"
    BACKPACK = "backpack"
    OURS = "subnetlap"
    LAST_LAYER = "last-layer"  # The closed form of its last-layer mode.

    def load(self) -> type | None:
        """Import the class that its `backend=` takes."""
        from laplace import curvature

        return {
            Backend.BACKPACK: curvature.BackPackGGN,
            Backend.OURS: sl.laplace_torch.SubnetGGN,
            # For a last layer, the default would multiply an operator by the identity.
            Backend.LAST_LAYER: curvature.GGNInterface,
        }.get(self)


@dataclass(frozen=True)
class Setting:
    """One way to run laplace-torch."""

    backend: Backend
    batch: int
    mkldnn: bool = True

    def __str__(self) -> str:
        return f"{self.backend}, batch {self.batch}" + ("" if self.mkldnn else ", mkldnn off")


def settings(backend: Backend, *batches: int, mkldnn: bool = True) -> tuple[Setting, ...]:
    """Return a setting for each of the batch sizes."""
    return tuple(Setting(backend, batch, mkldnn) for batch in batches)


def timed_fit(laplace: "BaseLaplace", batches: list[Batch], meter: Meter) -> float:
    """Fit, and return the seconds of its loop over the batches, without any one-off cost."""
    loader = _TimedLoader(batches, meter)
    laplace.fit(loader)
    return loader.seconds


def fit(
    workload: Workload, setting: Setting, checked: int, prior: float, options: Options
) -> Measurement:
    """Time its fit, and return its curvature on the first `checked` examples."""
    loaded, meter, laplace = _prepare(workload, setting, checked, prior, options)
    warm_up = timed_fit(laplace, loaded.batches(setting.batch, checked), meter)
    curvature = laplace.H.cpu()  # Each fit allocates a new matrix, so this one stays as it is.
    examples = _examples(setting, warm_up / checked, options)
    batches = loaded.batches(setting.batch, examples)
    seconds = min(timed_fit(laplace, batches, meter) for _ in meter.repeats())
    peak = meter.peak_mb()
    if options.device == "cpu":
        peak -= curvature.nbytes / 1e6
    return Measurement(seconds, examples, peak, str(setting), {"curvature": curvature})


def predict(
    workload: Workload, setting: Setting, checked: int, prior: float, options: Options
) -> Measurement:
    """Time its default predictive, with the posterior already factorised.

    It multiplies the factor by its transpose anew in every call. That stays in the time, since its
    users pay it too, and is why its best batch here can be larger than for fitting.
    """
    loaded, meter, laplace = _prepare(workload, setting, checked, prior, options)
    batches = loaded.batches(setting.batch, checked)
    timed_fit(laplace, batches, meter)
    _ = laplace.posterior_scale
    meter.reset_peak()
    # Its public call returns no covariance for a classifier.
    distribution = laplace._glm_predictive_distribution
    warm_up, covariances = meter.once(lambda: [distribution(x)[1].cpu() for x, _ in batches])
    examples = _examples(setting, warm_up / checked, options)
    inputs = loaded.x[:examples].split(setting.batch)
    seconds = meter.best(lambda: [laplace(x) for x in inputs])
    values = {"output covariance": torch.cat(covariances)}
    return Measurement(seconds, examples, meter.peak_mb(), str(setting), values)


def _examples(setting: Setting, seconds_each: float, options: Options) -> int:
    batches = min(math.ceil(TRIAL_SECONDS / (seconds_each * setting.batch)), MAX_BATCHES)
    return setting.batch * options.size(batches, 1)


def _prepare(
    workload: Workload, setting: Setting, checked: int, prior: float, options: Options
) -> tuple[Loaded, Meter, "BaseLaplace"]:
    from laplace import Laplace

    torch.backends.mkldnn.enabled = setting.mkldnn
    loaded = workload.load(max(checked, setting.batch * MAX_BATCHES), options)
    # Its BackPACK Jacobians fail on frozen tensors.
    indices = loaded.indices if setting.backend is Backend.BACKPACK else loaded.freeze_untouched()
    subset = {"subset_of_weights": "subnetwork", "subnetwork_indices": indices}
    if setting.backend is Backend.LAST_LAYER:
        subset = {"subset_of_weights": "last_layer"}
    model = _Logits(loaded.model) if workload.network is Network.DISTILBERT else loaded.model
    how = {"hessian_structure": "full", "prior_precision": prior, "backend": setting.backend.load()}
    return loaded, Meter(options), Laplace(model, "classification", **subset, **how)


class _Logits(nn.Module):
    """A Hugging Face model that returns a tensor, as laplace-torch needs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits


class _TimedLoader:
    """Ready-made batches that record how long the last complete pass over them took."""

    def __init__(self, batches: list[Batch], meter: Meter) -> None:
        self._batches = batches
        self._meter = meter
        self.dataset = range(sum(len(x) for x, _ in batches))
        self.seconds = math.nan

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        start = self._meter.now()
        yield from self._batches
        self.seconds = self._meter.now() - start
