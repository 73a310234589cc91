"""Rows without a peer: sizes at which the question is whether the job fits at all."""

from experiments.benchmark import floor, ours
from experiments.benchmark.measure import Options
from experiments.benchmark.report import OURS, Report
from experiments.benchmark.workloads import Network, Workload


def greedy(options: Options) -> Report:
    """Time the default selector on a large model, beside the fit that follows it."""
    size = options.size(1000, 20)
    report = Report(f"Greedy({size:,}) on DistilBERT (67M weights, 32 tokens, 2 classes)")
    workload = Workload(Network.DISTILBERT, 2000)
    results = options.run(ours.select_and_fit, workload, options.size(64, 4), size)
    for task, result in results.items():
        report.add(task, OURS, result, seconds=result.seconds)
    report.figures["select / fit"] = results["select"].seconds / results["fit"].seconds
    return report


def gram(options: Options) -> Report:
    """Measure a posterior over all weights, which `structure="gram"` keeps in data space."""
    report = Report("Every weight of the MLP, in data space")
    workload = Workload(Network.MLP)
    _add(report, "mlp", workload, options, fitted=500, predicted=500, structure="gram")
    return report


def large(options: Options) -> Report:
    """Measure a full posterior over 20,000 weights."""
    report = Report("A large dense posterior")
    workload = Workload(Network.MLP, options.size(20_000, 2000))
    _add(report, "mlp", workload, options, fitted=64, predicted=16)
    return report


def memory(options: Options) -> Report:
    """Show how little the peak grows with ten times the data."""
    report = Report("Peak memory with large batches and large outputs")
    resnet = Workload(Network.RESNET18, 2000, shape=(3, 32, 32))
    for count in 256, 2560:
        _add(report, "resnet", resnet, options, fitted=count, predicted=count)
    segmenter = Workload(Network.SEGMENTER, 22, shape=(3, 128, 128))
    for count in 8, 80:
        _add(report, "segmenter", segmenter, options, fitted=count, predicted=count)
    return report


def resnet50(options: Options) -> Report:
    """Measure a pretrained model with 1,000 classes, in multiples of its forward pass."""
    workload = Workload(Network.RESNET50, 5000, shape=(3, 224, 224))
    report = Report("timm/resnet50.a1_in1k, 224×224, S = 5,000")
    batches = (1, 2, 4, 8) if options.device == "cpu" else (32, 128, 256)
    examples = 64 if options.device == "cpu" else 512
    forward = options.run(floor.forward, workload, options.size(batches, (2,)))
    report.add("forward", "torch, no gradients", forward)
    for task, result in options.run(ours.many_classes, workload, options.size(examples, 2)).items():
        report.add(task, OURS, result, forwards=result.ms / forward.ms)
    return report


def _add(
    report: Report,
    name: str,
    workload: Workload,
    options: Options,
    *,
    fitted: int,
    predicted: int,
    structure: str = "full",
) -> None:
    counts = options.size((fitted, predicted), (4, 2))
    for task, result in options.run(ours.fit_and_predict, workload, *counts, structure).items():
        report.add(f"{name}, {task}", OURS, result, seconds=result.seconds)
