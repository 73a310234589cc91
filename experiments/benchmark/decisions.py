"""What sets, abstention and p-values add to one request of a served ResNet-18."""

from collections import defaultdict
from functools import partial

import torch

import subnetlap as sl
from experiments.benchmark.measure import Measurement, Meter, Options
from experiments.benchmark.report import Report
from experiments.benchmark.workloads import Network, Workload

FORWARD = "the model alone"
MODULE = "module, with decisions"
RULES = "its decisions alone"
LEVEL = 0.9
RISK = 0.05
FITTED = 12
CALIBRATED = 60  # enough for the risk; a p-value's search grows only with the logarithm of this
_RESNET = Workload(Network.RESNET18, 1, shape=(3, 224, 224), classes=1000)


def row(options: Options) -> Report:
    """Time the decisions beside a forward pass, and check them against `predict`'s."""
    report = Report("ResNet-18 with 1,000 classes, the decisions for one request at 224×224")
    results = options.run(_measure)
    for name, result in results.items():
        passes = result.seconds / results[FORWARD].seconds
        report.add("one request", name, result, **{"forward passes": passes})
    report.check_same("decisions", *results[MODULE].values.values())
    return report


def _measure(options: Options) -> dict[str, Measurement]:
    """The decisions are timed straight after the module, so they meet the caches that it left."""
    loaded = _RESNET.load(FITTED + CALIBRATED, options)
    with torch.no_grad():
        y = torch.cat([loaded.model(x).argmax(dim=1) for x in loaded.x.split(FITTED)])
    train, *validation = zip(loaded.x.split(FITTED), y.split(FITTED), strict=True)
    fit = partial(sl.fit, loaded.model, [train], "classification", progress=False)
    laplace = fit(sl.select.LastLayer(), structure="kron").calibrate(validation)
    module = laplace.to_module(level=LEVEL, risk=RISK, allow_empty=False)

    x = loaded.x[-1:]
    answer = module(x)
    prediction = laplace.predict(x)
    served = answer["prediction_set"], answer["accepted"], answer["novelty_p_value"]
    sets = prediction.prediction_set(LEVEL, allow_empty=False)
    predicted = sets, prediction.accepted(RISK), prediction.novelty_p_value
    values = {"module": _joined(served), "predict": _joined(predicted)}

    calls = {
        FORWARD: partial(loaded.model, x),
        MODULE: partial(module, x),
        RULES: partial(module.answer, answer),
    }
    meter = Meter(options)
    times = defaultdict(list)
    with torch.no_grad():
        for _ in range(options.size(40, 1)):
            for name, call in calls.items():
                times[name].append(meter.once(call)[0])
    return {
        name: Measurement(min(seconds), 1, meter.peak_mb(), "batch 1", values)
        for name, seconds in times.items()
    }


def _joined(decisions: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return torch.cat([each.flatten().float().cpu() for each in decisions])
