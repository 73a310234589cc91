"""How time and memory grow with the examples, the subnet's size S and the model's size P."""

from pathlib import Path

from experiments import models
from experiments.bench import ours
from experiments.bench.measure import Options, isolated
from experiments.bench.report import Report
from experiments.bench.workloads import Workload

AXES = {"examples": "examples", "S": "selected weights S", "P": "weights in the model P"}


def row(options: Options) -> Report:
    examples, size, width = options.size((1000, 1000, 512), (8, 50, 16))
    sweeps = {
        "examples": [(n, size, width) for n in options.size((500, 1500, 5000), (8, 80))],
        "S": [(examples, s, width) for s in options.size((400, 1200, 4000), (20, 200))],
        "P": [(examples, size, w) for w in options.size((256, 600, 1320), (8, 80))],
    }
    report = Report("Scaling of an MLP's full posterior (figure: scaling.png)")
    for axis, points in sweeps.items():
        for n, s, w in points:
            workload = Workload("mlp", s, width=w)
            fit = isolated(ours.fit, workload, n, "ggn", 0, options)
            weights = sum(parameter.numel() for parameter in models.mlp(w).parameters())
            report.add(
                f"fit, varying {axis}", "subnetlap", fit, S=s, P=weights, seconds=fit.seconds
            )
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
        memory.semilogx(x, [line["peak MB"] for line in lines], "o-")
        memory.set_xlabel(label)
        memory.set_xticks(x, [f"{value:,}" for value in x])
        memory.set_xticks([], minor=True)
    grid[0, 0].set_ylabel("fit time (s)")
    grid[0, 0].legend()
    grid[1, 0].set_ylabel("peak memory (MB)")
    grid[1, 0].set_ylim(bottom=0)
    figure.savefig(path, dpi=130)
