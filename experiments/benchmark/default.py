"""What each call costs with default settings, in plain forward passes over the same data.

Every call is timed once, and so with all that it sets up. The plain passes count with the quicker
of a run before and one after. Images are noise, sentences are random tokens of varied lengths, and
labels are drawn from the model's own probabilities.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import psutil
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import subnetlap as sl
from experiments.benchmark.measure import Measurement, Meter, Options
from experiments.benchmark.report import OURS, Report
from experiments.benchmark.workloads import with_statistics
from experiments.shared import hub, models
from experiments.shared.datasets import Batches, Inputs

FORWARD = "forward"
AIMS = {"fit": 3.0, "calibrate": 4.0, "predict": 2.0, "module": 1.5}  # in forward passes
_IGNORED = -100


@dataclass(frozen=True)
class Case:
    """One row, which fits on `examples`, and calibrates and predicts on as many others."""

    title: str
    build: Callable[[Options], nn.Module]
    examples: int
    batch_size: int
    side: int = 0  # of an image; 0 for text


def _resnet20(options: Options) -> nn.Module:
    return with_statistics(models.resnet20(), (3, *options.size((32, 32), (8, 8))))


def _imagenet(_: Options) -> nn.Module:
    import timm

    return timm.create_model(f"hf-hub:{hub.RESNET18}", pretrained=True)


def _distilbert(_: Options) -> nn.Module:
    import transformers

    return transformers.AutoModelForSequenceClassification.from_pretrained(hub.DISTILBERT)


def _tagger(_: Options) -> nn.Module:
    import transformers

    return transformers.AutoModelForTokenClassification.from_pretrained(hub.TAGGER)


def _segmenter(options: Options) -> nn.Module:
    return with_statistics(models.UNet(width=options.size(16, 4)), (3, 8, 8))


CASES = {
    "default-resnet20": Case("ResNet-20, 32×32", _resnet20, 3000, 100, side=32),
    "default-imagenet": Case(f"{hub.RESNET18}, 224×224", _imagenet, 160, 16, side=224),
    "default-distilbert": Case("DistilBERT for SST-2, 8 to 40 tokens", _distilbert, 256, 32),
    "default-tagger": Case(f"{hub.TAGGER}, 8 to 40 tokens", _tagger, 128, 16),
    "default-segmenter": Case("A U-Net with 5 classes, 64×64", _segmenter, 400, 16, side=64),
}


def row(case: Case, options: Options) -> Report:
    """Time the README's calls on one model, and check the module against `predict`."""
    report = Report(f"The default: {case.title}")
    results = options.run(_measure, case)
    for task, result in results.items():
        columns = {"forward passes": result.seconds / results[FORWARD].seconds}
        if task in AIMS:
            columns["aim"] = AIMS[task]
        report.add(task, "torch" if task == FORWARD else OURS, result, **columns)
    report.check_same("probabilities", *(results[t].values["probs"] for t in ("module", "predict")))
    return report


def _measure(case: Case, options: Options) -> dict[str, Measurement]:
    """Each task's peak is that of the whole process so far, with the model and the data."""
    torch.manual_seed(0)
    model = case.build(options).eval().to(options.device)
    examples = options.size(case.examples, 8)
    sizes = [len(rows) for rows in torch.arange(examples).split(case.batch_size)]
    train, validation = ([_inputs(case, model, n, options) for n in sizes] for _ in range(2))
    loaded_mb = psutil.Process().memory_info().rss / 1e6 if options.device == "cpu" else 0
    meter = Meter(options)
    results = {}

    def timed(task: str, run: Callable[[], object]) -> object:
        seconds, result = meter.once(run)
        results[task] = Measurement(seconds, examples, loaded_mb + meter.peak_mb())
        return result

    train = _labelled(train, _logits(model, train))  # which also warms the model up
    logits = timed(FORWARD, partial(_logits, model, validation))
    labelled = _labelled(validation, logits)
    laplace = timed("fit", partial(sl.fit, model, train, "classification", progress=False))
    results["fit"].setting = f"{len(laplace.subnet):,} weights, {laplace.structure}"
    laplace = timed("calibrate", partial(laplace.calibrate, labelled))
    prediction = timed("predict", partial(laplace.predict, labelled))
    # A quick run's tiny model is taken whole, and its variance would need backward passes.
    module = timed("to_module", partial(laplace.to_module, backward=not options.quick))
    answers = timed("module", partial(_served, module, validation))
    # The allocator has settled by now, which can make a plain pass a third quicker.
    first = results[FORWARD]
    timed(FORWARD, partial(_logits, model, validation))
    results[FORWARD] = replace(first, seconds=min(first.seconds, results[FORWARD].seconds))
    if not module.exportable:
        raise RuntimeError(f"The module is not exportable, as {module.reason}.")

    results["module"].values["probs"] = _at_labels(answers[0], labelled[0][1])
    results["predict"].values["probs"] = _at_labels(prediction.probs, labelled[0][1])
    return results


def _inputs(case: Case, model: nn.Module, examples: int, options: Options) -> Inputs:
    """One batch. A batch of sentences is padded to its longest."""
    if case.side:
        side = options.size(case.side, 8)
        return torch.randn(examples, 3, side, side).to(options.device)
    lengths = torch.randint(*options.size((8, 41), (2, 6)), (examples, 1))
    mask = (torch.arange(int(lengths.max())) < lengths).long()
    tokens = torch.randint(1, model.config.vocab_size, mask.shape) * mask
    return {"input_ids": tokens.to(options.device), "attention_mask": mask.to(options.device)}


@torch.no_grad()
def _logits(model: nn.Module, inputs: list[Inputs]) -> list[Tensor]:
    return [models.call(model, x) for x in inputs]


@torch.no_grad()
def _served(module: nn.Module, inputs: list[Inputs]) -> list[Tensor]:
    return [(module(**x) if isinstance(x, Mapping) else module(x))["probs"] for x in inputs]


def _labelled(inputs: list[Inputs], logits: list[Tensor]) -> Batches:
    batches = []
    for x, z in zip(inputs, logits, strict=True):
        y = Categorical(logits=_classes_last(z)).sample()
        if isinstance(x, Mapping) and y.ndim == 2:
            y = y.masked_fill(x["attention_mask"] == 0, _IGNORED)
        batches.append((x, y))
    return batches


def _classes_last(values: Tensor) -> Tensor:
    return values.movedim(1, -1) if values.ndim == 4 else values


def _at_labels(probs: Tensor, labels: Tensor) -> Tensor:
    """The probabilities (n, classes) of the first examples, wherever these have a label."""
    first = _classes_last(probs)[tuple(map(slice, labels.shape))]
    return first[labels != _IGNORED].cpu()
