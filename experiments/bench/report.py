"""A row's results as a Markdown table and a JSON file, and the check that contenders agree."""

import json
import os
import platform
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from experiments.bench.measure import Measurement, Options

# Float32 rounding gives about 1e-6, but a ReLU input within rounding of zero can give far more.
TOLERANCE = 2e-3


class MismatchError(RuntimeError):
    """Two contenders computed different things, so their times cannot be compared."""


def relative_error(value: Tensor, reference: Tensor) -> float:
    """Frobenius distance, as a share of the reference's norm."""
    return float((value.double() - reference.double()).norm() / reference.double().norm())


@dataclass
class Report:
    """`lines` become the table; `trials` (every setting that was tried) go to the JSON only."""

    title: str
    lines: list[dict[str, Any]] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    trials: list[dict[str, Any]] = field(default_factory=list)

    def add(self, task: str, contender: str, measurement: Measurement, **more: object) -> None:
        self.lines.append(
            {
                "task": task,
                "contender": contender,
                "setting": measurement.setting,
                "examples": measurement.examples,
                "ms per example": measurement.ms,
                "peak MB": measurement.peak_mb,
                **more,
            }
        )

    def check_same(self, what: str, ours: Tensor, theirs: Tensor) -> None:
        """Raise unless both agree, and keep the largest difference seen under this name."""
        if ours.shape != theirs.shape:
            raise MismatchError(f"{self.title}: {what} is {ours.shape} here, {theirs.shape} there")
        error = relative_error(ours, theirs)
        if not error <= TOLERANCE:
            raise MismatchError(f"{self.title}: {what} differs by {error:.1e} (> {TOLERANCE:.0e})")
        name = f"relative difference, {what}"
        self.figures[name] = max(error, self.figures.get(name, 0.0))

    def markdown(self) -> str:
        columns = list(dict.fromkeys(name for line in self.lines for name in line))
        cells = [[_cell(line.get(name, "")) for name in columns] for line in self.lines]
        table = ["| " + " | ".join(row) + " |" for row in (columns, ["---"] * len(columns), *cells)]
        figures = [f"- {name}: {_cell(value)}" for name, value in self.figures.items()]
        return "\n".join([f"## {self.title}", "", *table, "", *figures]).rstrip() + "\n"

    def write(self, path: Path, options: Options, seconds: float) -> None:
        record = vars(self) | {"quick": options.quick, "seconds": seconds} | machine(options)
        path.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def machine(options: Options) -> dict[str, Any]:
    """The hardware and versions on which the figures depend."""
    hardware = platform.machine()
    if options.device.startswith("cuda"):
        hardware = torch.cuda.get_device_name(options.device)
    elif os.path.exists("/proc/cpuinfo"):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = (line.split(": ")[-1] for line in lines if line.startswith("model name"))
        hardware = next(names, hardware)
    versions = {name: metadata.version(name) for name in ("torch", "laplace-torch")}
    return {"hardware": hardware, "threads": torch.get_num_threads(), **versions}


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)
