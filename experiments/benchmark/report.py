"""A row's results as a Markdown table and a JSON file, and the check that contenders agree."""

import json
import platform
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor

import subnetlap as sl
from experiments.benchmark.measure import Measurement, Options
from experiments.shared.tables import table

# Float32 rounding gives about 1e-6, but a ReLU input within rounding of zero can give far more.
TOLERANCE = 2e-3
OURS = "subnetlap"
MS = "ms per example"
PEAK = "peak MB"

Line = dict[str, str | float]  # by column


class MismatchError(RuntimeError):
    """Two contenders computed different things, so their times cannot be compared."""


def relative_error(value: Tensor, reference: Tensor) -> float:
    """Return the Frobenius distance, as a share of the reference's norm."""
    return float((value.double() - reference.double()).norm() / reference.double().norm())


@dataclass
class Report:
    """A row's results. `lines` become its table, and `figures` the list below that.

    `trials` holds every setting that was tried, and goes to the JSON file only.
    """

    title: str
    lines: list[Line] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    trials: list[Line] = field(default_factory=list)

    def add(self, task: str, contender: str, result: Measurement, **columns: float) -> None:
        """Add a line to the table."""
        line = {"task": task, "contender": contender, "setting": result.setting}
        line |= {"examples": result.examples, MS: result.ms, PEAK: result.peak_mb}
        self.lines.append(line | columns)

    def add_rival(self, task: str, contender: str, result: Measurement, ours: Measurement) -> None:
        """Add a line to the table, with its time as a multiple of ours."""
        self.add(task, contender, result, **{"time / ours": result.ms / ours.ms})

    def add_trial(self, task: str, trial: Measurement) -> None:
        """Record a setting that was tried, whether or not it won."""
        line = {"task": task, "setting": trial.setting, MS: trial.ms, PEAK: trial.peak_mb}
        self.trials.append(line)

    def check_same(self, what: str, ours: Tensor, theirs: Tensor) -> None:
        """Raise unless both agree, and keep the largest difference seen under this name."""
        if ours.shape != theirs.shape:
            raise MismatchError(f"{self.title}: {what} is {ours.shape} here, {theirs.shape} there")
        error = relative_error(ours, theirs)
        if not error <= TOLERANCE:
            raise MismatchError(f"{self.title}: {what} differs by {error:.1e} (> {TOLERANCE:.0e})")
        name = f"relative difference, {what}"
        self.figures[name] = max(error, self.figures.get(name, 0.0))

    def compare_with(self, path: Path) -> None:
        """Add columns from an earlier run's file. Lines of one task and contender pair in order."""
        earlier = json.loads(path.read_text("utf-8"))["lines"]
        for line in self.lines:
            for old in earlier:
                if (old["task"], old["contender"]) == (line["task"], line["contender"]):
                    line["time / baseline"] = line[MS] / old[MS]
                    line["baseline's peak MB"] = old[PEAK]
                    earlier.remove(old)
                    break

    def markdown(self) -> str:
        """Format the title, the table and the figures."""
        columns = list(dict.fromkeys(name for line in self.lines for name in line))
        cells = [[_cell(line.get(name, "")) for name in columns] for line in self.lines]
        figures = "".join(f"\n- {name}: {_cell(value)}" for name, value in self.figures.items())
        return f"## {self.title}\n\n{table(columns, cells)}\n{figures}".rstrip() + "\n"

    def write(self, path: Path, options: Options, seconds: float) -> None:
        """Save everything as JSON, with the machine and the `seconds` that the row took."""
        record = vars(self) | {"quick": options.quick, "seconds": seconds} | machine(options)
        path.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def machine(options: Options) -> dict[str, object]:
    """Return the hardware and versions on which the figures depend, and the code measured."""
    hardware = platform.machine()
    cpuinfo = Path("/proc/cpuinfo")
    if options.device.startswith("cuda"):
        hardware = torch.cuda.get_device_name(options.device)
    elif cpuinfo.exists():
        lines = cpuinfo.read_text().splitlines()
        names = (line.split(": ")[-1] for line in lines if line.startswith("model name"))
        hardware = next(names, hardware)
    libraries = ["torch"] if options.ours_only else ["torch", "laplace-torch"]
    versions = {name: metadata.version(name) for name in libraries}
    versions["subnetlap"] = str(Path(sl.__file__).parent)
    return {"hardware": hardware, "threads": torch.get_num_threads(), **versions}


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)
