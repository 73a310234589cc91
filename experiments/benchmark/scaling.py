"""How time and memory grow with the examples, the subnet's size S and the model's size P."""

from dataclasses import replace
from pathlib import Path

from experiments.benchmark import ours
from experiments.benchmark.measure import Options
from experiments.benchmark.report import OURS, PEAK, Report
from experiments.benchmark.workloads import Network, Workload

AXES = {"examples": "examples", "S": "selected weights S", "P": "weights in the model P"}


def row(options: Options) -> Report:
    """Vary one of the three at a time, and draw the fit's time and memory against it."""
    usual = Workload(Network.MLP, 1000)
    examples = options.size(1000, 4)
    sweeps = {
        "examples": [(usual, count) for count in options.size((500, 1500, 5000), (4, 8))],
        "S": [(replace(usual, size=size), examples) for size in (400, 1200, 4000)],
        "P": [(replace(usual, width=width), examples) for width in (256, 600, 1320)],
    }
    report = Report("Scaling of an MLP's full posterior (figure: scaling.png)")
    for axis, points in sweeps.items():
        for workload, count in options.size(points, points[:2]):
            fit = options.run(ours.fit, workload, count, "ggn", 0)
            loaded = workload.load(1, replace(options, device="cpu"))
            weights = sum(parameter.numel() for parameter in loaded.model.parameters())
            sizes = {"S": len(loaded.indices), "P": weights}
            report.add(f"fit, varying {axis}", OURS, fit, **sizes, seconds=fit.seconds)
    _draw(report, options.out / "scaling.png")
    return report


def _draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    grid = figure.subplots(2, len(AXES), sharex="col", sharey="row")
    for (time, memory), (axis, label) in zip(grid.T, AXES.items(), strict=True):
        lines = [line for line in report.lines if line["task"] == f"fit, varying {axis}"]
        x = [line[axis] for line in lines]
        seconds = [line["seconds"] for line in lines]
        time.loglog(x, seconds, "o-", label="measured")
        proportional = [seconds[0] * value / x[0] for value in x]
        time.loglog(x, proportional, ":", color="grey", label="proportional")
        fixed = (f"{name} = {lines[0][name]:,}" for name in AXES if name != axis)
        time.set_title(", ".join(fixed), fontsize="medium")
        memory.semilogx(x, [line[PEAK] for line in lines], "o-")
        memory.set_xlabel(label)
        memory.set_xticks(x, [f"{value:,}" for value in x])
        memory.set_xticks([], minor=True)
    grid[0, 0].set_ylabel("fit time (s)")
    grid[0, 0].legend()
    grid[1, 0].set_ylabel("peak memory (MB)")
    grid[1, 0].set_ylim(bottom=0)
    figure.savefig(path, dpi=130)
