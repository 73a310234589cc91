"""Rows without a peer: sizes at which the question is whether the job fits at all."""

from experiments.bench import floor, ours
from experiments.bench.measure import Options, isolated
from experiments.bench.report import Report
from experiments.bench.workloads import Workload


def gram(options: Options) -> Report:
    report = Report("Every weight of the MLP, in data space")
    workload = Workload("mlp", None, width=options.size(512, 16))
    _run(report, "mlp", workload, *options.size((500, 500), (8, 4)), "gram", options)
    return report


def large(options: Options) -> Report:
    report = Report("A large dense posterior")
    workload = Workload("mlp", options.size(20_000, 500))
    _run(report, "mlp", workload, *options.size((64, 16), (8, 4)), "full", options)
    return report


def memory(options: Options) -> Report:
    report = Report("Peak memory with large batches and large outputs")
    side = options.size(128, 16)
    cases = {
        "resnet": (Workload("resnet", options.size(2000, 100), shape=(3, 32, 32)), 256),
        "segmenter": (Workload("segmenter", 22, shape=(3, side, side)), 8),
    }
    for name, (workload, examples) in cases.items():
        for factor in (1, 10):
            count = factor * options.size(examples, 2)
            _run(report, name, workload, count, count, "full", options)
    return report


def resnet50(options: Options) -> Report:
    side = options.size(224, 32)
    workload = Workload("resnet50", options.size(5000, 100), shape=(3, side, side))
    report = Report(f"timm/resnet50.a1_in1k, {side}×{side}, S = {workload.size:,}")
    batches = options.size((1, 2, 4, 8) if options.device == "cpu" else (32, 128, 256), (2,))
    forward = isolated(floor.forward, workload, batches, options)
    report.add("forward", "torch, no gradients", forward)
    examples = options.size(64 if options.device == "cpu" else 512, 2)
    for task, measurement in isolated(ours.many_classes, workload, examples, options).items():
        report.add(task, "subnetlap", measurement, forwards=measurement.ms / forward.ms)
    return report


def _run(
    report: Report,
    name: str,
    workload: Workload,
    examples: int,
    inputs: int,
    structure: str,
    options: Options,
) -> None:
    results = isolated(ours.fit_and_predict, workload, examples, inputs, structure, options)
    for task, measurement in results.items():
        report.add(f"{name}, {task}", "subnetlap", measurement, seconds=measurement.seconds)
